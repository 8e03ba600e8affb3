"""The readers of an output, and the shield that they make against stops: beside tools, only `content` may be cut."""

from dataclasses import dataclass

from structgen.engine.thinking.markers import Thinking
from structgen.engine.thinking.reader import ThinkingReader
from structgen.engine.wire.requests import Run
from structgen.server.openai.call_reader import Beside, CallReader
from structgen.server.openai.call_syntax import CallSyntax


@dataclass(frozen=True)
class Readers:
    """How one request's outputs are read. It is plain data, since the engine may be another process."""

    thinking: Thinking | None
    is_exact: bool
    syntax: CallSyntax | None  # None without tools.
    functions: frozenset[str]
    beside: Beside

    def for_thinking(self) -> ThinkingReader | None:
        return ThinkingReader(self.thinking, exact_answer=self.is_exact) if self.thinking else None

    def for_calls(self) -> CallReader | None:
        return CallReader(self.syntax, self.functions, self.beside) if self.syntax else None

    def shield(self) -> "CallShield":
        calls = self.for_calls()
        assert calls is not None
        return CallShield(self.for_thinking(), calls)


class CallShield:
    """Runs the readers that the reply will pass through, and gives the text back unchanged once they have placed it."""

    def __init__(self, thinking: ThinkingReader | None, calls: CallReader) -> None:
        self._thinking = thinking
        self._calls = calls
        self._held = ""

    def push(self, text: str) -> list[Run]:
        self._held += text
        self._calls.push(self._thinking.push(text)[1] if self._thinking else text)
        return self._runs(self._calls.num_held + (self._thinking.num_held if self._thinking else 0))

    def flush(self) -> list[Run]:
        self._calls.push(self._thinking.flush()[1] if self._thinking else "")
        self._calls.flush()
        return self._runs(0)

    def _runs(self, num_kept: int) -> list[Run]:
        """The answer is the end of the text, so the two share their places if those count from the end."""
        shift, cuts = len(self._held) - self._calls.num_read, [0]
        while self._calls.content_spans:
            cuts += (place + shift for place in self._calls.content_spans.popleft())
        cuts.append(len(self._held) - num_kept)
        runs = [Run(self._held[cuts[index] : cuts[index + 1]], index % 2 == 1) for index in range(len(cuts) - 1)]
        self._held = self._held[cuts[-1] :]
        return [run for run in runs if run.text]
