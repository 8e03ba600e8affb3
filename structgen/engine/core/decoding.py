"""Appends tokens to a sample: the sampled one, what its grammar then forces, and the ending checks."""

from __future__ import annotations

import re
import time
from itertools import takewhile
from typing import TYPE_CHECKING

from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.sample import CoreSample
from structgen.engine.core.sampling.logprobs import certain_logprobs
from structgen.engine.ipc.messages import Finish, TokenConfidence
from structgen_grammars import GrammarError
from structgen_grammars.matching.budget import BudgetTooSmallError

if TYPE_CHECKING:
    from structgen_grammars import Matcher

_TOKEN, _GRAMMAR, _LENGTH = Finish("token"), Finish("grammar"), Finish("length")
_QUOTE = ord('"')
_DELIMITER = re.compile(rb"[^A-Za-z _\x80-\xff]")


def grammar_failure(sample: CoreSample, error: BaseException) -> Finish:
    """The ending of a sample whose grammar raised. A panic in native code is no Exception, so callers catch all."""
    constraint = sample.spec.constraint
    param = f"sampling_params.{constraint.constraint.kind}" if constraint else None
    if isinstance(error, BudgetTooSmallError):
        param = "sampling_params.max_new_tokens"
    if isinstance(error, GrammarError):
        return Finish("error", str(error), 400, param)
    return Finish("error", f"the grammar's matcher failed: {type(error).__name__}: {error}", 500, param)


def _stays_in_field(sample: CoreSample, text: bytes) -> bool:
    """Whether a token only goes on with free text, or in JSON with a run of like characters, such as a number's."""
    if not sample.is_json:
        return sample.in_free_text and bool(text) and _DELIMITER.search(text) is None
    return _QUOTE not in text if sample.in_free_text else sample.mask_repeated and text.isalnum()


def within_budget(sample: CoreSample, draw: int | Finish) -> int | Finish | None:
    """The draw, or None if `finish_within_budget` wants it repeated under another mask. That takes it back."""
    if sample.budget is None or isinstance(draw, Finish):
        return draw
    try:
        if _is_ending(sample, draw) or sample.budget.vouches_for(draw):
            return draw
    except BaseException as error:
        return grammar_failure(sample, error)
    del sample.logprobs[-1:], sample.confidence[-1:]
    return None


def append_sampled(sample: CoreSample, token: int, text: bytes, timing: AcceptTiming) -> None:
    """Append a drawn token, which spells `text`. Then go on as `append_forced` does, or leave that to `catch_up`."""
    sample.tokens.append(token)
    matcher = sample.matcher
    if _is_ending(sample, token):
        sample.finish = _TOKEN
    elif matcher is None:
        append_forced(sample, [])
    else:
        sample.in_field = _stays_in_field(sample, text)  # Such a token hardly ever forces anything.
        if len(sample.tokens) < sample.max_tokens and (sample.in_field or timing.defers(type(matcher))):
            sample.deferred_token = token
            return
        started = time.perf_counter()
        _accept(matcher, token)
        append_forced(sample, forced := accept_forced(sample, matcher))
        timing.note_accept(type(matcher), time.perf_counter() - started, bool(forced or sample.finish))


def catch_up(sample: CoreSample, *, accepted: bool = False) -> Finish | list[int] | None:
    """Show the matcher a deferred token, unless it is `accepted` already.

    Returns the ending or the forced tokens that follow, or None if the sample needs a mask.
    """
    token, matcher = sample.deferred_token, sample.matcher
    if matcher is None:
        return None
    sample.deferred_token = None
    try:
        if token is not None:
            if not accepted:
                _accept(matcher, token)
            if forced := accept_forced(sample, matcher):
                return forced
        return _GRAMMAR if matcher.is_finished() else None
    except BaseException as error:
        return grammar_failure(sample, error)


def append_forced(sample: CoreSample, forced: list[int]) -> None:
    """Append what `accept_forced` gave, and end the sample if its grammar or length says so."""
    matcher = sample.matcher
    if matcher is not None:
        if forced:
            room = sample.max_tokens - len(sample.tokens)
            _record_forced(sample, forced[:room])
            if len(forced) > room:
                sample.finish = _LENGTH
                return
        if matcher.is_finished():
            sample.finish = _GRAMMAR
            return
    if len(sample.tokens) >= sample.max_tokens:
        sample.finish = _LENGTH


def _is_ending(sample: CoreSample, token: int) -> bool:
    """Under a budget, a stop token that the document cannot do without is text."""
    return token in sample.ending_ids and (sample.budget is None or sample.budget.is_complete())


def _accept(matcher: Matcher, token: int) -> None:
    if not matcher.accept(token):
        raise RuntimeError(f"it refused token {token}, which its own mask allowed")


def accept_forced(sample: CoreSample, matcher: Matcher) -> list[int]:
    """Move the matcher past the tokens that need no sampling step. The sample is left as it is."""
    if not sample.jumps_forward:
        return []
    if not sample.sampling.stop_token_ids:
        return matcher.accept_forced()
    # A stop token is left to a sampling step, where the mask and the ending checks deal with it.
    forced = takewhile(lambda token: token not in sample.ending_ids, matcher.forced_tokens())
    return list(takewhile(matcher.accept, forced))


def _record_forced(sample: CoreSample, tokens: list[int]) -> None:
    sample.tokens += tokens
    sample.num_forced += len(tokens)
    if options := sample.spec.logprobs:
        sample.logprobs += [certain_logprobs(token, options) for token in tokens]
    if sample.spec.confidence:
        sample.confidence += [TokenConfidence(1.0, 1.0) for _ in tokens]
