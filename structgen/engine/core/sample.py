"""The state of one sample inside the core."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from structgen.engine.ipc.messages import (
    DRAWN,
    FORCED,
    Finish,
    SampleSpec,
    Sampling,
    TokenConfidence,
    TokenLogprobs,
    Update,
)
from structgen.engine.ipc.packed_logprobs import certain, unscored

NO_SLOT = -1

_FORCED, _CERTAIN = bytes([FORCED]), TokenConfidence(1.0, 1.0)
_GREEDY_BELOW = 1e-6
_union = lru_cache(16)(operator.or_)  # The thousands of samples of one request share their ending ids.


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY_BELOW


def truncates(sampling: Sampling) -> bool:
    """Whether a draw needs the top-k, top-p or min-p threshold."""
    return not is_greedy(sampling) and (sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0)


def has_penalty(sampling: Sampling) -> bool:
    return bool(sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1)


class Draw(NamedTuple):
    """A token from the sampler, with what the request asked to know of it."""

    token: int
    logprobs: TokenLogprobs | None = None
    confidence: TokenConfidence | None = None
    origin: int = DRAWN


class Settled(NamedTuple):
    """What comes next with no draw: forced tokens, then maybe the end."""

    forced: Sequence[int] = ()
    finish: Finish | None = None

    @property
    def is_news(self) -> bool:
        return bool(self.forced or self.finish)


NOTHING = Settled()


class CoreSample:
    """A sample's tokens, its place in the KV pool and what is still to be reported.

    Preemption takes the slot and the pages. All else stays, so the sample goes on exactly where it was.
    Until it first has a slot, others may share its `tokens` and `page_keys`.
    """

    # Python keeps so many attributes in a plain dict, which makes every pass over a step's samples slower.
    __slots__ = (
        "_num_borrowed", "_num_scores_taken", "_shares_lists", "cached_tokens", "confidence", "ending_ids", "finish",
        "has_own_endings", "is_detailed", "is_penalised", "last_forced", "logprobs", "max_tokens", "num_computed",
        "num_counted", "num_preemptions", "num_prompt", "num_published", "num_reported", "origins", "page_keys",
        "pages", "position_offset", "prompt_logprobs", "quiet_until", "request", "rope_shift", "sampling", "slot",
        "spec", "steered", "tokens", "truncates",
    )  # fmt: skip

    def __init__(self, spec: SampleSpec, eos_token_ids: frozenset[int] = frozenset()) -> None:
        self.spec = spec
        self.sampling = spec.sampling
        self.request = spec.request or spec.id
        self.tokens = spec.prompt_ids
        self._shares_lists = True
        self._num_scores_taken = 0  # Prompt logprobs that have gone ahead of the first token.
        self.num_prompt = len(spec.prompt_ids)
        self.max_tokens = self.num_prompt + spec.sampling.max_new_tokens
        self.ending_ids = frozenset[int]()
        if not spec.sampling.ignore_eos:
            self.ending_ids = _union(eos_token_ids, spec.sampling.stop_token_ids)
        # Whether a grammar's masks may need a change.
        self.has_own_endings = bool(
            spec.sampling.min_new_tokens or spec.sampling.ignore_eos or spec.sampling.stop_token_ids
        )
        # Whether it needs a processor, logprobs or confidence.
        self.is_detailed = bool(spec.logprobs or spec.confidence or spec.sampling.processor)
        self.is_penalised, self.truncates = has_penalty(spec.sampling), truncates(spec.sampling)
        self.last_forced = (self.num_prompt, self.num_prompt)  # Where the latest forced text starts and ends.
        self.steered = False  # Whether `finish_within_budget` has changed the output.
        self.finish: Finish | None = None

        self.slot = NO_SLOT
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []
        self._num_borrowed = 0  # Pages that another sample held already.
        self.num_computed = 0  # Tokens whose keys and values are in the pool, or will be after the planned step.
        self.num_published = 0  # Leading pages that were offered to the prefix cache.
        self.num_counted = 0  # Tokens that the slot's penalty counts have seen.
        self.position_offset = 0  # See PagedModel.rope_switch.
        self.rope_shift = sum(image.rope_shift for image in spec.images)  # Of the positions after its last image.
        self.cached_tokens = 0
        self.num_preemptions = 0

        self.num_reported = self.num_prompt
        self.quiet_until = 0.0  # Before this time, its tokens are not worth an update.
        self.origins = bytearray()  # Parallel to the unreported tokens, as are the next two.
        self.logprobs: list[TokenLogprobs] = []
        self.confidence: list[TokenConfidence] = []
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        start = spec.logprobs.prompt_start if spec.logprobs else -1
        if start >= 0:
            self.prompt_logprobs = [unscored(token) for token in self.tokens[start : start + 1]]

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def room(self) -> int:
        """How many more tokens it may get."""
        return self.max_tokens - len(self.tokens)

    @property
    def needs_mask(self) -> bool:
        return self.spec.constraint is not None or self.num_output < self.sampling.min_new_tokens

    @property
    def awaits_draw(self) -> bool:
        """Whether all its tokens have been through the model, and it is to get another."""
        return self.finish is None and self.num_computed == len(self.tokens)

    @property
    def next_scored(self) -> int | None:
        """The first prompt position whose logits are still needed for prompt logprobs."""
        if not self.prompt_logprobs or self.spec.logprobs is None:
            return None
        position = self.spec.logprobs.prompt_start + self._num_scores_taken + len(self.prompt_logprobs) - 1
        return position if position < self.num_prompt - 1 else None

    @property
    def scoring_cost(self) -> int:
        """What one position's logprobs cost, in those with few alternatives."""
        return 1 + (self.spec.logprobs.top if self.spec.logprobs else 0) // 256

    @property
    def max_cached(self) -> int:
        """How many leading tokens may come from the prefix cache, which holds no logits."""
        position = self.next_scored
        return len(self.tokens) - 1 if position is None else position

    @property
    def num_own_pages(self) -> int:
        """About how many pages its end would free."""
        return len(self.pages) - self._num_borrowed

    def cut_at(self, end: int) -> int:
        """The first place from `end` on where a chunk may end, which is not among tokens that all see each other."""
        for image in self.spec.images:
            if image.both_ways and image.positions[0] < end <= image.positions[-1]:
                return image.positions[-1] + 1
        return end

    def share_prompt(self, other: "CoreSample") -> None:
        """Use the lists of another waiting sample, if they say the same."""
        mine, theirs = self.spec, other.spec
        if (
            other._shares_lists
            and mine.prompt_ids is theirs.prompt_ids
            and mine.images is theirs.images
            and (mine.cache_salt, mine.adapter) == (theirs.cache_salt, theirs.adapter)
            and self.tokens[self.num_prompt :] == other.tokens[self.num_prompt :]
        ):
            self.tokens, self.page_keys, self.position_offset = other.tokens, other.page_keys, other.position_offset

    def seat(self, slot: int, pages: list[int], num_borrowed: int) -> None:
        """Take a slot and pages."""
        self.slot, self.pages, self._num_borrowed = slot, pages, num_borrowed
        self._own_lists()

    def append_drawn(self, draw: Draw) -> None:
        if self._shares_lists:
            self._own_lists()
        token, logprobs, confidence, origin = draw
        self.tokens.append(token)
        self.origins.append(origin)
        if logprobs:
            self.logprobs.append(logprobs)
        if confidence:
            self.confidence.append(confidence)

    def append_settled(self, settled: Settled) -> None:
        """Append as much of the forced text as there is room for, and end if the grammar or the length says so."""
        forced, finish = settled
        if forced:
            if len(self.tokens) + len(forced) > self.max_tokens:
                forced, finish = forced[: self.room], None
            if self._shares_lists:
                self.tokens = [*self.tokens, *forced]
            else:
                self.tokens += forced
            self.origins += _FORCED * len(forced)
            self.last_forced = (len(self.tokens) - len(forced), len(self.tokens))
            if options := self.spec.logprobs:
                self.logprobs += [certain(token, options) for token in forced]
            if self.spec.confidence:
                self.confidence += [_CERTAIN] * len(forced)
        if self.finish is None:
            self.finish = finish or (None if len(self.tokens) < self.max_tokens else Finish("length"))

    def take_update(self) -> Update:
        """Everything since the last update."""
        update = Update(self.spec.id, self.tokens[self.num_reported :], bytes(self.origins))
        update.cached_tokens, update.num_preemptions = self.cached_tokens, self.num_preemptions
        update.finish, update.steered = self.finish, self.steered
        self.num_reported = len(self.tokens)
        self.origins.clear()
        if self.spec.logprobs:
            update.logprobs, self.logprobs = self.logprobs, []
            update.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        if self.spec.confidence:
            update.confidence, self.confidence = self.confidence, []
        return update

    def take_scores(self, least_bytes: int) -> Update | None:
        """An update with the prompt logprobs so far but the last, if they take so many bytes."""
        scores = self.prompt_logprobs
        if not scores or (len(scores) - 1) * len(scores[-1]) < least_bytes:
            return None
        self.prompt_logprobs = scores[-1:]
        self._num_scores_taken += len(scores) - 1
        return Update(self.spec.id, [], prompt_logprobs=scores[:-1])

    def _own_lists(self) -> None:
        if self._shares_lists:
            self.tokens, self.page_keys, self._shares_lists = self.tokens.copy(), self.page_keys.copy(), False


Outcomes = dict[CoreSample, Draw | Settled]  # What comes next for some samples.
