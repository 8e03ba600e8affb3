"""What an extraction's options say of the chat template and of thinking."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from structgen.client.errors import InputError
from structgen.client.http.protocol import Json

_BUDGET = "thinking_token_budget"


class ThinkingOptions:
    """`fields` go into a request, and `parameters` into its sampling parameters. Both are empty unless asked for."""

    def __init__(self, variables: Mapping[str, Any] | None, budget: int | None, sampling_params: Json) -> None:
        if not isinstance(variables, Mapping | None):
            raise InputError(f"chat_template_kwargs must be a dict, got {type(variables).__name__}")
        if budget is not None and _BUDGET in sampling_params:
            raise InputError(f"{_BUDGET} is given twice; leave it out of sampling_params")
        budget = sampling_params.get(_BUDGET, budget)
        if budget is not None and (type(budget) is not int or budget < 0):
            raise InputError(f"{_BUDGET} must be a whole number of 0 or more, got {budget!r}")
        self.budget = budget or 0
        self.fields: Json = {"chat_template_kwargs": dict(variables)} if variables else {}
        self.parameters: Json = {} if budget is None else {_BUDGET: budget}

    def request(self) -> Json:
        """The part of a request that makes the model think as it will for the documents."""
        return self.fields | ({"sampling_params": self.parameters} if self.parameters else {})

    def refuse_for_tuned(self) -> None:
        if self.budget or self.fields.get("chat_template_kwargs", {}) not in ({}, {"enable_thinking": False}):
            cause = "a tuned model has its own prompt, and has learnt to answer without thinking"
            raise InputError(f"{cause}; leave out chat_template_kwargs and {_BUDGET}")
