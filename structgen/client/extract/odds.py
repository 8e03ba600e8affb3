"""How likely each option of an enum or boolean was, read from the alternatives at the tokens that chose it."""

from __future__ import annotations

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

from structgen.client.http.protocol import Json

# The fields of a request that make the server report them.
ASK_FOR_ODDS = {"return_logprob": True, "top_logprobs_num": 6, "return_text_in_logprobs": True}
LOGPROB_LISTS = ("output_token_logprobs", "output_top_logprobs")

_IMPOSSIBLE = -1e30  # The server writes the least float32 for a logprob of -inf.


class Odds:
    """The logprobs of one reply, without the effect of the request's temperature and `logit_bias`."""

    def __init__(self, reply: Json, parameters: Json) -> None:
        self._temperature = parameters.get("temperature") or 1
        self._bias = {int(token_id): bias for token_id, bias in parameters.get("logit_bias", {}).items()}
        self._text = reply["text"]
        meta = reply["meta_info"]
        self._chosen, self._tops = ((meta.get(name) or [])[meta.get("reasoning_tokens", 0) :] for name in LOGPROB_LISTS)
        # The first token may have a space before it, which the text leaves out.
        self._shift = int(bool(self._chosen) and self._chosen[0][2][:1] == " " != self._text[:1])
        self._text = " " * self._shift + self._text
        # A token may hold part of a character, so places are counted in ASCII characters alone.
        texts = [token[2] for token in self._chosen]
        self._ends = list(accumulate(map(len, texts if "".join(texts).isascii() else map(_ascii, texts))))

    def of(self, span: Sequence[int], options: Sequence[Any]) -> dict[Any, float]:
        """The probability of each option at the value that was written at `span`, or nothing without logprobs.

        Only the path that was taken is known beyond its first token. Options that begin with one token that was not
        taken share its probability equally.
        """
        if not (self._tops and options):
            return {}
        span = [place + self._shift for place in span]
        if (value := json.loads(self._text[slice(*span)])) not in options:
            return {}
        before = _ascii(self._text[: span[0]])
        first = bisect_right(self._ends, len(before) - 1)
        last = bisect_left(self._ends, len(_ascii(self._text[: span[1]])))
        lead = before[self._ends[first - 1] if first else 0 :]
        odds, choice = dict.fromkeys(options, 0.0), tuple(options)
        so_far, reach = "", 1.0
        for (_, token_id, text), top in zip(self._chosen[first : last + 1], self._tops[first:], strict=False):
            if len(top) > 1 and top[0][1] == token_id and top[1][0] * self._temperature < _IMPOSSIBLE:
                so_far += text  # Nothing else was allowed, as at most tokens of a label.
                continue
            chances = self._chances(top)
            for _, other_id, other_text in top:
                if other_id == token_id or not chances[other_id]:
                    continue
                fitting = _fitting(choice, lead, so_far + other_text)
                for option in fitting:
                    odds[option] += reach * chances[other_id] / len(fitting)
            so_far, reach = so_far + text, reach * chances.get(token_id, 0.0)
        odds[value] += reach
        total = sum(odds.values())
        return {option: share / total for option, share in odds.items()} if total else {}

    def _chances(self, top: list[Any]) -> dict[int, float]:
        logits = {token_id: logprob * self._temperature - self._bias.get(token_id, 0) for logprob, token_id, _ in top}
        highest = max(logits.values(), default=0.0)
        weights = {token_id: math.exp(logit - highest) for token_id, logit in logits.items()}
        total = sum(weights.values())
        return {token_id: weight / total for token_id, weight in weights.items()}


@lru_cache(maxsize=4096)
def _fitting(options: tuple[str | bool | None, ...], lead: str, begun: str) -> list[Any]:
    """The options that `begun` may be the start of, after `lead`. A job's records ask the same again and again."""
    spellings = {option: lead + _spelling(option) for option in options}
    return [option for option, spelt in spellings.items() if spelt.startswith(begun) or begun.startswith(spelt)]


@lru_cache(maxsize=4096)
def _spelling(option: str | bool | None) -> str:
    return json.dumps(option, ensure_ascii=False)


def _ascii(text: str) -> str:
    return text.encode("ascii", "ignore").decode()
