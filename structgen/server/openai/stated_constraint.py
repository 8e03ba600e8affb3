"""The one constraint that a request states, in whichever of the protocols' many fields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from structgen.engine.errors import RequestError
from structgen.engine.wire.lookalikes import is_neutral
from structgen.engine.wire.sampling_params import CONSTRAINT_FIELDS
from structgen.server.openai import embedded_json
from structgen.server.openai.requests import GenerationRequest, ResponseFormat, StructuredOutputs

_ANY_OBJECT = {"type": "object"}
_KINDS = {
    **{kind: kind for kind in CONSTRAINT_FIELDS},
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "ebnf",
}


@dataclass(frozen=True)
class StatedConstraint:
    """`kind` is that of a Constraint, `value` is as the caller gave it, and `param` is the field that held it."""

    kind: str
    value: Any
    param: str

    @property
    def is_any_object(self) -> bool:
        """Whether this is JSON mode, in which no schema gives the keys."""
        return self.value is _ANY_OBJECT

    def parsed(self) -> Any:
        """A schema or tag as data, though it was given as JSON text."""
        embedded_json.check_count([self.value], self.param)
        try:
            return embedded_json.loads(self.value) if isinstance(self.value, str) else self.value
        except (ValueError, RecursionError) as error:
            raise RequestError(f"is not valid JSON: {error}", self.param) from None


def stated_constraint(request: GenerationRequest) -> StatedConstraint | None:
    """Raises a RequestError if there are several. JSON mode beside a schema, or one stated twice, is no second one."""
    places = [StatedConstraint(kind, getattr(request, name), name) for name, kind in _KINDS.items()]
    if request.structured_outputs is not None:
        places[:0] = _in_structured_outputs(request.structured_outputs)
    if request.response_format is not None:
        places[:0] = _in_response_format(request.response_format)
    # The schemas {} and false are real ones, and an empty list of choices is a mistake to be told of.
    given = [place for place in places if place.value is not None and place.value != ""]
    if any(place.kind == "json_schema" and not place.is_any_object for place in given):
        given = [place for place in given if not place.is_any_object]
    for other in given[1:]:
        if (other.kind, other.value) != (given[0].kind, given[0].value):
            raise RequestError(f"only one constraint may be given, but {given[0].param} is set too", other.param)
    return given[0] if given else None


def _in_response_format(stated: ResponseFormat) -> Iterator[StatedConstraint]:
    if stated.type == "json_object":
        schema = _ANY_OBJECT if stated.json_schema in (None, "", {}) else stated.json_schema
        yield StatedConstraint("json_schema", schema, "response_format")
    elif stated.type == "json_schema":
        if stated.json_schema.json_schema == "":
            raise RequestError("must not be empty", "response_format.json_schema.schema")
        yield StatedConstraint("json_schema", stated.json_schema.json_schema, "response_format.json_schema.schema")
    elif stated.type == "structural_tag":
        yield StatedConstraint("structural_tag", {"type": stated.type, **(stated.model_extra or {})}, "response_format")


def _in_structured_outputs(stated: StructuredOutputs) -> Iterator[StatedConstraint]:
    for name, value in (stated.model_extra or {}).items():
        if name != "disable_fallback" and not is_neutral(value):
            raise RequestError("is not supported", f"structured_outputs.{name[:80]}")
    for name, kind, value in (
        ("json", "json_schema", stated.json_schema),
        ("regex", "regex", stated.regex),
        ("choice", "choice", stated.choice),
        ("grammar", "ebnf", stated.grammar),
        ("structural_tag", "structural_tag", stated.structural_tag),
        ("json_object", "json_schema", _ANY_OBJECT if stated.json_object else None),
    ):
        yield StatedConstraint(kind, value, f"structured_outputs.{name}")
