"""The final check of a tag's styled values: each is found in the text, read back and validated, without any masks."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from structgen_grammars.backends.parses.automaton import Automaton, Parse, state_of
from structgen_grammars.regex.tree import Node, walk
from structgen_grammars.schema.styles.reading import read_arguments
from structgen_grammars.schema.styles.table import STYLES
from structgen_grammars.schema.validator import Validator
from structgen_grammars.syntax.nodes import Json
from structgen_grammars.vocabulary import Vocabulary

_DECODER = json.JSONDecoder()


class ArgumentCheck:
    """Thread-safe."""

    def __init__(self, root: Node, vocabulary: Vocabulary) -> None:
        self._root, self._vocabulary = root, vocabulary
        self._values = {node for node in walk(root) if isinstance(node, Json)}
        texts = {node.schema_text for node in self._values if node.style != "json"}
        self._validators = {text: Validator(text) for text in texts}

    def finds_fault(self, text: str, source: str | None) -> bool:
        """Whether the text has the tag's form, but only with a styled value that its schema does not admit."""
        if not self._validators or self._parses(text, source, validate=True):
            return False
        return self._parses(text, source, validate=False)

    def _parses(self, text: str, source: str | None, *, validate: bool) -> bool:
        automaton, vocabulary = Automaton(self._root, self._vocabulary, self._values, ()), self._vocabulary
        markers, offset = {}, 0
        for index, part in enumerate(vocabulary.split_at_markers(text, control=True)):
            markers[offset], offset = part * (index % 2), offset + len(part)
        arrivals: dict[int, list[Parse]] = defaultdict(list)
        state = automaton.start
        for at in range(len(text) + 1):
            automaton.refuel()
            entered: set[Parse] = set()
            while True:  # A value may be empty, and another follow it.
                state = state_of([*state, *arrivals.pop(at)]) if at in arrivals else state
                if not (entries := set(automaton.column(state).entries) - entered):
                    break
                entered |= entries
                for node, _, then in entries:
                    for end in self._ends(node, text, at, source, validate):
                        arrivals[end].append(then)
            if name := markers.get(at):
                arrivals[at + len(name)] += automaton.after_token(state, vocabulary.markers[name])
            for code in text[at : at + 1].encode(errors="surrogatepass"):
                state = automaton.after_byte(state, code)
        return automaton.column(state).is_whole

    def _ends(self, node: Json, text: str, start: int, source: str | None, validate: bool) -> Iterator[int]:
        """Where a value that begins at `start` may end."""
        with suppress(ValueError, RecursionError):
            if node.style == "json":
                yield _DECODER.raw_decode(text, start)[1]
                return
            style, validator = STYLES[node.style], self._validators[node.schema_text]
            _, end, is_valid = read_arguments(text, style, validator, start, source)
            if is_valid is not False or not validate:
                yield end
            elif style.is_markup:  # The last elements may belong to what follows.
                marks = re.compile(re.escape(style.lead)).finditer(text, start, end)
                for mark in marks:
                    with suppress(ValueError):
                        shorter = read_arguments(text[: mark.start()], style, validator, start, source)
                        yield from [shorter.end] * (shorter.is_valid is not False)
