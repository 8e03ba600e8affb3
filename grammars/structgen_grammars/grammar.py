"""A compiled constraint."""

from functools import cached_property

from structgen_grammars.backends import Program, select
from structgen_grammars.backends.llguidance import branches
from structgen_grammars.backends.parses.arguments import ArgumentCheck
from structgen_grammars.constraint import Lowered
from structgen_grammars.errors import GrammarError
from structgen_grammars.matching.budget import BudgetMatcher, Closer, closer_bytes, make_closer
from structgen_grammars.matching.kept import Kept
from structgen_grammars.matching.matcher import Matcher
from structgen_grammars.schema.handover import PackedSchema
from structgen_grammars.schema.source import Source
from structgen_grammars.schema.validator import Validator
from structgen_grammars.vocabulary import Vocabulary


class Grammar:
    """Gives out matchers and checks finished texts. It holds no output's state, and threads may share it."""

    def __init__(self, lowered: Lowered, program: Program, vocabulary: Vocabulary, kept: Kept | None = None) -> None:
        self.lowered = lowered
        self.vocabulary = vocabulary
        self._program = program
        self._kept = kept or Kept()  # Several outputs often share one source.

    @property
    def backend(self) -> str:
        """Which engine computes the masks: "llguidance", "xgrammar" or "outlines"."""
        return self.lowered.backend

    def matcher(self, source: str | None = None) -> Matcher:
        """A matcher at the start of an output. `source` is the text that verbatim strings are taken from."""
        if not self.lowered.needs_source:
            return self._program.matcher()
        if source is None:
            raise GrammarError("the schema has x-verbatim strings, but there is no source to take them from")
        return self._kept.get((self.lowered.key, "program"), source, lambda: self._quoting(source)).matcher()

    def unsourced_matcher(self) -> Matcher:
        """A matcher for which any string counts as verbatim, to try a schema without a source."""
        return self._program.matcher()

    def budget_matcher(self, max_tokens: int, source: str | None = None) -> BudgetMatcher:
        """A matcher whose output is complete within `max_tokens`. Raises BudgetTooSmallError if none can be."""
        matcher = self.matcher(source)
        source = source if self.lowered.needs_source else None
        closer = self._kept.get((self.lowered.key, "closer"), source, lambda: self._closer(source))
        return BudgetMatcher(matcher, closer, self.vocabulary, max_tokens)

    def check(self, text: str, source: str | None = None) -> bool:
        """Whether a whole text satisfies the constraint.

        A JSON schema is checked by a validator that shares nothing with the masks, and so whatever the text's
        whitespace and key order. Where that cannot decide, a matcher does. A tag is checked by a matcher, and
        its styled values are also read back and validated.
        """
        if self.lowered.constraint.kind != "json_schema":
            is_tag = self.lowered.constraint.kind == "structural_tag"
            return self.matcher(source).takes_whole(text) and not (is_tag and self._arguments.finds_fault(text, source))
        verdict = self._validator.verdict(self._after_marker(text), source)
        return self.matcher(source).takes_whole(text) if verdict is None else verdict

    def source_spans(self, text: str, source: str | None) -> dict[str, tuple[int, int]]:
        """By JSON pointer, the [start, end) in `source` of each verbatim string of a valid text, in characters.

        A string that occurs more than once is placed by the order of its list, and near the rest of its item.
        """
        if not self.lowered.needs_source or source is None or self.lowered.constraint.kind != "json_schema":
            return {}
        return self._validator.source_spans(self._after_marker(text), source)

    def _quoting(self, source: str) -> tuple[Program, int]:
        quoted = Source(source)
        narrowed = filter(None, (schema.rules_for(quoted) for schema in self._schemas))
        program = branches.load(self.lowered, self.vocabulary, quoted, narrowed)
        return program, program.size_bytes

    def _closer(self, source: str | None) -> tuple[Closer, int]:
        closer = make_closer(self.lowered.constraint, self._schemas, self.vocabulary, source)
        return closer, closer_bytes(self.lowered, source)

    def _after_marker(self, text: str) -> str:
        marker = self.lowered.constraint.after
        return text.partition(marker)[2] if marker else text

    @cached_property
    def _schemas(self) -> list[PackedSchema]:
        """A caller who asks for a budget, and did not lower `for_budget`, pays for lowering again here."""
        return list(map(PackedSchema, self.lowered.spaces or select.pack_schemas(self.lowered.constraint)))

    @cached_property
    def _arguments(self) -> ArgumentCheck:
        return ArgumentCheck(select.whole_expression(self.lowered.constraint), self.vocabulary)

    @cached_property
    def _validator(self) -> Validator:
        return Validator(self.lowered.constraint.text)
