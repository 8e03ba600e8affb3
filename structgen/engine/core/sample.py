"""The state of one sample inside the core."""

from __future__ import annotations

import operator
from functools import lru_cache
from typing import TYPE_CHECKING

from structgen.engine.ipc.messages import Finish, SampleSpec, TokenConfidence, TokenLogprobs, Update

if TYPE_CHECKING:
    from structgen_grammars import Matcher
    from structgen_grammars.matching.budget import BudgetMatcher

NO_SLOT = -1

_union = lru_cache(16)(operator.or_)  # The thousands of samples of one request share their ending ids.


class CoreSample:
    """A sample's tokens, its place in the KV pool and what is still to be reported.

    Preemption takes the slot and the pages. All else stays, so the spec goes on exactly where it was.
    """

    def __init__(
        self, spec: SampleSpec, eos_token_ids: frozenset[int] = frozenset(), jumps_forward: bool = True
    ) -> None:
        self.spec = spec
        self.sampling = spec.sampling
        self.tokens = list(spec.prompt_ids)
        self.num_prompt = len(spec.prompt_ids)
        self.max_tokens = self.num_prompt + spec.sampling.max_new_tokens
        self.ending_ids = frozenset[int]()
        if not spec.sampling.ignore_eos:
            self.ending_ids = _union(eos_token_ids, spec.sampling.stop_token_ids)
        self.matcher: Matcher | None = None
        self.budget: BudgetMatcher | None = None  # The same matcher, with `finish_within_budget`.
        constraint = spec.constraint and spec.constraint.constraint
        self.is_json = bool(constraint and constraint.kind == "json_schema" and constraint.after is None)
        self.jumps_forward = jumps_forward
        self.in_field = False  # Whether the last drawn token only went on with a string or a number.
        self.deferred_token: int | None = None  # Appended, and still to be shown to the matcher.
        self.mask = b""  # The latest.
        self.in_free_text = False  # Whether that mask allowed most of the vocabulary.
        self.mask_repeated = False  # Whether it equalled the one before.
        self.slow_masks = False  # Whether it took long.
        self.suspicion = 0.0  # Grows with each mask task that was too slow for the shared one, and fades.
        self.masks_apart = 0  # How many more of its masks stay out of the shared task.
        self.finish: Finish | None = None

        self.slot = NO_SLOT
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []
        self.num_computed = 0  # Tokens whose keys and values are in the pool, or will be after the planned step.
        self.num_published = 0  # Leading pages that were offered to the prefix cache.
        self.num_counted = 0  # Tokens that the slot's penalty counts have seen.
        self.position_offset = 0  # See PagedModel.rope_switch.
        self.cached_tokens = 0
        self.num_preemptions = 0

        self.num_reported = self.num_prompt
        self.quiet_until = 0.0  # Before this time, sampled tokens alone are not worth an update.
        self.num_forced = 0  # Of the unreported tokens; they are the last ones.
        self.logprobs: list[TokenLogprobs] = []  # Parallel to the unreported tokens, as is the next.
        self.confidence: list[TokenConfidence] = []
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        start = spec.logprobs.prompt_start if spec.logprobs else -1
        if start >= 0:
            self.prompt_logprobs = [TokenLogprobs(token, None, [], []) for token in self.tokens[start : start + 1]]

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def awaits_draw(self) -> bool:
        """Whether all its tokens have been through the model, and it is to get another."""
        return self.finish is None and self.num_computed == len(self.tokens)

    @property
    def next_scored(self) -> int | None:
        """The first prompt position whose logits are still needed for prompt logprobs."""
        if not self.prompt_logprobs or self.spec.logprobs is None:
            return None
        position = self.spec.logprobs.prompt_start + len(self.prompt_logprobs) - 1
        return position if position < self.num_prompt - 1 else None

    @property
    def max_cached(self) -> int:
        """How many leading tokens may come from the prefix cache, which holds no logits."""
        position = self.next_scored
        return len(self.tokens) - 1 if position is None else position

    def take_update(self) -> Update:
        """Everything since the last update."""
        update = Update(self.spec.id, self.tokens[self.num_reported :], self.num_forced)
        update.cached_tokens, update.num_preemptions = self.cached_tokens, self.num_preemptions
        self.num_reported, self.num_forced = len(self.tokens), 0
        if self.spec.logprobs:
            update.logprobs, self.logprobs = self.logprobs, []
            update.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        if self.spec.confidence:
            update.confidence, self.confidence = self.confidence, []
        if self.finish:
            update.finish = self.finish
        update.steered = self.budget is not None and self.budget.steered
        return update
