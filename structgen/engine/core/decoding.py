"""Appends tokens to a sequence: the sampled one, what its grammar then forces, and the ending checks."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING

from structgen.engine.core.logprobs import certain_logprobs
from structgen.engine.core.sequence import Sequence
from structgen.engine.messages import Finish, TokenConfidence
from structgen_grammars import GrammarError

if TYPE_CHECKING:
    from structgen_grammars import Matcher

_TOKEN, _GRAMMAR, _LENGTH = Finish("token"), Finish("grammar"), Finish("length")


def grammar_failure(sequence: Sequence, error: Exception) -> Finish:
    """The ending of a sequence whose grammar raised."""
    constraint = sequence.job.constraint
    param = f"sampling_params.{constraint.constraint.kind}" if constraint else None
    if isinstance(error, GrammarError):
        return Finish("error", str(error), 400, param)
    return Finish("error", f"the grammar's matcher failed: {type(error).__name__}: {error}", 500, param)


def append_sampled(sequence: Sequence, token: int, jump_forward: bool) -> None:
    """Append a drawn token, then go on as `append_forced` does."""
    sequence.tokens.append(token)
    matcher = sequence.matcher
    if token in sequence.ending_ids:
        sequence.finish = _TOKEN
        sequence.complete = matcher is not None and matcher.is_complete()
    elif matcher is None or matcher.accept(token):
        append_forced(sequence, jump_forward)
    else:
        raise RuntimeError(f"it refused token {token}, which its own mask allowed")


def append_forced(sequence: Sequence, jump_forward: bool) -> None:
    """Append the tokens that need no sampling step, and end the sequence if its grammar or length says so."""
    matcher = sequence.matcher
    if matcher is not None:
        if jump_forward and (forced := _accept_forced(sequence, matcher)):
            room = sequence.max_tokens - len(sequence.tokens)
            _record_forced(sequence, forced[:room])
            if len(forced) > room:
                sequence.finish = _LENGTH
                return
        if matcher.is_finished():
            sequence.finish, sequence.complete = _GRAMMAR, True
            return
    if len(sequence.tokens) >= sequence.max_tokens:
        sequence.finish = _LENGTH
        sequence.complete = matcher is not None and matcher.is_complete()


def _accept_forced(sequence: Sequence, matcher: Matcher) -> list[int]:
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
