"""What is wrong with one label, by pointer and cause."""

from __future__ import annotations

import copy
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from jsonpointer import JsonPointer, resolve_pointer, set_pointer

from structgen.client import exact_json
from structgen.client.batch.comparing import Comparison
from structgen.client.extract.evidence import Evidence
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Slot
from structgen.client.pointers import child
from structgen.training.answers import Untaught

_NO_SUCH_FIELD = "the schema has no such field"
_PLAIN_FORMS = {"date": "2024-03-25", "time": "14:30:00", "date-time": "2024-03-25T14:30:00", "duration": "PT1H30M"}


def respelt(value: Any, slot: Slot, text: str) -> Any:
    """A record with each quote as its text spells it, where only white space or the coding of accents differs."""
    if isinstance(value, dict):
        return {key: respelt(inner, slot.inner(key), text) for key, inner in value.items()}
    if isinstance(value, list):
        return [respelt(item, slot.inner(index), text) for index, item in enumerate(value)]
    modes = slot.values("x-verbatim")
    if not (isinstance(value, str) and value.strip() and any(modes)) or exact_json.dumps(value) in slot.types:
        return value
    source = " ".join(text.split()) if "words" in modes else text
    forms = (unicodedata.normalize("NFC", value), unicodedata.normalize("NFD", value))
    patterns = (r"\s+".join(map(re.escape, form.split())) for form in (value, *forms))
    found = None if value in source else re.search("|".join(patterns), source)
    return found[0] if found else value


def without_faults(record: Any, schema: Schema) -> tuple[Any, dict[str, str]]:
    """The record with each value that breaks the schema marked, and the causes by pointer."""
    answer, causes = copy.deepcopy(record), dict(_violations(schema.errors(record)))
    for pointer in causes:
        value = resolve_pointer(record, pointer, None)
        # What a list or object has too much of, the grammar finds, and the rest of it is still taught.
        if not isinstance(value, dict | list):
            answer = set_pointer(answer, pointer, Untaught(value)) if pointer else Untaught(value)
    # Most schemas allow further keys, but a model is not asked for them, and one may be a misspelt field.
    told = {re.sub(r"/\d+(?=/)", "/*", pointer) for pointer in causes}
    unknown = sorted(Comparison(schema).unknown_fields(record) - told - causes.keys())
    return answer, causes | dict.fromkeys(unknown, _NO_SUCH_FIELD)


def _violations(errors: list[Any]) -> Iterator[tuple[str, str]]:
    for error in errors:
        pointer, kind = JsonPointer.from_parts(error.instance_path).path, error.kind
        if kind.name == "required":
            yield child(pointer, kind.property), "the label lacks it, and the schema requires it"
        elif kind.name == "additionalProperties":
            yield from ((child(pointer, name), _NO_SUCH_FIELD) for name in kind.unexpected)
        elif kind.name in ("anyOf", "oneOf") and len(fitting := list(filter(_has_the_type, kind.context))) == 1:
            yield from _violations(fitting[0])  # An optional object's fault lies inside it.
        else:
            yield pointer, error.message


def _has_the_type(errors: list[Any]) -> bool:
    depth = min((len(error.instance_path) for error in errors), default=0)
    return not any(error.kind.name == "type" and len(error.instance_path) == depth for error in errors)


def refusal(record: Any, pointer: str, root: Slot, text: str) -> str:
    """Why the grammar refused a value that the validator did not."""
    value, slot = record, root
    for part in JsonPointer(pointer).parts:
        key = int(part) if isinstance(value, list) else part
        value, slot = resolve_pointer(value, child("", key), None), slot.inner(key)
    shown = exact_json.dumps(value)
    if isinstance(value, str) and any(slot.values("x-verbatim")):
        return f"{shown} must be a quote of whole words, {_as_no_quote(value, text)}"
    for kind, _ in slot.convertible:
        if form := _PLAIN_FORMS.get(kind.partition(":")[0]):
            return f'{shown} is neither a quote nor a value that the schema allows, in the form "{form}"'
    return f"{shown} is not a value that the schema lets the model write"


def _as_no_quote(value: str, text: str) -> str:
    if value and value in text:
        return 'on one line unless "x-verbatim" is "words"' if "\n" in value else "and cuts one"
    places = Evidence(text, None).places(value)
    return f"and the text has {exact_json.dumps(text[slice(*places[0])])}" if places else "and is not in the text"
