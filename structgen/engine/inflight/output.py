"""One sample's output: the core's tokens in, text that is safe to send out."""

from typing import Any

from structgen.engine.inflight.detokenizer import Detokenizer
from structgen.engine.inflight.fields import OutputToken
from structgen.engine.inflight.parting import Parting
from structgen.engine.inflight.stops.buffer import StopBuffer
from structgen.engine.inflight.stops.shielded import ShieldedBuffer
from structgen.engine.intake.prepare import PreparedPrompt
from structgen.engine.ipc.messages import FORCED, GUESSED, TokenLogprobs, Update
from structgen.engine.thinking.counter import ThoughtCounter
from structgen.engine.wire.requests import GenerateOptions
from structgen_grammars import Vocabulary


class Output:
    """Grows with each update. `text` only ever gets longer, and holds nothing that a stop may yet trim."""

    def __init__(self, prepared: PreparedPrompt, vocabulary: Vocabulary, options: GenerateOptions) -> None:
        params, plan = prepared.item.params, prepared.thought
        markers = plan.thinking.token_names if plan else ()
        self.pieces: list[str] = []  # Of the text. Adding to one string would copy it for each token.
        self.thought_pieces: list[str] = []  # Of a thought that is kept apart from the text.
        self.is_proved = False  # Whether the text is all that the grammar had seen when it let the output end.
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.field_tokens: list[OutputToken] = []
        self.forced_tokens = 0
        self.drafted_tokens = 0
        self.cached_tokens = 0
        self.num_preemptions = 0
        self.steered = False
        self._max_new_tokens = prepared.max_new_tokens
        self._keep_stop = params.no_stop_trim
        self.thought: Parting | ThoughtCounter | None = None
        if plan and plan.is_apart:
            self.thought = Parting(plan.thinking, self.thought_pieces, exact_answer=prepared.lowered is not None)
        elif plan:
            self.thought = ThoughtCounter(plan.thinking)
        self._stops: StopBuffer | ShieldedBuffer | None = None
        if prepared.stops and options.shield:
            self._stops = ShieldedBuffer(prepared.stops, self._keep_stop, options.shield())
        elif prepared.stops:
            self._stops = prepared.stops.buffer(self._keep_stop)
        self._detokenizer = Detokenizer(
            vocabulary,
            skip_special=params.skip_special_tokens,
            constrained=prepared.lowered is not None,
            shown=[vocabulary.markers[name] for name in markers if name in vocabulary.markers],
        )
        self._eos_token_ids = vocabulary.eos_token_ids
        self._decoded_chars = 0
        self._drops_space = prepared.lowered is not None and prepared.lowered.constraint.space_first

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, update: Update) -> dict[str, Any] | None:
        """Take the update's tokens up to the first stop. Returns the finish reason if the output has ended."""
        ids, kind = update.token_ids, update.finish.kind if update.finish else None
        stop_index = len(ids) - 1 if kind == "token" else -1
        before, match = len(self.token_ids), None
        for index, token_id in enumerate(ids):
            self.token_ids.append(token_id)
            is_thought = False
            if index == stop_index:
                match = self._push_stop_token(token_id, bool(update.finish and update.finish.is_complete))
            else:
                piece = self._detokenizer.push(token_id)
                if isinstance(self.thought, Parting):
                    piece, is_thought = self.thought.push(piece)
                elif self.thought:
                    self.thought.push(piece)
                match = self._write(piece)
            if update.confidence and not is_thought:
                token = OutputToken(self._decoded_chars, update.confidence[index], update.origins[index] == FORCED)
                self.field_tokens.append(token)
            if match is not None:
                break
        self._note(update, len(self.token_ids) - before)
        if match is not None:
            return match
        if kind == "grammar":
            self.is_proved = True
        elif kind == "length":
            return self.close() or {"type": "length", "length": self._max_new_tokens}
        if kind in ("token", "grammar"):
            match = self.close()
            self.is_proved &= match is None
            return match or {"type": "stop", "matched": ids[-1] if kind == "token" else None}
        return None

    def close(self) -> dict[str, Any] | None:
        """Release the text that was held back. Returns a finish reason if that completes a stop."""
        match = self._write(self._flush())
        if match is None and self._stops is not None:
            self.pieces.append(self._stops.flush())
            match = self._ending()
        self._stops = None
        return match

    def _flush(self) -> str:
        rest = self._detokenizer.flush()
        return self.thought.flush(rest) if isinstance(self.thought, Parting) else rest

    def _note(self, update: Update, kept: int) -> None:
        self.forced_tokens += update.origins.count(FORCED, 0, kept)
        self.drafted_tokens += update.origins.count(GUESSED, 0, kept)
        self.cached_tokens = self.cached_tokens or update.cached_tokens
        self.num_preemptions = update.num_preemptions or self.num_preemptions
        self.steered |= update.steered
        if update.logprobs:
            self.logprobs += update.logprobs[:kept]
        if update.prompt_logprobs:
            self.prompt_logprobs += update.prompt_logprobs

    def _push_stop_token(self, token_id: int, is_complete: bool) -> dict[str, Any] | None:
        """A stop string that the token completes comes first. Otherwise the token is trimmed."""
        match = self._write(self._flush())
        length = self._decoded_chars
        match = match or self._write(self._detokenizer.push(token_id, is_stop_token=True)) or self.close()
        if not self._keep_stop:
            self._cut_text(length)
        is_complete |= token_id in self._eos_token_ids
        self.is_proved = is_complete and match is None and self._decoded_chars == length
        return match

    def _cut_text(self, length: int) -> None:
        excess, self._decoded_chars = sum(map(len, self.pieces)) - length, length
        while excess > 0:
            excess -= len(last := self.pieces.pop())
            if excess < 0:
                self.pieces.append(last[:-excess])

    def _write(self, piece: str) -> dict[str, Any] | None:
        if self._drops_space and piece:
            piece, self._drops_space = piece[1:], False
        self._decoded_chars += len(piece)
        if self._stops is None or not piece:
            self.pieces.append(piece)
            return None
        self.pieces.append(self._stops.push(piece))
        return self._ending()

    def _ending(self) -> dict[str, Any] | None:
        match = self._stops and self._stops.match
        if not match:
            return None
        self._stops = None
        return {"type": "stop", "matched": match.matched, "matched_text": match.text}
