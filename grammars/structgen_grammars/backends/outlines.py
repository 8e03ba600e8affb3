"""Masks by outlines-core: a table from state and token to state. Its programs are that table, serialised."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

import outlines_core

from structgen_grammars.backends import Program
from structgen_grammars.backends.dfa_size import has_small_dfa
from structgen_grammars.backends.notation import char_class, counts, escape
from structgen_grammars.backends.spelling import MAX_FORCED_BYTES, SpellingMatcher
from structgen_grammars.errors import GrammarLimitError, UnsupportedSchemaError
from structgen_grammars.matching.matcher import Mask
from structgen_grammars.regex.tree import Chars, Choice, Node, Repeat, Text, walk
from structgen_grammars.syntax.nodes import FreeText
from structgen_grammars.vocabulary import Vocabulary

MAX_PATTERN_CHARS = 1_000_000
_MAX_KNOWN_STATES = 256
_MAX_KNOWN_SPELLINGS = 128  # For each state.
_HINT = 'Use the back end "auto".'


def is_small(root: Node, vocabulary: Vocabulary) -> bool:
    """Whether the table is quick to build and light to keep."""
    if not has_small_dfa(root, b""):  # This much is known without a look at the vocabulary.
        return False
    return has_small_dfa(root, bytes(text[0] for text in _usable_tokens(root, vocabulary)))


def build(root: Node, vocabulary: Vocabulary) -> bytes:
    """Build the table."""
    tokens = _usable_tokens(root, vocabulary)
    tokens.setdefault(b"\0", []).append(vocabulary.size)
    try:
        # Without the anchor, the automaton would stop at "a" in `a|ab`, as a search does. Since outlines takes no
        # anchor that the start can reach, the pattern opens with a byte that a token past the vocabulary skips.
        pattern = rf"\x00(?:{_pattern(root)})\z"
        index = outlines_core.Index(pattern, outlines_core.Vocabulary(vocabulary.eos_token_ids[0], tokens))
    except UnsupportedSchemaError:
        raise
    except ValueError as error:
        raise UnsupportedSchemaError(f"outlines cannot enforce this: {str(error)[:200]}", hint=_HINT) from None
    return bytes(index.__reduce__()[1][0])


def _pattern(root: Node) -> str:
    patterns: dict[Node, str] = {}
    for node in walk(root):
        if isinstance(node, FreeText) or not all(child in patterns for child in node.children()):
            what = "free text before a marker" if isinstance(node, FreeText) else "recursion"
            raise UnsupportedSchemaError(f"the outlines back end cannot enforce {what}", hint=_HINT)
        parts = [patterns[child] for child in node.children()]
        if sum(map(len, parts)) > MAX_PATTERN_CHARS:
            raise GrammarLimitError(f"as a regex, it is over the limit of {MAX_PATTERN_CHARS} characters", hint=_HINT)
        match node:
            case Text(value):
                patterns[node] = "".join(escape(ord(char)) for char in value)
            case Chars():
                patterns[node] = char_class(node)
            case Choice():
                patterns[node] = f"(?:{'|'.join(parts)})"
            case Repeat():
                patterns[node] = f"(?:{parts[0]}){counts(node)}"
            case _:
                patterns[node] = "".join(parts)
    return patterns[root]


def _usable_tokens(root: Node, vocabulary: Vocabulary) -> dict[bytes, list[int]]:
    """The tokens made only of bytes that the expression has. The table's cost grows with their number."""
    alphabet: set[int] = set()
    for node in walk(root):
        if isinstance(node, Text):
            alphabet.update(node.value.encode())
        elif isinstance(node, Chars):
            for low, high in node.ranges:
                alphabet.update(range(min(low, 128), high + 1 if high < 128 else 256))
    tokens = defaultdict(list)
    for token in vocabulary.made_of(alphabet):
        tokens[vocabulary.text_bytes[token]].append(token)
    return tokens


@dataclass(slots=True)
class _TableState:
    """What has been worked out about one state of the table."""

    mask: Mask
    is_last: bool
    only_byte: bytes  # The byte that must come next, if there is one.
    forced: dict[int, list[int]] = field(default_factory=dict)  # By the token before.


def _study(index: outlines_core.Index, vocabulary: Vocabulary, number: int) -> _TableState:
    is_final = index.is_final_state(number)
    tokens = set(index.get_allowed_tokens(number) or ()) - {*vocabulary.eos_token_ids, vocabulary.size}
    mask = vocabulary.mask_of(tokens) | (vocabulary.eos_mask if is_final else 0)
    firsts = {vocabulary.text_bytes[token][:1] for token in tokens}
    return _TableState(mask, is_final and not tokens, firsts.pop() if len(firsts) == 1 and not is_final else b"")


def load(program: bytes, vocabulary: Vocabulary) -> Program:
    """Make what `build` gave ready to give out matchers, which share what is known of its states."""
    index = outlines_core.Index.from_binary(program)
    state = lru_cache(_MAX_KNOWN_STATES)(partial(_study, index, vocabulary))
    most_states = min(_MAX_KNOWN_STATES, len(program) // 4)
    size_bytes = 8 * len(program) + most_states * (4 * vocabulary.num_words + 1024)
    return Program(size_bytes, partial(TableMatcher, index, state, vocabulary))


class TableMatcher(SpellingMatcher):
    """Keeps the states that it has passed."""

    def __init__(self, index: outlines_core.Index, state: Callable[[int], _TableState], vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._index = index
        self._state = state
        self._path = [index.get_next_state(index.get_initial_state(), vocabulary.size)]

    def is_complete(self) -> bool:
        return self._index.is_final_state(self._path[-1])

    def forced_tokens(self) -> list[int]:
        state, last = self._state(self._path[-1]), self._tokens[-1] if self._tokens else -1
        if not state.only_byte:
            return []
        tokens = state.forced.get(last)
        if tokens is None:
            tokens = super().forced_tokens()
            if len(state.forced) < _MAX_KNOWN_SPELLINGS:
                state.forced[last] = tokens
        return tokens.copy()

    def _forced_bytes(self) -> bytes:
        forced, number = b"", self._path[-1]
        while number is not None and len(forced) < MAX_FORCED_BYTES:
            byte = self._state(number).only_byte
            if byte not in self._vocabulary.byte_tokens:
                break
            forced += byte
            number = self._index.get_next_state(number, self._vocabulary.byte_tokens[byte])
        return forced

    def _allowed(self) -> Mask:
        return self._state(self._path[-1]).mask

    def _advance(self, token: int) -> bool:
        number = self._index.get_next_state(self._path[-1], token)
        if number is not None:
            self._path.append(number)
        return number is not None

    def _is_exhausted(self) -> bool:
        return self._state(self._path[-1]).is_last

    def _retreat(self, num_tokens: int) -> None:
        del self._path[-num_tokens:]

    def _detach(self) -> None:
        self._path = self._path.copy()
