"""Building a structural tag out of a request's tools, its constraint and the model's thinking."""

from typing import Any, NamedTuple

from structgen.engine.errors import EngineError, RequestError
from structgen.server.openai.stated_constraint import StatedConstraint
from structgen.server.openai.thinking import EXACT_GAP, Thinking
from structgen.server.openai.tools import ToolUse

Format = dict[str, Any]

_LEAVES = {"json_schema": ("json_schema", "json_schema"), "regex": ("regex", "pattern"), "ebnf": ("grammar", "grammar")}
_GAP = {"type": "regex", "pattern": r"[ \t\r\n]{0,4}"}


class _Origin(NamedTuple):
    """Where a format came from: the request's field, and the pointer within it (None if the field is not JSON)."""

    param: str
    pointer: str | None
    key: str | None = None  # The format's key that holds the caller's value, unless the format is that value.


class TagBuilder:
    """Makes formats, and remembers where each of the caller's values went."""

    def __init__(self) -> None:
        self._origins: dict[int, _Origin] = {}  # By the id of a format, which `_tag` keeps alive.
        self._tag: Format = {}

    def finish(self, root: Format) -> Format:
        """The structural tag."""
        self._tag = {"type": "structural_tag", "format": root}
        return self._tag

    def answer(self, stated: StatedConstraint) -> Format:
        """The caller's own constraint."""
        if stated.kind == "structural_tag":
            return self._format_of_tag(stated.parsed(), stated.param)
        if stated.kind == "choice":
            choices = {"type": "or", "elements": [_text(choice) for choice in stated.value]}
            return self._from(choices, _Origin(stated.param, None))
        if stated.kind == "json_schema":
            return self._leaf(stated.kind, stated.parsed(), stated.param, "#")
        return self._leaf(stated.kind, stated.value, stated.param, None)

    def calls(self, tools: ToolUse) -> Format:
        """At least one call, and no text. A line break after a call must not commit the model to another."""
        syntax = tools.syntax
        trailing = [_GAP] if tools.parallel and syntax.separator.isspace() else []
        return _sequence(*_lead(tools), _text(syntax.opening), self._series(tools), _text(syntax.closing), *trailing)

    def text_and_calls(self, tools: ToolUse) -> Format:
        """Free text, in which the trigger commits the model to a valid call."""
        syntax = tools.syntax
        tags = [_tag(syntax.opening, self._series(tools), syntax.closing)] if syntax.opening else self._tags(tools)
        once = bool(syntax.opening) or not tools.parallel
        triggered = {"type": "triggered_tags", "triggers": [syntax.trigger], "tags": tags, "stop_after_first": once}
        return _sequence(*_lead(tools), triggered)

    def after_thinking(self, thinking: Thinking, body: Format, *, exact: bool) -> Format:
        """Thinking, which is optional unless it has begun, and then the body."""
        thought = _tag("" if thinking.begun else thinking.opener, {"type": "any_text"}, thinking.closer)
        prefix = _sequence(thought, _optional(_text(EXACT_GAP)) if exact else _GAP)
        return _sequence(prefix if thinking.begun else _optional(prefix), body)

    def located(self, error: EngineError) -> EngineError:
        """A grammar error about the finished tag, as one about the field that was at fault."""
        pointer = error.details.get("pointer")
        if not pointer or not self._tag:
            return error
        node: Any = self._tag
        steps, found = pointer.split("/")[1:], None
        for depth, step in enumerate([*steps, ""]):
            if origin := self._origins.get(id(node)):
                found = origin, steps[depth + (origin.key is not None) :]
            node = _child(node, step)
        if found is None:
            return error
        origin, rest = found
        own = origin.pointer and "/".join([origin.pointer, *rest])
        cause = error.cause.replace(f"{pointer}: ", f"{own}: " if own else "", 1)
        return type(error)(cause, origin.param, error.status, {**error.details, "pointer": own})

    def _tags(self, tools: ToolUse) -> list[Format]:
        syntax = tools.syntax
        return [
            _tag(syntax.head(one.name), self._leaf("json_schema", one.schema, one.param, "#"), syntax.after_arguments)
            for one in tools.functions
        ]

    def _series(self, tools: ToolUse) -> Format:
        flags = {"at_least_one": True, "stop_after_first": not tools.parallel}
        return {"type": "tags_with_separator", "tags": self._tags(tools), "separator": tools.syntax.separator, **flags}

    def _format_of_tag(self, tag: Any, param: str) -> Format:
        if not isinstance(tag, dict) or tag.get("type", "structural_tag") != "structural_tag":
            raise RequestError('must be an object of the type "structural_tag"', param)
        fields = {key: value for key, value in tag.items() if key != "type"}
        if fields.keys() == {"format"} and isinstance(fields["format"], dict):
            return self._from(fields["format"], _Origin(param, "#/format"))
        structures = fields.pop("structures", None)
        if not isinstance(structures, list) or not all(isinstance(one, dict) for one in structures):
            raise RequestError("must have either a format and nothing else, or a list of structures", param)
        tags = []
        for index, structure in enumerate(structures):
            pointer = f"#/structures/{index}"
            content = self._leaf("json_schema", structure.get("schema"), param, f"{pointer}/schema")
            delimiters = {key: value for key, value in structure.items() if key != "schema"}
            tags.append(self._from({**delimiters, "content": content}, _Origin(param, pointer)))
        return self._from({**fields, "type": "triggered_tags", "tags": tags}, _Origin(param, "#"))

    def _leaf(self, kind: str, value: Any, param: str, pointer: str | None) -> Format:
        name, key = _LEAVES[kind]
        return self._from({"type": name, key: value}, _Origin(param, pointer, key))

    def _from(self, node: Format, origin: _Origin) -> Format:
        self._origins[id(node)] = origin
        return node


def _child(node: Any, step: str) -> Any:
    if isinstance(node, list):
        return node[int(step)] if step.isdecimal() and int(step) < len(node) else None
    return node.get(step) if isinstance(node, dict) else None


def _lead(tools: ToolUse) -> list[Format]:
    return [_optional(_text(tools.syntax.lead))] if tools.syntax.lead else []


def _text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def _optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def _tag(begin: str, content: Format, end: str) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}
