"""Strict pydantic models whose errors name the field and the cause."""

import difflib
import itertools
import json
import reprlib
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import ErrorDetails

from structgen.engine.errors import RequestError

K = TypeVar("K")
T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

_TYPE_NAMES = {
    "bool_type": "true or false",
    "callable_type": "a function",
    "dict_type": "an object",
    "float_type": "a number",
    "int_type": "an integer",
    "list_type": "a list",
    "mapping_type": "an object",
    "model_attributes_type": "an object",
    "model_type": "an object",
    "string_type": "a string",
}
_MOST_FIELDS = 256
_SLICE_CHARS = 1 << 20
_SLICE_ITEMS = 2048
_UNKNOWN = {"extra_forbidden", "unexpected_keyword_argument"}


def first_surrogate(text: str) -> int | None:
    """The place of the first lone surrogate, which no encoding of Unicode can hold."""
    for start in () if text.isascii() else range(0, len(text), _SLICE_CHARS):
        try:
            text[start : start + _SLICE_CHARS].encode()
        except UnicodeEncodeError as error:
            return start + error.start
    return None


def _check_unicode(text: str) -> str:
    if (place := first_surrogate(text)) is not None:
        raise ValueError(f"character {place} is a lone surrogate, which is not Unicode text")
    return text


def _in_slices(data: Any, validate: Callable[[Any], Any]) -> Any:
    """Pydantic holds the GIL for as long as one call takes, and lists every fault that the call finds."""
    if not isinstance(data, list | dict) or len(data) <= _SLICE_ITEMS:
        return validate(data)
    kind = dict if isinstance(data, dict) else list
    whole: Any = kind()
    members, add = (iter(data.items()), whole.update) if isinstance(data, dict) else (iter(data), whole.extend)
    while piece := kind(itertools.islice(members, _SLICE_ITEMS)):
        try:
            add(validate(piece))
        except ValidationError as error:
            faults: Any = error.errors(include_url=False)
            for fault in faults:
                if kind is list and fault["loc"]:
                    fault["loc"] = (len(whole) + fault["loc"][0], *fault["loc"][1:])
            raise ValidationError.from_exception_data(error.title, faults) from None
    return whole


Text = Annotated[str, AfterValidator(_check_unicode)]
Items = Annotated[list[T], Field(fail_fast=True), WrapValidator(_in_slices)]  # A million bad items make one error.
Table = Annotated[dict[K, T], WrapValidator(_in_slices)]


def _complete_schema(schema: dict[str, Any], model: Any) -> None:
    """Add to a model's JSON schema what its fields' types do not say."""
    if model.exactly_one:
        given = {"not": {"type": "null"}}
        schema["oneOf"] = [{"required": [name], "properties": {name: given}} for name in model.exactly_one]
    for name, field in schema.get("properties", {}).items():
        if name not in schema.get("required", ()) and {"type": "null"} not in field.get("anyOf", ()):
            notes = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
            schema["properties"][name] = {"anyOf": [*field.get("anyOf", [field]), {"type": "null"}], **notes}


class WireModel(BaseModel):
    """A JSON object of the protocol. No value is converted from another type, and null means the default."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, json_schema_extra=_complete_schema)
    null_is_a_value: ClassVar[frozenset[str]] = frozenset()
    exactly_one: ClassVar[tuple[str, ...]] = ()  # Fields of which one and no more is needed.

    def chosen_field(self) -> str:
        """Which field of `exactly_one` was given. Raises RequestError unless there is just one."""
        *others, last = self.exactly_one
        given = [name for name in self.exactly_one if getattr(self, name) is not None]
        if len(given) != 1:
            cause = f"give exactly one of {', '.join(others)} and {last}; got {' and '.join(given) or 'none'}"
            raise RequestError(cause, given[-1] if given else others[0])
        return given[0]

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MOST_FIELDS:  # Each unknown one costs an error, or a search for the name that was meant.
            raise ValueError(f"has {len(data)} fields; no object of the protocol has more than {_MOST_FIELDS}")
        return {key: value for key, value in data.items() if value is not None or key in cls.null_is_a_value}


def parse(model: type[Model], data: Any, context: Any = None) -> Model:
    """Validate a request body, or raise a RequestError."""
    try:
        return model.model_validate(data, context=context)
    except ValidationError as error:
        param, cause = explain(error, data)
        raise RequestError(cause if param else f"the request body {cause}", param or None) from None


def explain(error: ValidationError, data: Any) -> tuple[str, str]:
    """The place and the cause of a fault in the first faulty field of `data`.

    A union reports one error for each of its branches. The branch that got furthest is the one that was meant.
    """
    faults = [(_path(fault, data), fault) for fault in error.errors(include_url=False)]
    path, fault = max((pair for pair in faults if pair[0][:1] == faults[0][0][:1]), key=lambda pair: _progress(*pair))
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path).removeprefix(".")
    if fault["type"] not in _TYPE_NAMES:
        return place, _cause(fault)
    wanted = dict.fromkeys(_TYPE_NAMES[f["type"]] for p, f in faults if p == path and f["type"] in _TYPE_NAMES)
    return place, f"must be {' or '.join(wanted)}, got {quote(fault['input'])}"


def _progress(path: list[int | str], fault: ErrorDetails) -> tuple[int, int, bool]:
    return len(path), path[-1] if path and isinstance(path[-1], int) else 0, fault["type"] not in _TYPE_NAMES


def _path(fault: ErrorDetails, data: Any) -> list[int | str]:
    """The fault's location without the labels that pydantic gives to a union's branches."""
    path, missing = [], fault["type"] == "missing"
    for step in fault["loc"][:-1] if missing else fault["loc"]:
        in_list = isinstance(data, list) and isinstance(step, int) and step < len(data)
        if in_list or (isinstance(data, dict) and step in data):
            path.append(step)
            data = data[step]
    return [*path, fault["loc"][-1]] if missing else path


def _cause(fault: ErrorDetails) -> str:
    if fault["type"] == "missing":
        return "is required"
    if fault["type"] in _UNKNOWN:
        return "is not a known field"
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    subject, should, rest = fault["msg"].partition(" should ")
    text = f"must {rest}" if should else subject
    return text if fault["type"] in ("too_long", "too_short") else f"{text}, got {quote(fault['input'])}"


class _Brief(reprlib.Repr):
    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        return super().repr_dict(dict(itertools.islice(x.items(), self.maxdict + 1)), level)  # It sorts all the keys.


_BRIEF = _Brief()
_BRIEF.maxlevel = 3


def quote(value: Any) -> str:
    """A caller's value, short enough for a message."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    return _BRIEF.repr(value)


def suggest(name: str, known: Iterable[str]) -> str:
    """The tail of a message about a misspelt name."""
    close = difflib.get_close_matches(name[:80], list(known), n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""
