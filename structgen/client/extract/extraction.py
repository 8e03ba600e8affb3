"""Turning one document into one record, as a flow: prompt, split, generate, merge, validate, retry."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from structgen.client.errors import (
    AuthenticationError,
    ClientError,
    InputError,
    InvalidOutputError,
    RequestError,
    UnreachableError,
)
from structgen.client.extract.documents import Document, as_document
from structgen.client.extract.merging import merge
from structgen.client.extract.prompt import IMAGE_TEXT, Prompt
from structgen.client.extract.replies import PartialView, result_of
from structgen.client.extract.result import ChunkError, Result
from structgen.client.extract.schemas import Schema
from structgen.client.extract.splitting import Span, split, trimmed
from structgen.client.http.protocol import Api, Json
from structgen.client.http.steps import Flow

_OUTPUT_ROOM_TOKENS = 1024  # Kept free for the output where no max_new_tokens is given; at most half of what is left.
_TEMPLATE_TOKENS = 64  # More than a chat template spends on one message.
_OWN_PARAMETERS = ("json_schema", "regex", "ebnf", "structural_tag", "n")


class ExtractOptions(TypedDict, total=False):
    """The options of `extract` and `extract_many`."""

    instructions: str  # Added to the prompt.
    examples: Iterable[tuple[str, Any]]  # Worked examples: a text and its record.
    sampling_params: Mapping[str, Any]  # As for /generate. The temperature defaults to 0.
    validation_retries: int  # How often the model may correct a record that a validator refused.
    chunk_tokens: int | None  # Split documents longer than this, even where the context has room.
    lora_path: str | None  # The name of an adapter that the server has loaded.


class Extraction:
    """One schema and prompt, applied to any number of documents."""

    def __init__(
        self,
        api: Api,
        schema: Any,
        *,
        instructions: str = "",
        examples: Iterable[tuple[str, Any]] = (),
        sampling_params: Mapping[str, Any] | None = None,
        validation_retries: int = 2,
        chunk_tokens: int | None = None,
        lora_path: str | None = None,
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
        self._api = api
        self._schema = Schema(schema)
        self._prompt = Prompt(self._schema, instructions, examples)
        self._sampling_params = {"temperature": 0, **given, "json_schema": self._schema.json}
        self._validation_retries = validation_retries
        self._chunk_tokens = chunk_tokens
        self._lora_path = lora_path
        self._max_chunks = max_chunks
        self._prompt_tokens: int | None = None

    def attempt(self, document: str | Document) -> Flow[Result]:
        """`run`, with a failure in the result."""
        try:
            return (yield from self.run(document))
        except ChunkError as error:
            return replace(error.partial or Result(), error=error)
        except ClientError as error:
            return Result(error=error.with_traceback(None))

    def run(self, item: str | Document, images: Sequence[Any] = (), *, stream: bool = False) -> Flow[Result]:
        """The validated record of a document. With `stream`, partial results are emitted on the way."""
        document = as_document(item, images)
        spans = yield from self._chunks(document)
        corrections: dict[Span, list[Json]] = {}
        refusal: InvalidOutputError | None = None
        for _ in range(self._validation_retries + 1):
            try:
                parts = yield from self._read_chunks(document, spans, corrections, stream)
            except RequestError:
                if refusal is None:
                    raise
                break  # The correction does not fit the context, so the refusal stands.
            try:
                return self._validated(parts, document)
            except InvalidOutputError as error:
                refusal = error
            corrections = {span: self._prompt.correction(part.text, str(refusal)) for span, part in parts.items()}
        assert refusal is not None
        raise refusal

    def _validated(self, parts: dict[Span, Result], document: Document) -> Result:
        merged = merge(parts, self._schema, document.text)
        return replace(merged, value=self._schema.parse(merged.text))

    def _read_chunks(
        self, document: Document, spans: list[Span], corrections: dict[Span, list[Json]], stream: bool
    ) -> Flow[dict[Span, Result]]:
        parts: dict[Span, Result] = {}
        failures: dict[Span, ClientError] = {}
        for index, span in enumerate(spans):
            body = self._body(document, span, corrections.get(span, []))
            try:
                if stream:
                    view = PartialView(parts, span, document.text)
                    yield from self._api.generate_stream(body, view.update)
                    reply = view.reply
                else:
                    reply = yield from self._api.generate(body)
                parts[span] = result_of(reply, source_offset=span[0])
            except (UnreachableError, AuthenticationError) as error:
                failures |= dict.fromkeys(spans[index:], error)  # The rest would fare no better.
                break
            except ClientError as error:
                failures[span] = error
        if failures:
            raise self._failure(parts, failures, document)
        return parts

    def _failure(self, parts: dict[Span, Result], failures: dict[Span, ClientError], document: Document) -> ClientError:
        (start, end), first = next(iter(failures.items()))
        if not parts:
            return first
        try:
            partial = self._validated(parts, document)
        except InvalidOutputError:
            partial = replace(merge(parts, self._schema, document.text), partial=True)
        message = (
            f"{len(failures)} of {len(parts) + len(failures)} chunks failed, first characters {start}-{end}: {first}"
        )
        return ChunkError(message, failures=failures, partial=partial)

    def _body(self, document: Document, span: Span, correction: list[Json]) -> Json:
        text = document.text[slice(*span)]
        body = {
            "messages": [*self._messages(text or IMAGE_TEXT), *correction],
            "sampling_params": self._sampling_params,
            "return_fields": True,
        }
        optional = {
            "source": text if self._schema.is_verbatim else None,
            "image_data": list(document.images) or None,
            "lora_path": self._lora_path,
        }
        return body | {name: value for name, value in optional.items() if value is not None}

    def _messages(self, text: str) -> list[Json]:
        # Models read composed accents best, but a verbatim value must be spelt as its source is.
        return self._prompt.messages(text if self._schema.is_verbatim else unicodedata.normalize("NFC", text))

    def _chunks(self, document: Document) -> Flow[list[Span]]:
        whole = [trimmed(document.text, 0, len(document.text))]
        if document.images:
            return whole  # The server refuses it if it is too long.
        context = (yield from self._api.model_info()).get("max_model_len")
        # A token is at least a byte, so most documents are known to fit without being counted.
        prompt_bound = sum(len(message["content"].encode()) + _TEMPLATE_TOKENS for message in self._messages(""))
        size = len(document.text.encode())
        if size <= self._chunk_limit(context, prompt_bound):
            return whole
        if self._prompt_tokens is None:
            self._prompt_tokens = yield from self._api.count_tokens(self._messages(""))
        limit = self._chunk_limit(context, self._prompt_tokens)
        if limit < 1:
            raise InputError(
                f"the instructions, schema and examples take {self._prompt_tokens} tokens, which with the output "
                f"leaves no room for a document in the context of {context}"
            )
        return (
            whole if size <= limit else (yield from split(document.text, limit, self._count_tokens, self._max_chunks))
        )

    def _chunk_limit(self, context: int | None, prompt_tokens: int) -> int:
        limit = self._chunk_tokens or sys.maxsize
        if context is None:
            return limit
        room = context - prompt_tokens
        output = self._sampling_params.get("max_new_tokens")
        return min(limit, room - (output if isinstance(output, int) else min(_OUTPUT_ROOM_TOKENS, room // 2)))

    def _count_tokens(self, text: str) -> Flow[int]:
        return (yield from self._api.count_tokens(self._messages(text))) - (self._prompt_tokens or 0)
