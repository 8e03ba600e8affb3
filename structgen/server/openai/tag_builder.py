"""Building a structural tag out of a request's tools, its constraint and the model's thinking."""

from typing import Any, NamedTuple

from structgen.engine.errors import EngineError, RequestError
from structgen.engine.thinking.markers import Thinking
from structgen.server.openai.markup import AnyOf, Markup
from structgen.server.openai.stated_constraint import StatedConstraint
from structgen.server.openai.tools import ToolUse

Format = dict[str, Any]

_LEAVES = {"json_schema": ("json_schema", "json_schema"), "regex": ("regex", "pattern"), "ebnf": ("grammar", "grammar")}
_FREE_TEXT = {"type": "any_text"}
_GAP = {"type": "regex", "pattern": r"[ \t\r\n]{0,4}"}


class _Origin(NamedTuple):
    """Where a format came from: the request's field, and the pointer within it (None if the field is not JSON)."""

    param: str
    pointer: str | None
    key: str | None = None  # The format's key that holds the caller's value, unless the format is that value.


class TagBuilder:
    """Makes formats, and remembers where each of the caller's values went."""

    def __init__(self, *, sets_key_order: bool = False) -> None:
        """Unless the request `sets_key_order`, a model that sorts its keys may write them in any order."""
        self._sets_key_order = sets_key_order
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
            choices = either(*map(_text, stated.value))
            return self._from(choices, _Origin(stated.param, None))
        if stated.kind == "json_schema":
            return self._leaf(stated.kind, stated.parsed(), stated.param, "#")
        return self._leaf(stated.kind, stated.value, stated.param, None)

    def calls(self, tools: ToolUse) -> Format:
        """At least one call, and no text."""
        return _sequence(_markup(tools.syntax.any_opening), self._series(tools), _text(tools.syntax.closing))

    def text_and_calls(self, tools: ToolUse, thinking: Thinking | None) -> Format:
        """Free text, in which a trigger commits the model to a valid call. In channels, one or the other.

        The text cannot open a thought that may come before it. Otherwise each output would have two parses, which is
        slow, and the reader might follow the one in which the grammar has not checked a call.
        """
        syntax = tools.syntax
        if channels := syntax.channels:
            remark = _optional(_tag(channels.remark, _FREE_TEXT, channels.remark_end))
            return _sequence(remark, either(after(channels.answer, _FREE_TEXT), self.calls(tools)))
        content = self._series(tools) if syntax.closing else self._call(tools)
        tags = [_tag(trigger, _sequence(_markup(rest), content), syntax.closing) for trigger, rest in syntax.starts]
        triggers, once = [start.trigger for start in syntax.starts], bool(syntax.closing) or not tools.parallel
        flags = {"excludes": [thinking.opener] if thinking and not thinking.begun else [], "stop_after_first": once}
        return {"type": "triggered_tags", "triggers": triggers, "tags": tags, **flags}

    def after_thinking(self, thinking: Thinking, body: Format, *, exact: bool) -> Format:
        """Thinking, which is optional unless it has begun, and then the body."""
        thought = _tag("" if thinking.begun else thinking.opener, _FREE_TEXT, thinking.closer)
        prefix = _sequence(thought, _optional(_text(thinking.gap)) if exact else _GAP)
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

    def _call(self, tools: ToolUse) -> Format:
        """One call, from its function's name on."""
        syntax, named = tools.syntax, []
        for function in tools.functions:
            arguments = self._leaf("json_schema", function.schema, function.param, "#")
            arguments.update(style=syntax.style, any_order=syntax.sorts_keys and not self._sets_key_order)
            named.append(_sequence(_markup((function.name, syntax.after_name)), arguments))
        return _sequence(either(*named), _markup(syntax.after_arguments))

    def _series(self, tools: ToolUse) -> Format:
        """A line break after a call must not commit the model to another."""
        separator, parts = tools.syntax.separator or "", [_markup(tools.syntax.before_name), self._call(tools)]
        if not tools.parallel:
            return _sequence(*parts)
        if separator.isspace():
            separator, parts = "", [*parts, _GAP]
        tags = [_tag("", _sequence(*parts), "")]
        return {"type": "tags_with_separator", "tags": tags, "separator": separator, "at_least_one": True}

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


def either(*options: Format) -> Format:
    return {"type": "or", "elements": list(options)}


def after(header: str, body: Format) -> Format:
    return _sequence(_text(header), body) if header else body


def _markup(markup: Markup) -> Format:
    if isinstance(markup, tuple):
        return _sequence(*map(_markup, markup))
    if isinstance(markup, AnyOf):
        return either(*map(_markup, markup.options))
    return _text(markup) if isinstance(markup, str) else {"type": "regex", "pattern": markup.pattern}


def _text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def _optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def _tag(begin: str, content: Format, end: str) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}
