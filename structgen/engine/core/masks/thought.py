"""Closes a sample's thought when its budget is spent."""

from structgen.engine.core.sample import CoreSample
from structgen.engine.ipc.messages import ThoughtSpec
from structgen.engine.thinking.counter import ThoughtCounter
from structgen_grammars import Matcher, Vocabulary

_DRAFT_TOKENS = 64  # More than a draft adds to a thought.
_CONTINUATIONS = (b"\x80", b"\xa0", b"\x90")  # One of them can go on with any unfinished character.
_MOST_CONTINUATIONS = 3


class ThoughtLimit:
    """Follows a sample's output by itself, whenever it is asked."""

    def __init__(self, sample: CoreSample, spec: ThoughtSpec, vocabulary: Vocabulary) -> None:
        thinking = spec.thinking
        self.last_place = spec.last_place
        self._sample = sample
        self._budget = sample.sampling.max_new_tokens if spec.budget is None else spec.budget
        self._vocabulary = vocabulary
        self._counter = ThoughtCounter(thinking)
        self._num_read = sample.num_prompt
        closer = thinking.closer_head if spec.grammar else thinking.closer  # As much of it as a matcher is shown.
        rest = thinking.closer.removeprefix(closer) + thinking.gap + thinking.lead
        self._closer, self.rest = (
            vocabulary.encode_parts(vocabulary.split_at_markers(text, control=True)) for text in (closer, rest)
        )
        self.closing_tokens = _MOST_CONTINUATIONS + len(self._closer) + len(self.rest)  # At most.

    @property
    def is_due(self) -> bool:
        return self._comes_within(0) and self._counter.has_begun

    @property
    def is_near(self) -> bool:
        """Whether a draft might pass the place where the thought is to be closed."""
        return self._comes_within(_DRAFT_TOKENS)

    def close(self, matcher: Matcher | None) -> list[int]:
        """The tokens that end the thought, which the matcher takes. Its grammar says what follows the closer."""
        closer, output = self._closer, self._sample.tokens[self._sample.num_prompt :]
        num_written = next(count for count in reversed(range(len(closer))) if closer[:count] == output[-count:][:count])
        if matcher is None:
            return closer[num_written:] + self.rest
        fillers = [token for byte in _CONTINUATIONS if (token := self._vocabulary.byte_tokens.get(byte)) is not None]
        forced: list[int] = []
        for token in closer[num_written:]:
            while not matcher.accept(token):  # A grammar's free text cannot end inside a character.
                if (filler := next(filter(matcher.accept, fillers), None)) is None:
                    return forced
                forced.append(filler)
            forced.append(token)
        return forced

    def _comes_within(self, num_tokens: int) -> bool:
        counter, sample = self._counter, self._sample
        if counter.is_over:
            return False
        for token in sample.tokens[self._num_read :]:
            counter.push(self._vocabulary.token_bytes(token).decode(errors="ignore"))
        self._num_read = len(sample.tokens)
        room = min(self._budget - counter.num_inside, self.last_place - sample.num_output)
        return not counter.is_over and room <= num_tokens
