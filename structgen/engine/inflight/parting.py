"""Keeps an output's thought apart, so that stops, field reports and the final check see only the answer."""

from structgen.engine.thinking.markers import Thinking
from structgen.engine.thinking.reader import ThinkingReader


class Parting:
    """Adds the thought's text to `pieces`. `num_tokens` counts all those before the answer's first."""

    def __init__(self, thinking: Thinking, pieces: list[str], *, exact_answer: bool) -> None:
        self.num_tokens = 0
        self._pieces = pieces
        self._reader = ThinkingReader(thinking, exact_answer=exact_answer)
        self._is_exact = exact_answer

    def push(self, text: str) -> tuple[str, bool]:
        """Take the text of one token. Gives what it adds to the answer, and whether it comes before that."""
        was_answering = self._reader.is_answering
        answer = self._kept(*self._reader.push(text))
        is_thought = not (was_answering or answer)
        self.num_tokens += is_thought
        return answer, is_thought

    def flush(self, text: str) -> str:
        """Take the output's last text, and give the rest of the answer."""
        was_answering = self._reader.is_answering
        answer = self._kept(*self._reader.push(text)) + self._kept(*self._reader.flush())
        return answer if was_answering or not self._is_exact else ""  # Else the output was cut inside a marker.

    def _kept(self, thought: str, answer: str) -> str:
        if thought:
            self._pieces.append(thought)
        return answer
