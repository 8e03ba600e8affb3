"""The mask engines behind one interface. Each peer uses its own schema compiler, with its nearest options."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from structgen_grammars import GrammarCompiler, UnsatisfiableSchemaError
from structgen_grammars.matching.matcher import Mask


class Settings(NamedTuple):
    whitespace: str = "flexible"
    key_order: str = "schema"
    extra_keys: bool = True


class Cursor(Protocol):
    def fill_mask(self, row: Mask) -> None: ...

    def accept(self, token: int) -> bool: ...


Compiled = Callable[[], Cursor]


class Unsatisfiable(Exception):
    """The engine says that no value satisfies the schema."""


class Structgen:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._compiler = GrammarCompiler(tokenizer, cache_bytes=0)
        self._settings = settings

    def compile(self, schema: Any) -> Compiled:
        try:
            return self._compiler.json_schema(schema, **self._settings._asdict()).matcher
        except UnsatisfiableSchemaError as error:
            raise Unsatisfiable(str(error)) from None


class LLGuidance:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        import llguidance.hf

        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer)
        self._options: Any = {"whitespace_flexible": settings.whitespace == "flexible"}
        if settings.whitespace == "standard":
            self._options |= {"item_separator": ", ", "key_separator": ": "}

    def compile(self, schema: Any) -> Compiled:
        from llguidance import LLMatcher

        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=self._options)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise (Unsatisfiable if "Unsatisfiable" in matcher.get_error() else ValueError)(matcher.get_error())
        return lambda: _LLGuidanceCursor(matcher.deep_copy())


class _LLGuidanceCursor:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self.accept = matcher.consume_token

    def fill_mask(self, row: Mask) -> None:
        self._matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)


class XGrammar:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        import xgrammar

        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=len(tokenizer))
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        self._options = {
            "any_whitespace": settings.whitespace == "flexible",
            "separators": (",", ":") if settings.whitespace == "compact" else None,
            "strict_mode": not settings.extra_keys,
        }

    def compile(self, schema: Any) -> Compiled:
        import xgrammar

        grammar = self._compiler.compile_json_schema(json.dumps(schema), **self._options)
        return lambda: _XGrammarCursor(xgrammar.GrammarMatcher(grammar))


class _XGrammarCursor:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self.accept = matcher.accept_token

    def fill_mask(self, row: Mask) -> None:
        import torch

        self._matcher.fill_next_token_bitmask(torch.from_numpy(row)[None])


class Outlines:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        import outlines_core

        tokens: dict[bytes, list[int]] = {}
        for token, text in enumerate(GrammarCompiler(tokenizer).vocabulary.text_bytes):
            if text:
                tokens.setdefault(text, []).append(token)
        self._vocabulary = outlines_core.Vocabulary(tokenizer.eos_token_id, tokens)
        self._whitespace = {"flexible": r"[ \t\r\n]*", "standard": " ?", "compact": ""}[settings.whitespace]

    def compile(self, schema: Any) -> Compiled:
        from outlines_core import Guide, Index
        from outlines_core.json_schema import build_regex_from_schema

        index = Index(build_regex_from_schema(json.dumps(schema), self._whitespace), self._vocabulary)
        return lambda: _OutlinesCursor(Guide(index))


class _OutlinesCursor:
    def __init__(self, guide: Any) -> None:
        self._guide = guide

    def fill_mask(self, row: Mask) -> None:
        self._guide.write_mask_into(row.ctypes.data, len(row), row.itemsize)

    def accept(self, token: int) -> bool:
        self._guide.advance(token, return_tokens=False)
        return True


ENGINES = {"structgen": Structgen, "llguidance": LLGuidance, "xgrammar": XGrammar, "outlines": Outlines}
