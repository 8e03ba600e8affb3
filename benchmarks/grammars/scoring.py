"""Scores one engine on one case."""

import json
import random
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.grammars.cases import Case
from benchmarks.grammars.engines import Compiled, Unsatisfiable
from benchmarks.grammars.walks import Walker, judge_for
from structgen_grammars.vocabulary import Vocabulary


@dataclass
class Score:
    name: str
    refusal: str | None = None
    compile_s: float | None = None
    rejected_valid: list[str] = field(default_factory=list)  # Each instance, up to the token that was masked
    accepted_invalid: list[dict[str, Any]] = field(default_factory=list)  # With the validator's own verdict
    mask_s: dict[int, tuple[int, float]] = field(default_factory=dict)  # Tokens and time, by accepted valid instance
    walks: list[str] = field(default_factory=list)  # "valid", "invalid", "dead end", "error", "unfinished", "unjudged"
    bad_walks: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (self.refusal or self.rejected_valid or self.accepted_invalid)


class Scorer:
    """Times are the thread's CPU time. That of a mask includes accepting the token."""

    def __init__(self, vocabulary: Vocabulary, num_walks: int = 0, separators: tuple[str, str] = (", ", ": ")) -> None:
        self._vocabulary = vocabulary
        self._num_walks = num_walks
        self._separators = separators
        self._walker = Walker(vocabulary)
        self._mask = np.zeros(vocabulary.num_words, dtype=np.int32)

    def score(self, engine: Any, case: Case) -> Score:
        score = Score(case["name"])
        try:
            started = time.thread_time()
            compiled = engine.compile(case["schema"])
            score.compile_s = time.thread_time() - started
            self._instances(compiled, case, score)
            self._walks(compiled, case, score)
        except Unsatisfiable as error:
            if any(test["valid"] for test in case["tests"]):
                score.refusal = f"wrongly unsatisfiable: {error}"
        except Exception as error:  # A peer may raise anything.
            score.refusal = f"{type(error).__name__}: {error}"[:400]
        return score

    def _instances(self, compiled: Compiled, case: Case, score: Score) -> None:
        for index, test in enumerate(case["tests"]):
            text = json.dumps(test["data"], ensure_ascii=False, separators=self._separators).encode(
                errors="surrogatepass"
            )
            tokens = [*self._vocabulary.encode(text), self._vocabulary.eos_token_ids[0]]
            count, seconds = self._follow(compiled, tokens)
            if test["valid"] and count == len(tokens):
                score.mask_s[index] = (count, seconds)
            elif test["valid"]:
                reached = b"".join(map(self._vocabulary.token_bytes, tokens[: count + 1]))
                score.rejected_valid.append(reached.decode(errors="replace")[-200:])
            elif count == len(tokens):
                judge = judge_for(case["schema"])
                score.accepted_invalid.append({"test": index, "validator_accepts": judge and judge(text)})

    def _follow(self, compiled: Compiled, tokens: list[int]) -> tuple[int, float]:
        """How many of the tokens are in their masks, and the time that took."""
        cursor, mask, last = compiled(), self._mask, len(tokens) - 1
        words, started = memoryview(mask), time.thread_time()
        for count, token in enumerate(tokens):
            cursor.fill_mask(mask)
            if not words[token >> 5] >> (token & 31) & 1 or (count < last and not cursor.accept(token)):
                return count, 0.0
        return len(tokens), time.thread_time() - started

    def _walks(self, compiled: Compiled, case: Case, score: Score) -> None:
        judge = judge_for(case["schema"]) if self._num_walks else None
        for seed in range(self._num_walks):
            outcome, text = self._walker.walk(compiled(), random.Random(f"{case['name']} {seed}"))
            if outcome == "finished":
                outcome = "unjudged" if judge is None else "valid" if judge(text) else "invalid"
            score.walks.append(outcome)
            if outcome in ("invalid", "dead end", "error"):
                score.bad_walks.append(text.decode(errors="replace"))
