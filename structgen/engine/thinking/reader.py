"""Parting an output's thought from its answer."""

from structgen.engine.inflight.holding import WhitespaceRun, unsettled_start
from structgen.engine.thinking.markers import Thinking

_MOST_LEAD_CHARS = 80


class ThinkingReader:
    """Parts text into thinking and answer as it arrives, and drops the whitespace next to the markers."""

    def __init__(self, thinking: Thinking, *, exact_answer: bool) -> None:
        """An exact answer, such as the match of a regex, keeps any whitespace that it starts with."""
        self._thinking = thinking
        self._exact_answer = exact_answer
        self._held = ""
        self._run = WhitespaceRun()
        self._trims_start = True
        self._read = self._read_start

    @property
    def num_held(self) -> int:
        """How many of the last characters have not been placed yet."""
        return len(self._held) + self._run.length

    @property
    def is_answering(self) -> bool:
        return self._read == self._read_answer

    def push(self, text: str) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        if (passed := self._run.passed(text, self._held)) is None:
            return "", ""
        self._held += passed
        return self._read()

    def flush(self) -> tuple[str, str]:
        """What was held back in case it became a marker. One that was cut off after its first token is dropped."""
        held, self._held = self._held + self._run.rest(), ""
        thinking, cut = self._thinking, held.lstrip()
        markers = (thinking.opener, thinking.closer, thinking.lead)
        if cut.startswith(thinking.token_names) and any(marker.startswith(cut) for marker in markers):
            return "", ""
        is_thought = self._read == self._read_thought or (self._read == self._read_start and self._thinking.begun)
        return (self._trimmed(held.rstrip()), "") if is_thought else ("", held)

    def _read_start(self) -> tuple[str, str]:
        opener = self._thinking.opener
        start = self._held if self._exact_answer and not self._thinking.begun else self._held.lstrip()
        if start.startswith(opener):
            self._held, self._read = start[len(opener) :], self._read_thought
        elif opener.startswith(start):
            return "", ""
        elif self._thinking.begun:
            self._read = self._read_thought
        else:
            self._trims_start, self._read = False, self._read_lead
        return self._read()

    def _read_thought(self) -> tuple[str, str]:
        thought, closer, rest = self._held.partition(self._thinking.closer)
        if not closer:
            settled = unsettled_start(self._held, self._thinking.closer)
            thought, self._held = self._held[:settled], self._held[settled:]
            return self._trimmed(thought), ""
        thought = self._trimmed(thought.rstrip())
        self._held, self._trims_start = rest, not self._exact_answer
        self._read = self._read_gap if self._exact_answer else self._read_lead
        return thought, self._read()[1]

    def _read_gap(self) -> tuple[str, str]:
        gap = self._thinking.gap
        if self._held != gap and gap.startswith(self._held):
            return "", ""
        self._held, self._read = self._held.removeprefix(gap), self._read_lead
        return self._read()

    def _read_lead(self) -> tuple[str, str]:
        """A model that is free may put a note before the header's last token, such as the answer's format."""
        lead, held = self._thinking.lead, self._held
        head, last = lead[: lead.rfind("<")], lead[lead.rfind("<") :]
        if lead and head.startswith(held[: len(head)]):
            if last in held[:_MOST_LEAD_CHARS]:
                self._held = held.partition(last)[2]
            elif len(held) < _MOST_LEAD_CHARS:
                return "", ""
        self._read = self._read_answer
        return self._read()

    def _read_answer(self) -> tuple[str, str]:
        answer, self._held = self._held, ""
        return "", self._trimmed(answer)

    def _trimmed(self, text: str) -> str:
        if self._trims_start:
            text = text.lstrip()
            self._trims_start = not text
        return text
