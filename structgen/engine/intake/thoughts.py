"""Deciding whether a reply thinks, and what the core must be told for that."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from structgen.engine.errors import RequestError
from structgen.engine.intake.chat_template import ChatTemplate
from structgen.engine.intake.prompts import PromptEncoder
from structgen.engine.intake.split import Item
from structgen.engine.ipc.messages import ThoughtSpec
from structgen.engine.thinking.markers import Thinking
from structgen.engine.wire.requests import ChatOptions, GenerateOptions
from structgen_grammars import Constraint, Lowered

_ANSWER_TOKENS = 128  # What a limited thought leaves of the token limit, or else half of it.


@dataclass(slots=True)
class ThoughtPlan:
    """A thought that a reply has, or may have."""

    thinking: Thinking
    budget: int | None
    is_apart: bool  # It is no part of the reply's text, and a constraint begins after it.
    grammar: Lowered | None = None  # Of `constraint`, where one does.

    @property
    def constraint(self) -> Constraint:
        """Free text up to the closer's first token. The core writes all that comes between that and the answer."""
        thought = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": self.thinking.closer_head}
        return Constraint("structural_tag", json.dumps({"type": "structural_tag", "format": thought}))

    def spec(self, max_new_tokens: int, must_finish: bool) -> ThoughtSpec | None:
        """None if the core need not know of the thought."""
        if self.budget is None and not must_finish:
            return ThoughtSpec(self.thinking, None, max_new_tokens, self.grammar) if self.grammar else None
        last_place = max_new_tokens - min(_ANSWER_TOKENS, (max_new_tokens + 1) // 2)
        return ThoughtSpec(self.thinking, self.budget, last_place, self.grammar)


class ThoughtPlanner:
    """For the items of one request. `preferred_budget` is the server's."""

    def __init__(self, encoder: PromptEncoder, options: GenerateOptions, preferred_budget: int | None) -> None:
        self._encoder = encoder
        self._habits = encoder.template.habits
        self._options = options
        self._preferred_budget = preferred_budget

    def chat_for(self, item: Item) -> ChatOptions:
        """How its conversation is rendered."""
        budget, param = item.params.thinking_token_budget, f"{item.params_param}.thinking_token_budget"
        if budget is not None and item.prompt_param != "messages":
            raise RequestError("needs messages, since only a chat template tells where a thought begins", param)
        if budget and self._habits is None:
            cause = "this model's chat template shows no thinking; leave the budget out"
            raise RequestError(f"{cause}, or name the markers with --reasoning-parser", param)
        if not self._options.is_native or self._spells_thought(item):
            return self._options.chat
        return native_chat(self._encoder.template, self._options.chat, budget, constrained=item.constraint is not None)

    def plan_for(self, item: Item, chat: ChatOptions, prompt: str) -> ThoughtPlan | None:
        """What the rendered conversation leaves to come."""
        own, thinking, is_apart = item.params.thinking_token_budget, self._options.thinking, False
        if self._options.is_native and self._habits and item.prompt_param == "messages" and chat.thinks is not False:
            thinking = self._habits.markers.left_by(prompt)
            # The text would lack markers that are special tokens, and the thought would run into the answer.
            is_apart = chat.thinks or (item.constraint is None and self._has_hidden_markers(item))
        return ThoughtPlan(thinking, self._preferred_budget if own is None else own, is_apart) if thinking else None

    def _spells_thought(self, item: Item) -> bool:
        """Whether the caller's own grammar is written for the whole reply, with the thought or the channels in it."""
        constraint, names = item.constraint, self._habits.markers.token_names if self._habits else ()
        return bool(constraint and constraint.kind != "json_schema" and any(name in constraint.text for name in names))

    def _has_hidden_markers(self, item: Item) -> bool:
        names = self._habits.markers.token_names if self._habits else ()
        return item.params.skip_special_tokens and not self._encoder.special_tokens.isdisjoint(names)


def native_chat(
    template: ChatTemplate, chat: ChatOptions, budget: int | None = None, *, constrained: bool = False
) -> ChatOptions:
    """The options with `thinks` set by the first that has a say: the request, the server's defaults, the constraint."""
    wishes = (
        False if budget == 0 else None,
        _wish_in(chat.template_kwargs),
        True if budget else None,
        _wish_in(template.defaults_for(chat)),
        False if constrained else None,
    )
    return replace(chat, thinks=next((wish for wish in wishes if wish is not None), None))


def _wish_in(variables: Mapping[str, Any]) -> bool | None:
    """Whether template variables ask for thinking or for none, under any family's name for that."""
    for name in ("enable_thinking", "thinking"):
        if isinstance(variables.get(name), bool):
            return variables[name]
    for name, off in (("thinking_mode", "chat"), ("reasoning_effort", "none")):
        if variables.get(name) is not None:
            return variables[name] != off
    return None
