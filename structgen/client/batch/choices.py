"""What the user chose for a job. Records made under different choices never share an output."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from structgen.client.batch import format_1
from structgen.client.batch.journal import Journal, text_digest

# These decide whether a record is finished, not what it says. Every other option is a choice.
_LIMITS = ("sampling_params", "validation_retries")
_IN_FORMAT_1_DIGEST = ("instructions", "examples", "chunk_tokens")
_LONGEST_SHOWN = 200


class Choices:
    """The schema, the model and the options, as given and so free of this release's wording.

    An option that is not given is not stored, so a state from before an option existed needs no migration.
    """

    def __init__(self, schema: Any, options: Mapping[str, Any], model: str) -> None:
        from pydantic import TypeAdapter

        schema = schema if isinstance(schema, Mapping) else TypeAdapter(schema).json_schema()
        schema_text = json.dumps(schema, ensure_ascii=False)
        self._schema = json.loads(schema_text)
        self._instructions = options.get("instructions", "").strip()
        self._examples = [(text.strip(), record) for text, record in options.get("examples", ())]
        chosen = {
            "schema": text_digest(schema_text),
            "model": model,
            **{name: value for name, value in options.items() if name not in _LIMITS},
            "instructions": self._instructions or None,
            "examples": text_digest(json.dumps(self._examples, sort_keys=True)) if self._examples else None,
        }
        self.values: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}

    def difference(self, journal: Journal) -> str:
        """How a journal's job differs from this one, in words that follow "another". Empty if it does not."""
        stored, prompt = journal.choices(), []
        if digest := stored.pop("prompt", None):
            stored |= {name: self.values.get(name) for name in _IN_FORMAT_1_DIGEST}
            if stored.get("schema") == self.values["schema"] and digest != self._format_1_digest():
                prompt.append("--instructions, --examples or --chunk-tokens changed")
        changed = [name for name in self.values | stored if self.values.get(name) != stored.get(name)]
        prompt += [_former(name, stored.get(name)) for name in changed if name not in ("schema", "model")]
        kinds = {
            "schema": "schema" in changed,
            f"prompt ({'; '.join(prompt)})": bool(prompt),
            f"model ({stored.get('model')})": "model" in changed,
        }
        return " and ".join(kind for kind, differs in kinds.items() if differs)

    def _format_1_digest(self) -> str:
        return format_1.prompt_digest(self._schema, self._instructions, self._examples, self.values.get("chunk_tokens"))


def _former(name: str, value: Any) -> str:
    flag, shown = "--" + name.replace("_", "-"), json.dumps(value, ensure_ascii=False)
    if value is None:
        return f"{flag} was not given"
    return f"{flag} changed" if name == "examples" or len(shown) > _LONGEST_SHOWN else f"{flag} was {shown}"
