"""Compiles each of xgrammar's built-in model tags, and compares the two engines' masks along random walks.

    python -m benchmarks.grammars.model_tags

The vocabulary is the bytes and the tag's own markers. A walk mixes single bytes with pieces of the tag's fixed texts.
"""

import argparse
import itertools
import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import xgrammar
from xgrammar import builtin_structural_tag as builtin

from benchmarks.grammars.tag_agreement import small_vocabulary
from structgen_grammars import Grammar, GrammarCompiler, GrammarError, Matcher, Vocabulary
from structgen_grammars.schema.limits import MAX_WHITESPACE
from structgen_grammars.schema.styles.table import STYLES


def _tool(name: str, **properties: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": [*properties][:2], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [
    _tool("get", city={"type": "string"}, days={"type": "integer", "minimum": 1, "maximum": 30}),
    _tool("get_all", unit={"type": "string", "enum": ["c", "f"]}, exact={"type": "boolean"}),
]
MODELS = sorted(builtin._structural_tag_registry)
_CHOICES = ["auto", "required", "none", {"type": "function", "function": {"name": "get"}}]
_MARKER = re.compile(r"\]<\]minimax\[>\[|<[^<>\s]{3,40}>")
_CLOSINGS = ['"', *(style.closing.replace("{key}", "city") for style in STYLES.values() if not style.python)]
_ODD = {bytes([code]) for code in range(256) if not 32 <= code < 127} - {b"\n"} | {b"\\"}
_FEW = 40
_MAX_TOKENS = 400


def variants(model: str) -> list[dict[str, Any]]:
    """The arguments for each of the model's tags."""
    keys = ("tool_choice", "reasoning", "parallel_tool_calls", "token_markers")
    has_markers = model in builtin._structural_tag_marker_tokens
    values = itertools.product(_CHOICES, ("enabled", "disabled", "auto"), (True, False), {False, has_markers})
    return [dict(zip(keys, picked, strict=True)) for picked in values]


def _fixed_texts(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from () if name == "json_schema" else _fixed_texts(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _fixed_texts(item, key)
    elif isinstance(value, str) and value and key not in ("type", "style", "pattern"):
        yield value


class ModelComparison:
    """`counts` says how much has been compared."""

    def __init__(self, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._rng = random.Random(seed)

    def faults(self, model: str, arguments: list[dict[str, Any]], num_walks: int) -> Iterator[str]:
        """The first disagreement about each of these tags of the model."""
        tags = [builtin.get_model_structural_tag(model, TOOLS, **one).model_dump() for one in arguments]
        texts = sorted(set(_fixed_texts(tags)))
        vocabulary = small_vocabulary([], sorted({name for text in texts for name in _MARKER.findall(text)}))
        info = xgrammar.TokenizerInfo(vocabulary.text_bytes, stop_token_ids=list(vocabulary.eos_token_ids))
        ours, theirs = GrammarCompiler(vocabulary), xgrammar.GrammarCompiler(info, max_threads=1)
        for one, tag in zip(arguments, tags, strict=True):
            try:
                grammar = ours.structural_tag(tag, whitespace="flexible")
            except GrammarError as error:
                yield f"{model} {one}: refused: {error}"
                continue
            self.counts["tags that keep every parse" if b'"tree"' in grammar.lowered.program else "tags in Lark"] += 1
            compiled = theirs.compile_structural_tag(json.dumps(tag))
            walks = (self._walk(grammar, xgrammar.GrammarMatcher(compiled), texts) for _ in range(num_walks))
            if fault := next(filter(None, walks), None):
                yield f"{model} {one}: {fault}"

    def _walk(self, grammar: Grammar, theirs: Any, texts: list[str]) -> str | None:
        rng, vocabulary, ours = self._rng, grammar.vocabulary, grammar.matcher()
        end, share_of_markers = vocabulary.eos_token_ids[0], rng.choice([1, 1, 0.5])
        path: list[int] = []
        planned: list[int] = []
        while len(path) < _MAX_TOKENS:
            mine, other = _allowed(vocabulary, ours.fill_mask), _allowed(vocabulary, theirs.fill_next_token_bitmask)
            text = b"".join(map(vocabulary.token_bytes, path))
            self.counts["masks"] += 1
            for token in sorted(mine ^ other):
                is_ours = token in mine or ours.fork().accept(token)
                if is_ours != theirs.fork().accept_token(token):
                    if not (reason := _excuse(ours, grammar, path, token, is_ours)):
                        taker = "we allow" if is_ours else "xgrammar allows"
                        return f"after {text[-120:]!r}, only {taker} {vocabulary.token_bytes(token)!r}"
                    self.counts[reason] += 1
            options = mine & other
            if end in options and (len(options) == 1 or rng.random() < 0.05):
                self.counts["whole outputs"] += 1
                is_misread = b'"Token"' in grammar.lowered.program and _spells_a_marker(vocabulary, path)
                return None if is_misread or grammar.check(text.decode()) else f"{text!r} fails the check"
            if not (options := options - {end}):
                return f"after {text[-120:]!r}, no token is allowed by both"
            if not (planned and planned[0] in options) and rng.random() < 0.5:
                markup = rng.random() < share_of_markers
                pieces = (vocabulary.encode(piece.encode(), markup=markup) for piece in texts + _CLOSINGS)
                planned = rng.choice([tokens for tokens in pieces if tokens[0] in options] or [[]])
            token = planned.pop(0) if planned and planned[0] in options else rng.choice(sorted(options))
            if not (ours.accept(token) and theirs.accept_token(token)):
                return f"after {text[-120:]!r}, {vocabulary.token_bytes(token)!r} was allowed and then refused"
            path.append(token)
        return None


def _excuse(matcher: Matcher, grammar: Grammar, path: list[int], token: int, is_ours: bool) -> str | None:
    """The known difference that explains why only one engine takes the token."""
    vocabulary, is_xml = grammar.vocabulary, "_xml" in grammar.lowered.constraint.text
    text, spelling = b"".join(map(vocabulary.token_bytes, path)), vocabulary.token_bytes(token)
    if is_ours:
        return "an integer written as 5.0" if spelling == b"." and text[-1:].isdigit() else None
    if spelling.isspace() and text[-MAX_WHITESPACE:].isspace() and len(text) >= MAX_WHITESPACE:
        return "a longer gap"
    if is_xml and spelling.isspace() and re.search(rb"unit[^<]*(<[^<>]*>\s*)*\s?[cf]?\s?\Z", text):
        return "whitespace around a listed string"
    if _is_within_a_trigger(grammar, path):
        return "a marker's own token that opens a longer trigger"
    allowed = _allowed(vocabulary, matcher.fill_mask)
    can_be_spelt = token in vocabulary.markup and all(map(matcher.fork().accept, vocabulary.encode(spelling)))
    if can_be_spelt and len(allowed) >= _FEW:
        return "an added token that a string must spell out"
    can_be_token = spelling == b"<" and not allowed.isdisjoint(vocabulary.markup)
    if is_xml and (can_be_token or (can_be_spelt and _spells_a_marker(vocabulary, path))):
        return "an element whose markers are half tokens and half spelt out"
    return None


def _is_within_a_trigger(grammar: Grammar, path: list[int]) -> bool:
    """Whether the output, from its last marker token on, is the start of a trigger."""
    vocabulary = grammar.vocabulary
    markers = [index for index, token in enumerate(path) if token in vocabulary.markup]
    begun = b"".join(map(vocabulary.token_bytes, path[markers[-1] :])) if markers else None
    lists = re.findall(r'"triggers": ?(\[".*?"\])', grammar.lowered.constraint.text)
    triggers = {trigger.encode() for listed in lists for trigger in json.loads(listed)}
    return begun is not None and any(trigger.startswith(begun) for trigger in triggers - {begun})


def _spells_a_marker(vocabulary: Vocabulary, path: list[int]) -> bool:
    text = b"".join(map(vocabulary.token_bytes, path))
    return any(text.count(name.encode()) > path.count(token) for token, name in vocabulary.markup.items())


def _allowed(vocabulary: Vocabulary, fill: Any) -> set[int]:
    """Where there is a wide choice, without escapes, control characters and single bytes of UTF-8."""
    fill(mask := np.zeros(vocabulary.num_words, dtype=np.int32))
    tokens = {token for token in vocabulary.tokens_in(mask) if token < vocabulary.size}
    return tokens if len(tokens) < _FEW else {token for token in tokens if vocabulary.token_bytes(token) not in _ODD}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--walks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    comparison = ModelComparison(args.seed)
    for model in args.models:
        for fault in comparison.faults(model, variants(model), args.walks):
            comparison.counts["disagreements"] += 1
            print(fault)
    print(dict(comparison.counts))


if __name__ == "__main__":
    main()
