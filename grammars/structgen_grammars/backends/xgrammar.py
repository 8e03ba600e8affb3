"""Masks by xgrammar: an Earley parser with masks worked out ahead. Its programs are compiled grammars, serialised.

Importing this module imports torch and transformers.
"""

import time
from collections import Counter
from weakref import WeakKeyDictionary

import numpy as np
import xgrammar
from cachetools import cached

from structgen_grammars.backends import Program
from structgen_grammars.backends.notation import char_class, counts, escape
from structgen_grammars.backends.spelling import MAX_FORCED_BYTES, SpellingMatcher
from structgen_grammars.errors import GrammarLimitError, UnsupportedSchemaError
from structgen_grammars.matching.matcher import Mask
from structgen_grammars.regex.tree import Chars, Choice, Node, Repeat, Text, walk
from structgen_grammars.syntax.nodes import FreeText, GrammarRule
from structgen_grammars.vocabulary import Vocabulary

# xgrammar counts no work, and an ambiguous grammar makes each mask dearer than the last.
MAX_MASK_CPU_S = 0.5


def build(root: Node, vocabulary: Vocabulary) -> bytes:
    """Compile the expression."""
    compiler = xgrammar.GrammarCompiler(_tokenizer_info(vocabulary), max_threads=1, cache_enabled=False)
    try:
        return compiler.compile_grammar(_ebnf(root)).serialize_json().encode()
    except RuntimeError as error:
        raise UnsupportedSchemaError(f"xgrammar cannot enforce this: {str(error).strip()[-200:]}") from None


def load(program: bytes, vocabulary: Vocabulary) -> Program:
    """Make what `build` gave ready to give out matchers."""
    compiled = xgrammar.CompiledGrammar.deserialize_json(program.decode(), _tokenizer_info(vocabulary))
    size_bytes = 16_384 + 2 * compiled.memory_size_bytes
    return Program(size_bytes, lambda: EarleyMatcher(xgrammar.GrammarMatcher(compiled), vocabulary))


@cached(WeakKeyDictionary(), key=lambda vocabulary: vocabulary)
def _tokenizer_info(vocabulary: Vocabulary) -> xgrammar.TokenizerInfo:
    return xgrammar.TokenizerInfo(vocabulary.text_bytes, stop_token_ids=list(vocabulary.eos_token_ids))


def _ebnf(root: Node) -> str:
    """A node is written in place where that is possible, since tokens that run across rules cost more to check."""
    nodes = walk(root)
    uses = Counter(child for node in nodes for child in node.children())
    named = [node for node in nodes if isinstance(node, GrammarRule | FreeText) or (uses[node] > 1 and node.children())]
    names = {node: f"r{index}" for index, node in enumerate(named)}
    bodies: dict[Node, str] = {}
    for node in nodes:
        bodies[node] = _body(node, [names.get(child) or bodies[child] for child in node.children()])
    rules = [f"root ::= {names.get(root) or bodies[root]}", *(f"{names[node]} ::= {bodies[node]}" for node in named)]
    return "\n".join(rules)


def _body(node: Node, parts: list[str]) -> str:
    match node:
        case Text(value):
            return _string(value)
        case Chars():
            return char_class(node)
        case Choice():
            return f"({' | '.join(parts)})"
        case Repeat(item):
            return (parts[0] if isinstance(item, Chars) else f"({parts[0]})") + counts(node)
        case FreeText(excludes):
            return f"TagDispatch(loop_after_dispatch=false, excludes=({', '.join(map(_string, excludes))}))"
    return " ".join(parts)


def _string(text: str) -> str:
    return f'"{"".join(escape(ord(char)) for char in text)}"'


class EarleyMatcher(SpellingMatcher):
    """Keeps the mask of the current position, which several questions need."""

    def __init__(self, native: xgrammar.GrammarMatcher, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._native = native
        self._mask: Mask | None = None

    def is_complete(self) -> bool:
        return self._native.is_completed()

    def _forced_bytes(self) -> bytes:
        return self._native.find_jump_forward_string().encode()[:MAX_FORCED_BYTES]

    def _allowed(self) -> Mask:
        if self._mask is None:
            mask, start = np.empty(self.num_words, dtype=np.int32), time.thread_time()
            self._native.fill_next_token_bitmask(mask)
            if time.thread_time() - start > MAX_MASK_CPU_S:
                cause = f"one mask took more than the limit of {MAX_MASK_CPU_S} s"
                raise GrammarLimitError(cause, hint="Make the grammar less ambiguous.")
            # Where most tokens are allowed, xgrammar leaves the bits of control tokens set as well.
            self._mask = mask & (self._vocabulary.longer_than(0) | self._vocabulary.eos_mask)
        return self._mask

    def _advance(self, token: int) -> bool:
        if self._vocabulary.is_special(token) or not self._native.accept_token(token):
            return False
        self._mask = None
        return True

    def _is_exhausted(self) -> bool:
        return self.is_complete() and np.array_equal(self._allowed(), self._vocabulary.eos_mask)

    def _retreat(self, num_tokens: int) -> None:
        self._native.rollback(num_tokens)
        self._mask = None

    def _detach(self) -> None:
        self._native = self._native.fork()
