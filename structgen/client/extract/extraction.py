"""Turning one document into one record, as a flow: split, ask, merge, validate, retry."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from structgen.client.errors import (
    ClientError,
    InputError,
    InvalidOutputError,
    NoRoomError,
    RequestError,
    TruncatedError,
)
from structgen.client.extract.asking import Asking
from structgen.client.extract.convert.locales import checked_locale
from structgen.client.extract.documents import Document, as_document
from structgen.client.extract.evidence import Evidence
from structgen.client.extract.examples import Example, Examples
from structgen.client.extract.guessing import bias_against_null, guesses, leanings
from structgen.client.extract.merging import merge
from structgen.client.extract.pages import chunks_and_gaps, gaps, located, read_gap
from structgen.client.extract.parts import OnProgress, Outcome, Parts
from structgen.client.extract.prompt import Prompt
from structgen.client.extract.result import ChunkError, Result
from structgen.client.extract.schemas import Schema
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.splitting import Span, split, trimmed
from structgen.client.extract.thinking import ThinkingOptions
from structgen.client.extract.tree import tree_of, written
from structgen.client.extract.tuned import TunedPrompt, check_fit, served_tuning
from structgen.client.http.protocol import Api, Json
from structgen.client.http.side_by_side import Lanes
from structgen.client.http.steps import Flow
from structgen.tuning import Tuning

_OUTPUT_ROOM_TOKENS = 1024  # Kept free for the output where no max_new_tokens is given; at most half of what is left.
_TEMPLATE_TOKENS = 64  # More than a chat template spends on one message.
_DEMONSTRATION_CONTEXT = 2048  # In a shorter context, the demonstrations would leave too little for the document.
_OWN_PARAMETERS = ("json_schema", "regex", "ebnf", "structural_tag", "n")


class ExtractOptions(TypedDict, total=False):
    """The options of `extract` and `extract_many`."""

    instructions: str  # Added to the prompt.
    examples: Iterable[tuple[str, Any]]  # Worked examples: a text and its record.
    shots: int | None  # Show only this many of the examples: those that are most like each document.
    locale: str | None  # Such as en-GB. It settles whether the day is first, and the decimal mark.
    sampling_params: Mapping[str, Any]  # As for /generate. The temperature defaults to 0.
    validation_retries: int  # How often the model may correct a record that a validator refused.
    chunk_tokens: int | None  # Split documents longer than this, even where the context has room.
    lora_path: str | None  # The name of an adapter that the server has loaded.
    chat_template_kwargs: Mapping[str, Any] | None  # Such as {"enable_thinking": True}.
    thinking_token_budget: int | None  # Let the model think first, for at most this many tokens.


class _MistranslatedError(Exception):
    """The rewritten schema was refused, or gave a record that the caller's schema does not allow."""


@dataclass(frozen=True)
class _Reading:
    """One call's document, and how its chunks are to be read."""

    document: Document
    spans: list[Span]
    lanes: Lanes
    stream: bool
    on_progress: OnProgress | None


class Extraction:
    """One schema and prompt, applied to any number of documents."""

    def __init__(
        self,
        api: Api,
        schema: Any,
        *,
        instructions: str = "",
        examples: Iterable[tuple[str, Any]] = (),
        shots: int | None = None,
        locale: str | None = None,
        sampling_params: Mapping[str, Any] | None = None,
        validation_retries: int = 2,
        chunk_tokens: int | None = None,
        lora_path: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        thinking_token_budget: int | None = None,
        max_chunks: int | None = None,
    ) -> None:
        given = {name: value for name, value in (sampling_params or {}).items() if value is not None}
        for name in _OWN_PARAMETERS:
            if name in given:
                raise InputError(f"sampling_params.{name} cannot be set: an extraction gives one record of its schema")
        if validation_retries < 0:
            raise InputError(f"validation_retries must be 0 or more, got {validation_retries}")
        if chunk_tokens is not None and chunk_tokens < 1:
            raise InputError(f"chunk_tokens must be 1 or more, got {chunk_tokens}")
        self._thinking = ThinkingOptions(chat_template_kwargs, thinking_token_budget, given)
        self._api = api
        self._schema = Schema(schema)
        self._spelling = Spelling(self._schema, checked_locale(locale), extra_keys=bool(given.get("extra_keys")))
        self._instructions = instructions
        self._examples = Examples(examples, shots, self._schema, self._spelling)
        self._sampling_params = {"temperature": 0, **given, **self._thinking.parameters}
        self._validation_retries = validation_retries
        self._chunk_tokens = chunk_tokens
        self._lora_path = lora_path
        self._max_chunks = max_chunks
        self._asking: Asking | None = None
        self._prompt_tokens: int | None = None
        self.notices = self._examples.notices  # What the caller should be told, though it stops nothing.

    def attempt(self, document: str | Document, lanes: Lanes, on_progress: OnProgress | None = None) -> Flow[Result]:
        """`run`, with a failure in the result."""
        try:
            return (yield from self.run(document, lanes, on_progress=on_progress))
        except ChunkError as error:
            return replace(error.partial or Result(), error=error)
        except ClientError as error:
            return Result(error=error.with_traceback(None))

    def run(
        self,
        item: str | Document,
        lanes: Lanes,
        images: Sequence[Any] = (),
        *,
        stream: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Flow[Result]:
        """The validated record of a document that `lanes` expect. With `stream`, partial results are emitted too."""

        def in_its_lane() -> Flow[Result]:
            document = as_document(item, images)
            asking = yield from self.prepare()
            spans = yield from chunks_and_gaps(document, self._chunks)
            reading = _Reading(document, spans, lanes, stream, on_progress)
            try:
                return (yield from self._record(asking, reading))
            except _MistranslatedError:
                plain = replace(asking, spelling=Spelling(self._schema, is_plain=True))
                return (yield from self._record(plain, reading))

        return lanes.holding(in_its_lane())

    def prepare(self) -> Flow[Asking]:
        """Find out how to ask this model. The first document does that, unless it has been done."""
        if self._asking is None:
            self._asking = yield from self._fit_to_model()
        return self._asking

    def _fit_to_model(self) -> Flow[Asking]:
        api, spelling, parameters = self._api, self._spelling, self._sampling_params
        request: Json = {"lora_path": self._lora_path} if self._lora_path else {}
        if tuning := served_tuning((yield from api.model_info()), self._lora_path):
            self._thinking.refuse_for_tuned()
            return self._fit_to_tuning(tuning, request | {"sampling_params": parameters})
        request |= self._thinking.request()
        is_guesser = yield from guesses(api, request)
        is_unguided = is_guesser and self._examples.is_empty
        has_room = ((yield from self._context()) or sys.maxsize) >= _DEMONSTRATION_CONTEXT
        demonstrates = is_unguided and has_room and (spelling.has_nulls or spelling.has_lists)
        prompt = Prompt(spelling.schema, self._instructions, hides_long_lists=is_guesser, demonstrates=demonstrates)
        if is_guesser and spelling.has_nulls and (bias := (yield from bias_against_null(api, request))):
            request["sampling_params"] = {"logit_bias": bias, **self._thinking.parameters}
        leaning = (yield from leanings(api, request, spelling.root, prompt)) if is_unguided else {}
        request["sampling_params"] = request.get("sampling_params", {}) | parameters
        return Asking(api, spelling, prompt, request, self._image_prompt(), is_guesser, is_unguided, leaning)

    def _fit_to_tuning(self, tuning: Tuning, request: Json) -> Asking:
        """The adapter's locale and size of chunks hold, unless the caller gave others."""
        check_fit(tuning, self._schema, has_own_prompt=bool(self._instructions.strip()) or not self._examples.is_empty)
        self._chunk_tokens = self._chunk_tokens or tuning.chunk_tokens
        spelling = Spelling(self._schema, self._spelling.locale or tuning.locale)
        prompt = TunedPrompt(self._schema, tuning.prompt)
        return Asking(self._api, spelling, prompt, request, self._image_prompt(), is_tuned=True)

    def _image_prompt(self) -> Prompt:
        return Prompt(self._schema, self._instructions, quotes=False)

    def _record(self, asking: Asking, reading: _Reading) -> Flow[Result]:
        corrections: dict[Span, list[Json]] = {}
        refusal: InvalidOutputError | None = None
        for _ in range(self._validation_retries + 1):
            try:
                parts = yield from self._read_chunks(asking, reading, corrections)
            except RequestError:
                if refusal is None:
                    raise
                break  # The correction does not fit the context, so the refusal stands.
            try:
                return self._validated(self._merged(asking, parts, reading.document))
            except InvalidOutputError as error:
                refusal = error
            corrections = {span: Prompt.correction(part.text, str(refusal)) for span, part in parts.items()}
        assert refusal is not None
        raise refusal

    def _merged(self, asking: Asking, parts: dict[Span, Result], document: Document) -> Result:
        merged = asking.spelling.finish(merge(parts, asking.spelling.schema, document.text))
        if not asking.spelling.is_plain and asking.spelling.finished.errors(merged.value):
            raise _MistranslatedError
        thoughts = "\n\n".join(filter(None, (part.reasoning_content for part in parts.values())))
        return replace(located(merged, document), reasoning_content=thoughts)

    def _validated(self, merged: Result) -> Result:
        return replace(merged, value=self._schema.parse(merged.text))

    def _read_chunks(
        self, asking: Asking, reading: _Reading, corrections: dict[Span, list[Json]]
    ) -> Flow[dict[Span, Result]]:
        document, lacking = reading.document, gaps(reading.document)
        parts = Parts(reading.spans, document.text, reading.on_progress, stream=reading.stream)

        def read(span: Span) -> Flow[tuple[Span, Outcome]]:
            if parts.hopeless:
                return span, parts.hopeless
            correction, view = corrections.get(span, []), parts.views.get(span)
            try:
                if span in lacking:
                    return span, (yield from read_gap(asking, document, lacking[span], correction, view))
                examples = yield from self._examples_for(document.text[slice(*span)])
                return span, (yield from asking.read(document, span, examples, correction, view))
            except ClientError as error:
                if isinstance(error, RequestError) and error.kind and not asking.spelling.is_plain:
                    raise _MistranslatedError from None  # An error should point into the schema as the caller wrote it.
                return span, error

        yield from reading.lanes.side_by_side(map(read, reading.spans), parts.add)
        if failures := parts.failures():
            raise self._failure(asking, parts.results(), failures, document)
        return parts.results()

    def _failure(
        self, asking: Asking, parts: dict[Span, Result], failures: dict[Span, ClientError], document: Document
    ) -> ClientError:
        (start, end), first = next(iter(failures.items()))
        cut = _cut_off_parts(asking.spelling, failures, document)
        if not parts:
            if isinstance(first, TruncatedError) and cut:
                merged = asking.spelling.finish(merge(cut, asking.spelling.schema, document.text))
                first.partial = replace(located(merged, document), partial=True)
            return first
        merged = self._merged(asking, parts, document)
        try:
            partial = self._validated(merged)
        except InvalidOutputError:
            partial = replace(merged, partial=True)
        where = f"first characters {start}-{end}" if start < end else "first"  # A gap's error names it.
        message = f"{len(failures)} of {len(parts) + len(failures)} chunks failed, {where}: {first}"
        return ChunkError(message, failures=failures, partial=partial)

    def _examples_for(self, text: str) -> Flow[Sequence[Example]]:
        """The fixed examples, or as many of the nearest as fit beside the text and the output."""
        nearest, context = self._examples.nearest(text), (yield from self._context())
        while nearest and context is not None:
            messages = self._messages(text, nearest)
            room = context - self._output_room(context // 2)
            if _most_tokens(messages) <= room or (yield from self._count(messages)) <= room:
                break
            del nearest[0]
        return nearest or self._examples.fixed

    def _messages(self, text: str, examples: Sequence[Example] = ()) -> list[Json]:
        assert self._asking is not None
        return self._asking.prompt.messages(text, examples or self._examples.fixed)

    def _context(self) -> Flow[int | None]:
        """Less what opens or closes a thought, which a count of the messages alone may leave out."""
        info = yield from self._api.model_info()
        context = info.get("max_model_len")
        return context and context - _TEMPLATE_TOKENS * bool(info.get("has_thinking"))

    def _count(self, messages: list[Json]) -> Flow[int]:
        return (yield from self._api.count_tokens(messages, **self._thinking.fields))

    def _chunks(self, document: Document) -> Flow[list[Span]]:
        whole = [trimmed(document.text, 0, len(document.text))]
        if document.images:
            return whole  # The server refuses it if it is too long.
        context = yield from self._context()
        size = len(document.text.encode())
        if size <= self._chunk_limit(context, _most_tokens(self._messages(""))):
            return whole
        if self._prompt_tokens is None:
            self._prompt_tokens = yield from self._count(self._messages(""))
        limit = self._chunk_limit(context, self._prompt_tokens)
        if limit < 1:
            raise NoRoomError(
                f"the instructions, schema and examples take {self._prompt_tokens} tokens, which with the output "
                f"leaves no room for a document in the context of {context}"
                + ("; set shots (--shots) to show only the nearest examples" if self._examples.fixed else "")
            )
        return (
            whole if size <= limit else (yield from split(document.text, limit, self._count_tokens, self._max_chunks))
        )

    def _chunk_limit(self, context: int | None, prompt_tokens: int) -> int:
        limit = self._chunk_tokens or sys.maxsize
        if context is None:
            return limit
        room = context - prompt_tokens
        return min(limit, room - self._output_room(room))

    def _output_room(self, room: int) -> int:
        output = self._sampling_params.get("max_new_tokens")
        return output if isinstance(output, int) else min(_OUTPUT_ROOM_TOKENS + self._thinking.budget, room // 2)

    def _count_tokens(self, text: str) -> Flow[int]:
        return (yield from self._count(self._messages(text))) - (self._prompt_tokens or 0)


def _cut_off_parts(spelling: Spelling, failures: dict[Span, ClientError], document: Document) -> dict[Span, Result]:
    """Convert the finished values of each chunk that was cut off, in its error, and give them for merging."""
    parts = {}
    for span, error in failures.items():
        if isinstance(error, TruncatedError) and error.partial:
            tree = tree_of(error.partial, span)
            spelling.convert(tree, Evidence(document.text[slice(*span)], spelling.locale, document))
            parts[span] = written(tree)
            error.partial = replace(spelling.finish(parts[span]), partial=True)
    return parts


def _most_tokens(messages: list[Json]) -> int:
    """A token is at least a byte, so most prompts are known to fit without being counted."""
    return sum(len(message["content"].encode()) + _TEMPLATE_TOKENS for message in messages)
