"""A compiled constraint."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from structgen_grammars.backends import Program
from structgen_grammars.constraint import Lowered
from structgen_grammars.errors import GrammarError
from structgen_grammars.json_rules import json_checker
from structgen_grammars.matcher import Matcher
from structgen_grammars.vocabulary import Vocabulary


class Grammar:
    """Gives out matchers and checks finished texts. It holds no output's state, and threads may share it."""

    def __init__(self, lowered: Lowered, program: Program, vocabulary: Vocabulary) -> None:
        self.lowered = lowered
        self.vocabulary = vocabulary
        self._program = program

    @property
    def backend(self) -> str:
        """Which engine computes the masks: "llguidance", "xgrammar" or "outlines"."""
        return self.lowered.backend

    def matcher(self, source: str | None = None) -> Matcher:
        """A matcher at the start of an output. `source` is the text that verbatim strings are taken from."""
        if self.lowered.needs_source and source is None:
            raise GrammarError("the schema has x-verbatim strings, but there is no source to take them from")
        return self._program.matcher()

    def check(self, text: str, source: str | None = None) -> bool:
        """Whether a whole text satisfies the constraint.

        A JSON schema is checked by a validator that shares nothing with the masks, and so whatever the text's
        whitespace and key order.
        """
        constraint = self.lowered.constraint
        if constraint.kind != "json_schema":
            return self._matches(text, source)
        if constraint.after:
            text = text.partition(constraint.after)[2]
        return self._check_json(text, source)

    @cached_property
    def _check_json(self) -> Callable[[str, str | None], bool]:
        return json_checker(self.lowered.constraint.text)

    def _matches(self, text: str, source: str | None) -> bool:
        """Feed the text to a matcher, reading a marker's name as its token wherever the grammar takes that."""
        matcher, vocabulary = self.matcher(source), self.vocabulary
        for index, part in enumerate(vocabulary.split_at_markers(text, control=True)):
            if index % 2 and matcher.accept(vocabulary.markers[part]):
                continue
            data = part.encode(errors="surrogatepass")
            tokens = vocabulary.encode(data)
            if b"".join(map(vocabulary.token_bytes, tokens)) != data or not all(map(matcher.accept, tokens)):
                return False
        return matcher.is_complete()
