"""The one constraint that holds a whole output: its thinking, then tool calls or the answer."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from structgen.engine.errors import RequestError
from structgen.engine.intake.split import constraint_text
from structgen.engine.thinking.markers import Thinking
from structgen.server.openai.call_reader import Beside
from structgen.server.openai.readers import Readers
from structgen.server.openai.stated_constraint import StatedConstraint
from structgen.server.openai.tag_builder import Format, TagBuilder, after, either
from structgen.server.openai.tools import ToolUse
from structgen_grammars import Constraint

_JSON_OPTIONS = ("whitespace", "key_order", "extra_keys")
# An object whose schema has no other keywords gets no key that the schema does not spell.
_CLOSED_KEYWORDS = frozenset(("$defs", "$schema", "description", "properties", "required", "title", "type"))


class OutputGrammar:
    """`constraint` is None for free text, and `param` is the field that its errors name."""

    def __init__(
        self,
        answer: StatedConstraint | None,
        settings: Mapping[str, Any],
        tools: ToolUse | None = None,
        thinking: Thinking | None = None,
    ) -> None:
        """`settings` are sampling parameters, of which those about the spelling of JSON count."""
        self._options = {name: settings[name] for name in _JSON_OPTIONS if name in settings}
        self.builder = TagBuilder(sets_key_order="key_order" in settings)
        self.thinking = thinking
        self.tools = self._beside(answer, tools) if answer and tools else tools
        self.has_answer = answer is not None
        self.is_exact = answer is not None and answer.kind != "json_schema"  # Leading whitespace is a part of it.
        self._channels = tools.syntax.channels if tools else None
        if thinking and self._channels:  # The answer's header is all that tells it from a call.
            thinking = dataclasses.replace(thinking, lead="")
        names = frozenset(function.name for function in tools.functions) if tools else frozenset()
        beside: Beside = "answer" if answer else "nothing" if tools and tools.required else "text"
        self.readers = Readers(thinking, self.is_exact, self.tools.syntax if self.tools else None, names, beside)
        self.param = "tools" if tools or not answer else answer.param
        self.constraint = self._constraint(answer) if answer or tools else None

    def _beside(self, answer: StatedConstraint, tools: ToolUse) -> ToolUse:
        """A call must be told from an answer by its start, or an answer could pass for a call with any arguments."""
        if tools.required:
            raise RequestError(f"forces a call, so {answer.param} could never apply", "tool_choice")
        if answer.kind not in ("json_schema", "choice"):
            cause = 'could spell a call, so it needs tool_choice "none"; only JSON or choices can stand beside tools'
            raise RequestError(cause, answer.param)
        if tools.syntax.lead and self._may_hold_key(answer, "parameters"):
            return dataclasses.replace(tools, syntax=tools.syntax.with_lead_required())
        return tools

    def _may_hold_key(self, answer: StatedConstraint, key: str) -> bool:
        if answer.kind == "choice":
            return any(key in text for text in answer.value)
        schema = answer.parsed()
        if self._options.get("extra_keys") or not isinstance(schema, dict) or not schema.get("properties"):
            return True
        keywords = {name for name, value in schema.items() if (name, value) != ("additionalProperties", False)}
        return not keywords <= _CLOSED_KEYWORDS or key in json.dumps([*schema["properties"], schema.get("required")])

    def _constraint(self, answer: StatedConstraint | None) -> Constraint:
        thinking = self.thinking
        # `after` knows no thinking that may not come, no header, and no answer whose leading whitespace counts.
        spelt_thinking = thinking if thinking and (self.is_exact or thinking.lead or not thinking.begun) else None
        marker = thinking.closer if thinking and not spelt_thinking else None
        if answer and not self.tools and not spelt_thinking:
            kind, value = answer.kind, answer.value
        else:
            kind, value = "structural_tag", self.builder.finish(self._format(answer, spelt_thinking))
        options = self._options if kind in ("json_schema", "structural_tag") else {}
        return Constraint(kind, constraint_text(value, self.param), after=marker, **options)

    def _format(self, answer: StatedConstraint | None, thinking: Thinking | None) -> Format:
        builder, tools = self.builder, self.tools
        header = self._channels.answer if self._channels else ""
        options = [after(header, builder.answer(answer))] if answer else []
        if tools:
            is_among_text = not (answer or tools.required)
            options.append(builder.text_and_calls(tools, thinking) if is_among_text else builder.calls(tools))
        if thinking is None:
            return either(*options)
        body = after("" if self._channels else thinking.lead, either(*options))
        return builder.after_thinking(thinking, body, exact=self.is_exact or bool(thinking.lead))
