"""Appends tokens to a sequence: the sampled one, what its grammar then forces, and the ending checks."""

from __future__ import annotations

import re
import time
from itertools import takewhile
from typing import TYPE_CHECKING

from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.sample import Sequence
from structgen.engine.core.sampling.logprobs import certain_logprobs
from structgen.engine.ipc.messages import Finish, TokenConfidence
from structgen_grammars import GrammarError
from structgen_grammars.matching.budget import BudgetTooSmallError

if TYPE_CHECKING:
    from structgen_grammars import Matcher

_TOKEN, _GRAMMAR, _LENGTH = Finish("token"), Finish("grammar"), Finish("length")
_QUOTE = ord('"')
_DELIMITER = re.compile(rb"[^A-Za-z _\x80-\xff]")


def grammar_failure(sequence: Sequence, error: BaseException) -> Finish:
    """The ending of a sequence whose grammar raised. A panic in native code is no Exception, so callers catch all."""
    constraint = sequence.job.constraint
    param = f"sampling_params.{constraint.constraint.kind}" if constraint else None
    if isinstance(error, BudgetTooSmallError):
        param = "sampling_params.max_new_tokens"
    if isinstance(error, GrammarError):
        return Finish("error", str(error), 400, param)
    return Finish("error", f"the grammar's matcher failed: {type(error).__name__}: {error}", 500, param)


def _stays_in_field(sequence: Sequence, text: bytes) -> bool:
    """Whether a token only goes on with free text, or in JSON with a run of like characters, such as a number's."""
    if not sequence.is_json:
        return sequence.in_free_text and bool(text) and _DELIMITER.search(text) is None
    return _QUOTE not in text if sequence.in_free_text else sequence.mask_repeated and text.isalnum()


def within_budget(sequence: Sequence, draw: int | Finish) -> int | Finish | None:
    """The draw, or None if `finish_within_budget` wants it repeated under another mask. That takes it back."""
    if sequence.budget is None or isinstance(draw, Finish):
        return draw
    try:
        if _is_ending(sequence, draw) or sequence.budget.vouches_for(draw):
            return draw
    except BaseException as error:
        return grammar_failure(sequence, error)
    del sequence.logprobs[-1:], sequence.confidence[-1:]
    return None


def append_sampled(sequence: Sequence, token: int, text: bytes, timing: AcceptTiming) -> None:
    """Append a drawn token, which spells `text`. Then go on as `append_forced` does, or leave that to `catch_up`."""
    sequence.tokens.append(token)
    matcher = sequence.matcher
    if _is_ending(sequence, token):
        sequence.finish = _TOKEN
    elif matcher is None:
        append_forced(sequence, [])
    else:
        sequence.in_field = _stays_in_field(sequence, text)  # Such a token hardly ever forces anything.
        if len(sequence.tokens) < sequence.max_tokens and (sequence.in_field or timing.defers(type(matcher))):
            sequence.deferred_token = token
            return
        started = time.perf_counter()
        _accept(matcher, token)
        append_forced(sequence, forced := accept_forced(sequence, matcher))
        timing.note_accept(type(matcher), time.perf_counter() - started, bool(forced or sequence.finish))


def catch_up(sequence: Sequence, *, accepted: bool = False) -> Finish | list[int] | None:
    """Show the matcher a deferred token, unless it is `accepted` already.

    Returns the ending or the forced tokens that follow, or None if the sequence needs a mask.
    """
    token, matcher = sequence.deferred_token, sequence.matcher
    if matcher is None:
        return None
    sequence.deferred_token = None
    try:
        if token is not None:
            if not accepted:
                _accept(matcher, token)
            if forced := accept_forced(sequence, matcher):
                return forced
        return _GRAMMAR if matcher.is_finished() else None
    except BaseException as error:
        return grammar_failure(sequence, error)


def append_forced(sequence: Sequence, forced: list[int]) -> None:
    """Append what `accept_forced` gave, and end the sequence if its grammar or length says so."""
    matcher = sequence.matcher
    if matcher is not None:
        if forced:
            room = sequence.max_tokens - len(sequence.tokens)
            _record_forced(sequence, forced[:room])
            if len(forced) > room:
                sequence.finish = _LENGTH
                return
        if matcher.is_finished():
            sequence.finish = _GRAMMAR
            return
    if len(sequence.tokens) >= sequence.max_tokens:
        sequence.finish = _LENGTH


def _is_ending(sequence: Sequence, token: int) -> bool:
    """Under a budget, a stop token that the document cannot do without is text."""
    return token in sequence.ending_ids and (sequence.budget is None or sequence.budget.is_complete())


def _accept(matcher: Matcher, token: int) -> None:
    if not matcher.accept(token):
        raise RuntimeError(f"it refused token {token}, which its own mask allowed")


def accept_forced(sequence: Sequence, matcher: Matcher) -> list[int]:
    """Move the matcher past the tokens that need no sampling step. The sequence is left as it is."""
    if not sequence.jumps_forward:
        return []
    if not sequence.sampling.stop_token_ids:
        return matcher.accept_forced()
    # A stop token is left to a sampling step, where the mask and the ending checks deal with it.
    forced = takewhile(lambda token: token not in sequence.ending_ids, matcher.forced_tokens())
    return list(takewhile(matcher.accept, forced))


def _record_forced(sequence: Sequence, tokens: list[int]) -> None:
    sequence.tokens += tokens
    sequence.num_forced += len(tokens)
    if options := sequence.job.logprobs:
        sequence.logprobs += [certain_logprobs(token, options) for token in tokens]
    if sequence.job.confidence:
        sequence.confidence += [TokenConfidence(1.0, 1.0) for _ in tokens]
