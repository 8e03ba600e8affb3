"""Asking the model for the record of one text that fits the context, and reading its reply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from structgen.client.errors import TruncatedError
from structgen.client.extract.confidence import weigh
from structgen.client.extract.documents import Document
from structgen.client.extract.evidence import Evidence
from structgen.client.extract.examples import Example
from structgen.client.extract.guessing import Leanings
from structgen.client.extract.loops import bound_loop
from structgen.client.extract.narrowing import Narrowing
from structgen.client.extract.odds import ASK_FOR_ODDS, Odds
from structgen.client.extract.prompt import IMAGE_TEXT, Prompt
from structgen.client.extract.pruning import prune
from structgen.client.extract.replies import PartialView, result_of
from structgen.client.extract.result import Result
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import tree_of, written
from structgen.client.http.protocol import Api, Json
from structgen.client.http.steps import Flow

_MOST_LOOPS = 3  # How many lists of one record may be found to loop.


@dataclass(frozen=True)
class Asking:
    """How one schema is put to one model."""

    api: Api
    spelling: Spelling
    prompt: Prompt
    request: Json  # The sampling parameters and the adapter.
    narrows: bool
    prunes: bool
    leanings: Leanings

    def read(
        self,
        document: Document,
        chunk: Span,
        examples: Sequence[Example],
        correction: list[Json],
        view: PartialView | None,
    ) -> Flow[Result]:
        """A chunk's record, converted but not yet finished or validated."""
        evidence = Evidence(document.text[slice(*chunk)], self.spelling.locale)
        is_all_text = not (document.images or self.spelling.is_plain)  # An image may hold what the text does not.
        schema, narrowing = self.spelling.request_schema(evidence), Narrowing(evidence)
        if narrows := self.narrows and is_all_text:
            narrowing.apply(schema)
        body = {
            **self.request,
            "messages": [*self.prompt.messages(evidence.text or IMAGE_TEXT, examples), *correction],
            "sampling_params": {**self.request["sampling_params"], "json_schema": schema},
            "return_fields": True,
            **(ASK_FOR_ODDS if self.spelling.has_choices else {}),
            **({"source": evidence.text} if self.spelling.schema.is_verbatim else {}),
            **({"image_data": list(document.images)} if document.images else {}),
        }
        for loops in range(_MOST_LOOPS + 1):
            reply = yield from self._generate(body, view)
            try:
                result = result_of(reply, source_offset=chunk[0])
                break
            except TruncatedError as error:
                if loops == _MOST_LOOPS or not (is_all_text and bound_loop(error.text, schema, evidence)):
                    raise
        tree, root = tree_of(result, chunk), self.spelling.root
        weigh(tree, root, Odds(reply), evidence if narrows else None, self.leanings)
        narrowing.restore(tree)
        self.spelling.convert(tree, evidence)
        if self.prunes and is_all_text:
            tree = prune(tree, root, evidence)
        return replace(written(tree), steered=result.steered)

    def _generate(self, body: Json, view: PartialView | None) -> Flow[Any]:
        if view is None:
            return (yield from self.api.generate(body))
        view.restart()
        yield from self.api.generate_stream(body, view.update)
        return view.reply
