"""Asking the model for the record of one text that fits the context, and reading its reply."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from structgen.client.errors import InvalidOutputError, RequestError, TruncatedError
from structgen.client.extract import second_look
from structgen.client.extract.confidence import weigh
from structgen.client.extract.documents import Document
from structgen.client.extract.evidence import Evidence
from structgen.client.extract.examples import Example
from structgen.client.extract.guessing import Leanings
from structgen.client.extract.lazy import lazy_property
from structgen.client.extract.loops import bound_loop
from structgen.client.extract.narrowing import Narrowing, may_narrow
from structgen.client.extract.odds import ASK_FOR_ODDS, Odds
from structgen.client.extract.prompt import IMAGE_TEXT, Prompt
from structgen.client.extract.pruning import prune
from structgen.client.extract.replies import PartialView, result_of
from structgen.client.extract.result import Result
from structgen.client.extract.revising import revise, trust_readings
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import Leaf, Tree, tree_of, written
from structgen.client.http.protocol import Api, Json
from structgen.client.http.steps import Flow

_MOST_LOOPS = 3  # How many lists of one record may be found to loop.
_NO_SECOND_ANSWER = (TruncatedError, InvalidOutputError, RequestError)  # A question may not fit the context.


@dataclass(frozen=True)
class Asking:
    """How one schema is put to one model."""

    api: Api
    spelling: Spelling
    prompt: Prompt
    request: Json  # The sampling parameters and the adapter.
    image_prompt: Prompt
    guesses: bool = False  # The model does, so its record is held to the text.
    is_unguided: bool = False  # It also has no examples to go by.
    leanings: Leanings = field(default_factory=dict)
    is_tuned: bool = False  # It has learnt this schema under the mask.

    @lazy_property
    def _may_narrow(self) -> bool:
        return may_narrow(self.spelling.schema.json)

    def read(
        self,
        document: Document,
        chunk: Span,
        examples: Sequence[Example],
        correction: list[Json],
        view: PartialView | None,
    ) -> Flow[Result]:
        """A chunk's record, converted but not yet finished or validated."""
        evidence = Evidence(document.text[slice(*chunk)], self.spelling.locale, document)
        may_help = not (document.images or self.spelling.is_plain)  # An image may hold what the text does not.
        schema, narrowing = self.spelling.request_schema(evidence), Narrowing(evidence)
        if (narrows := self.is_unguided and may_help) and self._may_narrow:
            narrowing.apply(schema)
        prompt = self.image_prompt if document.images else self.prompt
        body = self._body([*prompt.messages(evidence.text or IMAGE_TEXT, examples), *correction], schema, evidence)
        body |= ASK_FOR_ODDS if self.spelling.has_choices else {}
        body |= {"image_data": list(document.images)} if document.images else {}
        root, most_loops = self.spelling.root, _MOST_LOOPS if may_help else 0
        reply, result = yield from self._answer(body, view, chunk, evidence, most_loops)
        tree = tree_of(result, chunk)
        if narrows and (bent := second_look.rule_out_bent_nulls(schema, tree, root)):
            with suppress(*_NO_SECOND_ANSWER):
                reply, result = yield from self._answer(body, view, chunk, evidence, most_loops)
                second_look.excuse_quotation_marks(bent, result, evidence)
            tree = tree_of(result, chunk)
        weigh(
            tree,
            root,
            Odds(reply, self.request["sampling_params"]),
            evidence if narrows else None,
            self.leanings if self.guesses and not self.spelling.is_plain else None,
            is_tuned=self.is_tuned,
        )
        narrowing.restore(tree, root)
        self.spelling.convert(tree, evidence)
        trust_readings(tree, root, evidence, examples)
        if narrows and not correction and isinstance(tree, dict):
            for name in second_look.doubted(tree, root, evidence):
                tree[name] = yield from self._look_again(name, tree[name], chunk, evidence)
        elif may_help and (self.is_tuned or self.guesses) and not narrows:
            yield from self._mend_dates(tree, body["messages"], chunk, evidence)
        if self.guesses and may_help:
            tree, held = prune(tree, root, evidence, examples)
            revise(tree, root, evidence, examples, held)
        return replace(written(tree), steered=result.steered, reasoning_content=reply.get("reasoning_content", ""))

    def _answer(
        self, body: Json, view: PartialView | None, chunk: Span, evidence: Evidence, most_loops: int
    ) -> Flow[tuple[Json, Result]]:
        """A finished reply and its record. A list that loops is bounded in the body's schema, and asked for again."""
        reply = yield from self._generate(body, view)
        try:
            return reply, result_of(reply, source_offset=chunk[0])
        except TruncatedError as error:
            if not (most_loops and bound_loop(error.text, body["sampling_params"]["json_schema"], evidence)):
                raise
        return (yield from self._answer(body, view, chunk, evidence, most_loops - 1))

    def _look_again(self, name: str, first: Any, chunk: Span, evidence: Evidence) -> Flow[Tree]:
        root = self.spelling.root
        schema = second_look.schema_of_one(self.spelling.request_schema(evidence, dates_as_quotes=True), name)
        if schema is None:
            return first
        messages = self.prompt.messages(evidence.text + second_look.question(name, root.inner(name)))
        tree = yield from self._ask_again(messages, schema, chunk, evidence)
        second = tree.get(name) if isinstance(tree, dict) else None
        return second_look.better(first, second, root.inner(name)) if isinstance(second, Leaf) else first

    def _mend_dates(self, tree: Tree, messages: list[Json], chunk: Span, evidence: Evidence) -> Flow[None]:
        if invented := second_look.invented_dates(tree, self.spelling.root, evidence):
            schema = self.spelling.request_schema(evidence, dates_as_quotes=True)
            if second := (yield from self._ask_again(messages, schema, chunk, evidence)):
                second_look.replace_dates(invented, second)

    def _ask_again(self, messages: list[Json], schema: Json, chunk: Span, evidence: Evidence) -> Flow[Tree | None]:
        try:
            reply = yield from self.api.generate(self._body(messages, schema, evidence))
            tree = tree_of(result_of(reply, source_offset=chunk[0]), chunk)
        except _NO_SECOND_ANSWER:
            return None
        odds = Odds(reply, self.request["sampling_params"])
        weigh(tree, self.spelling.root, odds, None, None, is_tuned=self.is_tuned)
        self.spelling.convert(tree, evidence)
        return tree

    def _body(self, messages: list[Json], schema: Json, evidence: Evidence) -> Json:
        parameters = {**self.request["sampling_params"], "json_schema": schema}
        source = {"source": evidence.text} if self.spelling.schema.is_verbatim else {}
        return {**self.request, "messages": messages, "sampling_params": parameters, "return_fields": True, **source}

    def _generate(self, body: Json, view: PartialView | None) -> Flow[Any]:
        if view is None:
            return (yield from self.api.generate(body))
        view.restart()
        yield from self.api.generate_stream(body, view.update)
        return view.reply
