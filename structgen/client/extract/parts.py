"""The outcomes of a document's chunks, which come in any order."""

from __future__ import annotations

from collections.abc import Callable

from structgen.client.errors import AuthenticationError, ClientError, UnreachableError
from structgen.client.extract.replies import PartialView
from structgen.client.extract.result import Result
from structgen.client.extract.splitting import Span

Outcome = Result | ClientError
OnProgress = Callable[[float], None]  # Is told the share of a document's chunks that has been read.


class Parts:
    """Gives them in the document's order. A stream shows the first unfinished chunk, so that its value only grows."""

    def __init__(self, spans: list[Span], text: str, on_progress: OnProgress | None, *, stream: bool) -> None:
        self.views = {span: PartialView() for span in spans if stream}
        self.hopeless: ClientError | None = None  # A failure after which no further chunk would fare better.
        self._outcomes: dict[Span, Outcome] = {}
        self._spans, self._text, self._on_progress = spans, text, on_progress
        self._show_first_unfinished()

    def add(self, ended: tuple[Span, Outcome]) -> None:
        span, outcome = ended
        self._outcomes[span] = outcome
        if isinstance(outcome, UnreachableError | AuthenticationError):
            self.hopeless = outcome
        if self._on_progress:
            self._on_progress(len(self._outcomes) / len(self._spans))
        if (view := self.views.pop(span, None)) and view.is_shown:
            self._show_first_unfinished()

    def results(self) -> dict[Span, Result]:
        return {span: one for span in self._spans if isinstance(one := self._outcomes.get(span), Result)}

    def failures(self) -> dict[Span, ClientError]:
        return {span: one for span in self._spans if isinstance(one := self._outcomes.get(span), ClientError)}

    def _show_first_unfinished(self) -> None:
        if first := next(iter(self.views), None):
            earlier = {span: result for span, result in self.results().items() if span < first}
            self.views[first].show(earlier, first, self._text)
