"""What the user chose for a job. Records made under different choices never share an output."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from structgen.client.batch import format_1
from structgen.client.batch.journal import Journal, text_digest
from structgen.client.extract.tuned import served_tuning
from structgen.client.http.protocol import Json
from structgen.tuning import Tuning

# These decide whether a record is finished, not what it says. Every other option is a choice.
_LIMITS = ("sampling_params", "validation_retries")
_IN_FORMAT_1_DIGEST = ("instructions", "examples", "chunk_tokens")
_LONGEST_SHOWN = 200
_DIGEST_SHOWN = 12
_OF_THE_MODEL = ("model", "revision")


@dataclass(frozen=True)
class ModelName:
    """What a job knows a model by."""

    name: str
    revision: str | None = None  # Only a server tells it.

    @classmethod
    def tuned(cls, tuning: Tuning) -> ModelName:
        """A tuned one goes by its weights, wherever they lie or are served."""
        return cls(f"{tuning.base_model}, tuned to {tuning.weights_digest[:_DIGEST_SHOWN]}")

    @classmethod
    def served(cls, model_info: Json, lora_path: str | None) -> ModelName:
        if tuning := served_tuning(model_info, lora_path):
            return cls.tuned(tuning)
        return cls(str(model_info.get("model_path", "unnamed")), model_info.get("weight_version"))

    def __str__(self) -> str:
        return self.name if self.revision in (None, "default") else f"{self.name} at revision {self.revision}"


class Choices:
    """The schema, the model and the options, as given and so free of this release's wording.

    An option that is not given is not stored, so a state from before an option existed needs no migration.
    """

    def __init__(self, schema: Any, options: Mapping[str, Any], model: ModelName) -> None:
        from pydantic import TypeAdapter

        schema = schema if isinstance(schema, Mapping) else TypeAdapter(schema).json_schema()
        schema_text = json.dumps(schema, ensure_ascii=False)
        self._schema = json.loads(schema_text)
        self._instructions = options.get("instructions", "").strip()
        self._examples = [(text.strip(), record) for text, record in options.get("examples", ())]
        chosen = {
            "schema": text_digest(schema_text),
            "model": model.name,
            "revision": model.revision,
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
        former = ModelName(stored.get("model", ""), stored.get("revision"))
        if former.revision is None or "revision" not in self.values:  # Only two that are known can differ.
            stored["revision"] = self.values.get("revision")
        changed = [name for name in self.values | stored if self.values.get(name) != stored.get(name)]
        prompt += [_former(name, stored.get(name)) for name in changed if name not in ("schema", *_OF_THE_MODEL)]
        kinds = {
            "schema": "schema" in changed,
            f"prompt ({'; '.join(prompt)})": bool(prompt),
            f"model ({former})": any(name in changed for name in _OF_THE_MODEL),
        }
        return " and ".join(kind for kind, differs in kinds.items() if differs)

    def _format_1_digest(self) -> str:
        return format_1.prompt_digest(self._schema, self._instructions, self._examples, self.values.get("chunk_tokens"))


def _former(name: str, value: Any) -> str:
    flag, shown = "--" + name.replace("_", "-"), json.dumps(value, ensure_ascii=False)
    if value is None:
        return f"{flag} was not given"
    return f"{flag} changed" if name == "examples" or len(shown) > _LONGEST_SHOWN else f"{flag} was {shown}"
