"""Tries a string's terminal on llguidance before decoding, where its lexer might later run out of fuel.

After each byte, llguidance searches an intersection for a way to finish it. How far that search strays cannot be read
off the pattern, so it is tried: with made-up tokens, on a part of the fuel that a real mask has.
"""

import random
import string
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from structgen_grammars.schema.limits import MAX_TRIAL_FUEL

_LIMITS = LLParserLimits(initial_lexer_fuel=2_000_000, step_lexer_fuel=MAX_TRIAL_FUEL, verbose_errors=False)
_NUM_MASKS = 12


@lru_cache(maxsize=256)
def survives(lark: str) -> bool:
    """Whether masks can be had on two walks that put off the end: one by long runs, and one by any tokens."""
    tokens, tokenizer = _made_up_tokens()
    original, rng = LLMatcher(tokenizer, lark, log_level=0, limits=_LIMITS), random.Random(0)
    for by_runs in (True, False):
        matcher = original.deep_copy()
        for _ in range(_NUM_MASKS):
            matcher.consume_tokens(matcher.compute_ff_tokens())
            allowed = b"" if matcher.is_stopped() else matcher.compute_logit_bias()
            if matcher.is_error():
                return _is_empty(matcher.get_error())
            options = [token for token, bit in zip(range(len(tokens) - 1), allowed, strict=False) if bit]
            if not options:
                break
            drawn = options[-8:] if by_runs else rng.choices(options, k=4)
            matcher.consume_token(max(drawn, key=lambda token: (len(tokens[token]), rng.random())))
    return True


def _is_empty(error: str) -> bool:
    """A shortened shape may have no string, which is no lack of fuel."""
    return "NoExtension" in error or "unsatisfiable" in error.lower()


@cache
def _made_up_tokens() -> tuple[list[bytes], LLTokenizer]:
    """The bytes, then words, numbers and marks, then runs of one character, then the end."""
    rng = random.Random(0)
    marks = string.punctuation.replace('"', "") + " "
    alphabets = [string.ascii_lowercase] * 4 + [string.ascii_letters, string.digits, marks, "éжあ"]
    words = {
        rng.choice(["", "", " ", " ", rng.choice(marks)]) + "".join(rng.choices(letters, k=rng.randint(2, 7)))
        for letters in alphabets * 100
    }
    runs = [" " * 80, "-" * 80, *(char * length for length in (9, 16) for char in " -.0Aax")]
    tokens = [*(bytes([byte]) for byte in range(256)), *map(str.encode, [*sorted(words), *runs]), b"\xff<end>"]

    class Bytewise:
        eos_token_id, bos_token_id, special_token_ids = len(tokens) - 1, None, (len(tokens) - 1,)

        def __init__(self) -> None:
            self.tokens = tokens

        def __call__(self, text: bytes) -> list[int]:
            return list(text)

    return tokens, LLTokenizer(TokenizerWrapper(Bytewise()), slices=[])
