"""Random outputs under a mask, judged by a validator that knows nothing of the engine."""

import json
import math
import random
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jsonschema_rs
import numpy as np

from benchmarks.grammars.engines import Cursor
from structgen_grammars import GrammarError
from structgen_grammars.matching.matcher import Mask
from structgen_grammars.vocabulary import Vocabulary


class Walker:
    """At half of its steps a walk draws from the allowed tokens that close something, if there are any."""

    def __init__(self, vocabulary: Vocabulary, max_tokens: int = 1_500) -> None:
        self._max_tokens = max_tokens
        self._vocabulary = vocabulary
        closing = (token for token, text in enumerate(vocabulary.text_bytes) if re.search(rb'["\]},]', text))
        self._closing = vocabulary.mask_of([*closing, *vocabulary.eos_token_ids])
        self._mask = np.zeros(vocabulary.num_words, dtype=np.int32)

    def walk(self, cursor: Cursor, rng: random.Random) -> tuple[str, bytes]:
        """How the walk ended ("finished", "unfinished", "dead end" or "error"), and its text."""
        text = bytearray()
        try:
            return self._extend(text, cursor, rng), bytes(text)
        except GrammarError as error:
            return "error", bytes(text) + f" <{error}>".encode()

    def _extend(self, text: bytearray, cursor: Cursor, rng: random.Random) -> str:
        for _ in range(self._max_tokens):
            cursor.fill_mask(self._mask)
            token = _draw(self._mask & self._closing, rng) if rng.random() < 0.5 else None
            token = _draw(self._mask, rng) if token is None else token
            if token in self._vocabulary.eos_token_ids:
                return "finished"
            if token is None or not cursor.accept(token):
                return "dead end"
            text += self._vocabulary.token_bytes(token)
        return "unfinished"


def _draw(mask: Mask, rng: random.Random) -> int | None:
    """A word that has any bit set, then one of its bits: near enough to uniform, and many times cheaper."""
    words = mask.astype(np.bool_).nonzero()[0]
    if not len(words):
        return None
    index = int(words[rng.randrange(len(words))])
    return 32 * index + rng.choice(_bits(mask.item(index)))


@lru_cache(maxsize=1 << 16)
def _bits(word: int) -> bytes:
    return bytes(bit for bit in range(32) if word >> bit & 1)


def judge_for(schema: Any) -> Callable[[bytes], bool] | None:
    """Says whether a text is valid under the schema as it stands. None if jsonschema-rs cannot read the schema."""
    try:
        validator = jsonschema_rs.validator_for(
            _with_plain_signs(_without_nullable(schema)), validate_formats=True, retriever=_fetch_nothing
        )
    except (ValueError, jsonschema_rs.ReferencingError):
        return None

    def judge(text: bytes) -> bool:
        try:
            return validator.is_valid(json.loads(text.decode(), object_pairs_hook=_object, parse_float=_number))
        except ValueError:
            return False

    return judge


def _without_nullable(schema: Any) -> Any:
    """OpenAPI's `nullable` as a validator spells it. It only has a meaning where no draft is named."""
    if isinstance(schema, list):
        return list(map(_without_nullable, schema))
    if not isinstance(schema, dict) or "$schema" in schema:
        return schema
    rewritten = {key: _without_nullable(value) for key, value in schema.items()}
    if schema.get("nullable") is True and isinstance(schema.get("type"), str) and schema["type"] != "null":
        rewritten["type"] = [schema["type"], "null"]
    return rewritten


def _with_plain_signs(schema: Any) -> Any:
    r"""In ECMA-262, `\<` and `\>` are the signs themselves. jsonschema-rs would read them as the edges of a word."""

    def plain(pattern: str) -> str:
        return re.sub(r"\\(.)", lambda escape: escape[1] if escape[1] in "<>" else escape[0], pattern)

    if isinstance(schema, list):
        return list(map(_with_plain_signs, schema))
    if not isinstance(schema, dict):
        return schema
    rewritten = {key: value if key in ("const", "enum") else _with_plain_signs(value) for key, value in schema.items()}
    if isinstance(schema.get("pattern"), str):
        rewritten["pattern"] = plain(schema["pattern"])
    if isinstance(schema.get("patternProperties"), dict):
        rewritten["patternProperties"] = {plain(key): value for key, value in rewritten["patternProperties"].items()}
    return rewritten


def _fetch_nothing(uri: str) -> Any:
    raise ValueError(f"{uri} is not fetched")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) != len(pairs):
        raise ValueError("duplicate key")
    return dict(pairs)


def _number(text: str) -> float:
    if math.isinf(float(text)):
        raise ValueError("infinite number")
    return float(text)
