"""Extracting with an adapter that `structgen tune` made, which knows one schema and one prompt."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from structgen.client.errors import InputError
from structgen.client.extract.examples import Example
from structgen.client.extract.prompt import Prompt
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import subschemas
from structgen.client.http.protocol import Json
from structgen.tuning import Tuning

_ANNOTATIONS = ("title", "description", "examples", "$comment")  # A tuned prompt does not show them.


class TunedPrompt(Prompt):
    """An adapter's own messages, then the document. The fields and the task are in its weights."""

    def __init__(self, schema: Schema, opening: list[Json]) -> None:
        self._is_verbatim = schema.is_verbatim
        self._before = opening

    def messages(self, text: str, examples: Sequence[Example] = ()) -> list[Json]:
        return [*self._before, {"role": "user", "content": self._shown(text)}]


def served_tuning(model_info: Json, lora_path: str | None) -> Tuning | None:
    """That of the adapter which a request would reach."""
    name = lora_path or model_info.get("default_lora")
    data = model_info.get("tunings", {}).get(name)
    try:
        return Tuning.from_json(data) if data else None
    except ValueError as error:
        raise InputError(f"the adapter {name!r} cannot be used: {error}") from None


def check_fit(tuning: Tuning, schema: Schema, *, has_own_prompt: bool) -> None:
    """Refuse to ask an adapter for what it never learnt."""
    if has_own_prompt:
        raise InputError("a tuned model has its own prompt, and takes no instructions or examples; leave them out")
    given, learnt = _essence(schema.marked()), _essence(tuning.schema)
    if given != learnt:
        ours, theirs = (dict(one.get("properties", ())) for one in (given, learnt))
        changed = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        where = f"they differ at {', '.join(map(repr, changed[:5]))}" if changed else "a rule or the order differs"
        raise InputError(f"the model was tuned for another schema ({where}); use that schema, or tune it for this one")


def _essence(schema: Json) -> dict[str, Any]:
    """A schema without its annotations, in a form that is equal only where the properties' order is."""
    copy = json.loads(json.dumps(schema))
    for node in list(subschemas(copy)):
        for name in _ANNOTATIONS:
            node.pop(name, None)
        if isinstance(node.get("properties"), dict):
            node["properties"] = list(node["properties"].items())
    return copy
