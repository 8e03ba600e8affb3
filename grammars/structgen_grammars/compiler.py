"""The entry point: constraints in, grammars out."""

import dataclasses
import hashlib
import json
import os
import threading
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

from cachetools import LRUCache

from structgen_grammars.backends import Importing, Program, select
from structgen_grammars.constraint import Constraint, Lowered, json_text
from structgen_grammars.disk_cache import DiskCache
from structgen_grammars.errors import GrammarError, GrammarLimitError
from structgen_grammars.grammar import Grammar
from structgen_grammars.matching.kept import Kept
from structgen_grammars.vocabulary import Vocabulary

DEFAULT_CACHE_BYTES = 256 << 20
_VALIDATOR_BYTES = 100  # For each character of a schema; a generous guess.
_constraint_values = attrgetter(*(field.name for field in dataclasses.fields(Constraint)))


class GrammarCompiler:
    """Compiles constraints for one tokenizer. Thread-safe; it starts no thread or process of its own.

    Args:
        tokenizer: A transformers tokenizer, or a Vocabulary.
        vocab_size: The masks' width in tokens, where the model's logits are wider or narrower than the tokenizer.
        eos_token_ids: The tokens that end an output. By default, the tokenizer's own.
        backend: "auto", or one of "llguidance", "xgrammar" and "outlines" to refuse what that one cannot enforce.
        cache_bytes: The bound on the memory that cached grammars hold. Their latest sources may hold half as much
            again, or one alone what it needs.
        cache_dir: A folder in which lowered constraints outlive the process.

    A pickled compiler has the same settings and an empty memory cache.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        vocab_size: int | None = None,
        eos_token_ids: int | Iterable[int] | None = None,
        backend: str = "auto",
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if backend not in select.BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(select.BACKENDS)}, got {backend!r}")
        if not isinstance(tokenizer, Vocabulary):
            tokenizer = Vocabulary.from_tokenizer(tokenizer, vocab_size, eos_token_ids)
        elif vocab_size is not None or eos_token_ids is not None:
            raise ValueError("a Vocabulary has its own size and end-of-sequence tokens")
        self.vocabulary: Vocabulary = tokenizer
        self.backend = backend
        self._grammars: LRUCache[Hashable, tuple[Grammar, int]] = LRUCache(cache_bytes, getsizeof=itemgetter(1))
        self._kept = Kept(cache_bytes // 2)
        self._lock = threading.Lock()
        self._disk = None if cache_dir is None else DiskCache(cache_dir)

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = partial(type(self), backend=self.backend, cache_bytes=int(self._grammars.maxsize))
        return rebuild, (self.vocabulary,), {"_disk": self._disk}

    def json_schema(
        self, schema: Any, *, whitespace: str = "standard", key_order: str = "schema", extra_keys: bool = False
    ) -> Grammar:
        """The output is one JSON value that is valid under the schema: JSON data, JSON text or a Pydantic class."""
        return self.compile(Constraint("json_schema", json_text(schema), whitespace, key_order, extra_keys))

    def regex(self, pattern: str) -> Grammar:
        """The whole output matches the pattern."""
        return self.compile(Constraint("regex", pattern))

    def ebnf(self, text: str) -> Grammar:
        """The whole output derives from the rule `root` of a GBNF grammar, or `start` of a Lark one."""
        return self.compile(Constraint("ebnf", text))

    def choice(self, choices: Sequence[str]) -> Grammar:
        """The output is one of the strings."""
        if isinstance(choices, str):
            raise GrammarError("choices must be a list of strings, got one string")
        return self.compile(Constraint("choice", json_text(list(choices))))

    def structural_tag(
        self, tag: Any, *, whitespace: str = "standard", key_order: str = "schema", extra_keys: bool = False
    ) -> Grammar:
        """The output is free text with constrained spans. The options apply to the schemas inside."""
        return self.compile(Constraint("structural_tag", json_text(tag), whitespace, key_order, extra_keys))

    def compile(self, constraint: Constraint) -> Grammar:
        """Lower and bind."""
        return self.bind(self.lower(constraint))

    def lower(self, constraint: Constraint, *, importing: Importing = nullcontext, for_budget: bool = False) -> Lowered:
        """Do all the slow work, and raise every refusal as a GrammarError.

        The context that `importing` gives surrounds the first import of xgrammar, for a caller that times the rest.
        `for_budget` adds what `budget_matcher` needs, which would otherwise lower each schema a second time.
        """
        for_budget = for_budget and select.may_hold_schemas(constraint)
        key = self._key(constraint, for_budget)
        if grammar := self._cached(key):
            return grammar.lowered
        if self._disk and (stored := self._disk.get(key, constraint)):
            return stored
        try:
            lowered = select.lower(key, constraint, self.vocabulary, self.backend, importing, for_budget)
        except RecursionError:
            raise GrammarLimitError("the constraint is nested deeper than Python's recursion limit") from None
        if self._disk and lowered.constraint == constraint:
            self._disk.put(lowered)
        return lowered

    def bind(self, lowered: Lowered) -> Grammar:
        """Load what `lower` gave, here or in another process with the same vocabulary."""
        grammar = self._cached(lowered.key)
        if grammar is None:
            program = select.load(lowered, self.vocabulary)
            grammar = Grammar(lowered, program, self.vocabulary, self._kept)
            self._keep(lowered.key, grammar, lowered.size_bytes + program.size_bytes)
        return grammar

    def checker(self, lowered: Lowered) -> Grammar:
        """As `bind`, for a caller that checks finished texts. A schema's masks, which that never needs, load on use."""
        if lowered.constraint.kind != "json_schema":
            return self.bind(lowered)
        key = ("checker", lowered.key)
        grammar = self._cached(key)
        if grammar is None:
            bound_on_use = Program(0, lambda: self.bind(lowered).unsourced_matcher())
            grammar = Grammar(lowered, bound_on_use, self.vocabulary, self._kept)
            self._keep(key, grammar, lowered.size_bytes + _VALIDATOR_BYTES * len(lowered.constraint.text))
        return grammar

    def warm_up(self, *, masks: bool = True) -> None:
        """Build the tables that the first compile, and with `masks` the first matcher, would otherwise wait for."""
        for constraint in (Constraint("json_schema", '{"type": "object"}'), Constraint("regex", "a")):
            with suppress(GrammarError):
                lowered = select.lower(self._key(constraint), constraint, self.vocabulary, "auto", nullcontext)
                if masks:
                    select.load(lowered, self.vocabulary).matcher().fill_mask(self.vocabulary.mask_of(()))

    @property
    def cached_bytes(self) -> int:
        """About how much memory the cached grammars and their sources hold."""
        return int(self._grammars.currsize) + self._kept.size_bytes

    def _cached(self, key: Hashable) -> Grammar | None:
        with self._lock:
            return self._grammars[key][0] if key in self._grammars else None

    def _keep(self, key: Hashable, grammar: Grammar, size_bytes: int) -> None:
        with self._lock, suppress(ValueError):  # It is larger than the whole cache.
            self._grammars.setdefault(key, (grammar, size_bytes))

    def _key(self, constraint: Constraint, for_budget: bool = False) -> str:
        identity = [self.vocabulary.fingerprint, self.backend, for_budget, *_constraint_values(constraint)]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()
