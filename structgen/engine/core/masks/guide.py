"""One sample's matcher, and all that the mask builder knows of that sample."""

import re
import time
from itertools import takewhile

from structgen.engine.core.masks.accept_timing import AcceptTiming
from structgen.engine.core.masks.thought import ThoughtLimit
from structgen.engine.core.sample import NOTHING, CoreSample, Draw, Settled
from structgen.engine.ipc.messages import Finish
from structgen_grammars import GrammarError, Matcher, Vocabulary
from structgen_grammars.matching.budget import BudgetMatcher, BudgetTooSmallError

_STOP_TOKEN, _GRAMMAR = Settled(finish=Finish("token")), Finish("grammar")
_STOP_TOKEN_AT_END = Settled(finish=Finish("token", is_complete=True))
_QUOTE = ord('"')
_DELIMITER = re.compile(rb"[^A-Za-z _\x80-\xff]")
_GLANCE_STRIDE = 61  # Every so many bytes of a mask tell whether it allows most tokens.


class Guide:
    """Keeps a matcher in step with its sample's output. A sample with no constraint has a guide with no matcher.

    It belongs to one thread at a time: the binder's, then the loop's, which lends it to a mask thread for each mask.
    A panic in native code is no Exception, so its methods catch all and end the sample.
    """

    def __init__(
        self,
        sample: CoreSample,
        matcher: Matcher | None = None,
        vocabulary: Vocabulary | None = None,
        jumps_forward: bool = True,
    ) -> None:
        self.sample = sample
        self._use(matcher)
        self.thought: ThoughtLimit | None = None
        self._answer: tuple[Matcher, Settled] | None = None  # What waits for the thought's end, and its opening.
        self.owed_token: int | None = None  # In the output, and still to be shown to the matcher.
        self.num_ahead: int | None = None  # See `fork`.
        self.mask = b""  # The latest.
        self.mask_repeated = False  # Whether it equalled the one before.
        self.in_field = False  # Whether the last drawn token only went on with a string or a number.
        self.is_slow = False  # Whether its next mask goes to the slow lane; see `lanes`.
        self.is_in_doubt = False  # Whether `vet` has turned the last draw down.
        self.masks_apart = 0  # How many more of its masks stay out of the shared lane.
        self._in_free_text = False  # Whether the latest mask allowed most of the vocabulary.
        self._text_bytes = vocabulary.text_bytes if vocabulary else []
        self._jumps_forward = jumps_forward
        # Whether its matcher remembers, and what that gives can be taken as it is.
        is_plain = jumps_forward and sample.spec.thought is None and not sample.has_own_endings
        self._recalls = is_plain and matcher is not None and matcher.remembers
        constraint = sample.spec.constraint.constraint if sample.spec.constraint else None
        self._kind = constraint.kind if constraint else None
        self._is_json = constraint is not None and constraint.kind == "json_schema" and constraint.after is None

    @property
    def position(self) -> int:
        """Of its next mask in the output."""
        return self.sample.num_output + (self.num_ahead or 0)

    @property
    def may_mask_first(self) -> bool:
        """Whether native code can take the owed token and fill a mask, before anything else is asked."""
        if self.owed_token is None or self.matcher is None or self.thought or not self._text_bytes[self.owed_token]:
            return False
        return self.matcher.accepts_in_parallel and self.sample.room > 0

    def begin_thought(self, limit: ThoughtLimit, matcher: Matcher | None) -> None:
        """Before anything else. A thought with a matcher of its own is written first, and the sample's own waits."""
        if matcher is not None and self.matcher is not None:
            self._answer = self.matcher, self.catch_up()
            if self.budget:
                limit.last_place = min(limit.last_place, self.budget.spare_tokens(limit.closing_tokens))
            self._use(matcher)
        self.thought = limit

    def vet(self, draw: Draw) -> Draw | Settled | None:
        """The draw, or None if `finish_within_budget` wants it repeated under another mask."""
        try:
            stands = (
                self.budget is None
                or self._is_ending(draw.token)
                or self.budget.vouches_for(draw.token, may_search=not self.stays_off_loop)
            )
        except BaseException as error:
            return self.failure(error)
        self.is_in_doubt = not stands
        return draw if stands else None

    def accept(self, token: int, timing: AcceptTiming, is_late: bool = False) -> Settled:
        """Take the token that the sample has just got, and say what follows from it.

        Forced text goes through the model with the token before it, so the device waits while the matcher is asked.
        Where that is not worth the wait, the mask thread asks beside the next pass. Any forced text then comes one
        step later, and the output is the same. It always does so for a slow matcher, and if the step `is_late`,
        except at the output's last token. One that `stays_off_loop` is not asked here even then.
        """
        if token in self.sample.ending_ids:
            try:
                if self._is_ending(token):
                    return _STOP_TOKEN_AT_END if self._stops_complete(token) else _STOP_TOKEN
            except BaseException as error:
                return self.failure(error)
        if self.matcher is None:
            return self.catch_up() if self.thought else NOTHING
        if self._recalls and (known := self.matcher.accept_known(token)):
            return _recalled(*known)
        self.owed_token, self.in_field = token, self._stays_in_field(self._text_bytes[token])
        if self.thought and (self._answer or self.thought.is_due):
            self.in_field = False  # The shared lane would not catch up before the mask.
        if self.stays_off_loop:
            return NOTHING
        if self.sample.room and (self.in_field or self.is_slow or is_late or timing.defers(type(self.matcher))):
            return NOTHING
        started = time.perf_counter()
        settled = self.catch_up()
        timing.note_accept(type(self.matcher), time.perf_counter() - started, settled is not NOTHING)
        return settled

    def catch_up(self) -> Settled:
        """Move the matcher past the token that it is owed, if any, and past the forced text after that."""
        token, self.owed_token, matcher = self.owed_token, None, self.matcher
        try:
            if matcher and token is not None and not matcher.accept(token):
                raise RuntimeError(f"it refused token {token}, which its own mask allowed")
            forced = self.thought.close(matcher) if self.thought and self.thought.is_due else []
            forced += self._accept_forced(matcher) if matcher else ()
            finish = _GRAMMAR if matcher and matcher.is_finished() else None
            if finish and self.thought and self._answer:
                forced, finish = self._begin_answer(forced + self.thought.rest, *self._answer)
            return Settled(forced, finish) if forced or finish else NOTHING
        except BaseException as error:
            return self.failure(error)

    def fork(self, matcher: Matcher | None, num_ahead: int) -> "Guide":
        """A guide for a fork of its matcher, which is so many tokens of a draft past the output."""
        twin = Guide(self.sample, matcher, jumps_forward=self._jumps_forward)
        twin.num_ahead, twin._recalls = num_ahead, self._recalls
        return twin

    def fork_matcher(self) -> Matcher | None:
        """To try guesses on; this may raise. The fork knows no budget, which only narrows masks once in doubt."""
        return self.budget.fork_inner() if self.budget else self.matcher and self.matcher.fork()

    def adopt(self, matcher: Matcher | None) -> None:
        """Go on with a fork that has taken the whole output."""
        self.matcher, self.owed_token = matcher, None

    def suppose(self, token: int) -> Settled:
        """For a fork: take a token that is no ending."""
        if self.matcher is None:
            return NOTHING
        if self._recalls and (known := self.matcher.accept_known(token)):
            return _recalled(*known)
        self.owed_token = token
        return self.catch_up()

    def recall_mask(self) -> bytes | None:
        """Its next mask, if no thread need work for that."""
        if not self._recalls or self.owed_token is not None or self.num_ahead is not None or not self.matcher:
            return None
        mask = self.matcher.known_mask()
        return mask and self.note_mask(mask)

    def note_mask(self, row: memoryview | bytes) -> bytes:
        """The mask as bytes: the very object as last time if it is the same, so that it is not sent again."""
        self.mask_repeated = self.mask.startswith(row)  # A comparison that copies nothing.
        if not self.mask_repeated:
            self.mask = bytes(row)
            glance = self.mask[::_GLANCE_STRIDE]
            self._in_free_text = glance.count(0xFF) * 2 > len(glance)
        return self.mask

    def failure(self, error: BaseException) -> Settled:
        """The ending of a sample whose grammar raised."""
        field = "max_new_tokens" if isinstance(error, BudgetTooSmallError) else self._kind
        param = field and f"sampling_params.{field}"
        if isinstance(error, GrammarError):
            return Settled(finish=Finish("error", str(error), 400, param))
        cause = f"the grammar's matcher failed: {type(error).__name__}: {error}"
        return Settled(finish=Finish("error", cause, 500, param))

    def _use(self, matcher: Matcher | None) -> None:
        self.matcher = matcher
        self.budget = matcher if isinstance(matcher, BudgetMatcher) else None
        self.stays_off_loop = matcher is not None and not matcher.accepts_quickly  # Only mask threads may move it.

    def _begin_answer(self, forced: list[int], matcher: Matcher, opening: Settled) -> tuple[list[int], Finish | None]:
        self._use(matcher)
        self.thought = self._answer = None
        if self.budget:
            self.budget.spend(self.sample.num_output + len(forced))
        return [*forced, *opening.forced], opening.finish

    def _is_ending(self, token: int) -> bool:
        """Under a budget, a stop token that the document cannot do without is text."""
        return token in self.sample.ending_ids and (self.budget is None or self.budget.is_complete())

    def _stops_complete(self, token: int) -> bool:
        """Unlike an EOS, a request's own stop token may come where the grammar takes it as text."""
        return token in self.sample.sampling.stop_token_ids and self.matcher is not None and self.matcher.is_complete()

    def _stays_in_field(self, text: bytes) -> bool:
        """A guess that a token forces nothing: it goes on with free text, or in JSON with a run such as a number's."""
        if not self._is_json:
            return self._in_free_text and bool(text) and _DELIMITER.search(text) is None
        return _QUOTE not in text if self._in_free_text else self.mask_repeated and text.isalnum()

    def _accept_forced(self, matcher: Matcher) -> list[int]:
        if not self._jumps_forward:
            return []
        if not self.sample.sampling.stop_token_ids:
            return matcher.accept_forced()
        # A stop token is left to a draw, where the mask and `accept` deal with it.
        forced = takewhile(lambda token: token not in self.sample.ending_ids, matcher.forced_tokens())
        return list(takewhile(matcher.accept, forced))


def _recalled(forced: list[int], is_finished: bool) -> Settled:
    return Settled(forced, _GRAMMAR if is_finished else None) if forced or is_finished else NOTHING
