"""A passage as the tokens that extraction would meet, with the mask at each place where the model has a choice."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from structgen.client import exact_json
from structgen.client.extract.schemas import Schema
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.splitting import Span, split
from structgen.client.extract.tuned import TunedPrompt
from structgen.client.http.protocol import Json
from structgen.client.http.steps import Flow
from structgen.engine.errors import RequestError
from structgen.engine.intake.prompts import PromptEncoder
from structgen.engine.wire.requests import ChatOptions, Message
from structgen.training.answers import mended, written
from structgen.training.passages import Passage
from structgen_grammars import Grammar, GrammarCompiler, GrammarError, Matcher

# Many templates put in a long system message of their own where there is none.
_OPENINGS: tuple[list[Json], ...] = ([], [{"role": "system", "content": "Extract."}])
_LOOKAHEAD_BYTES = 128  # Enough of the answer for the tokenizer to settle on its next token.
_MOST_MENDS = 200
_ANY_LENGTH = 1 << 20  # A budget of tokens that never binds.


@dataclass
class Lesson:
    """Token `choices[i]` is to be chosen from `masks[i]`. Nothing follows the last choice."""

    tokens: list[int]
    choices: list[int] = field(default_factory=list)
    masks: list[NDArray[np.int32]] = field(default_factory=list)
    answer_tokens: int = 0
    given_up: list[str] = field(default_factory=list)  # The pointers of the values that the grammar refused.

    def within(self, context: int) -> Lesson:
        """As much of it as a model of this context can write."""
        choices = self.choices[: bisect_left(self.choices, context)]
        tokens = self.tokens[: max(choices, default=-1) + 1]
        return replace(self, tokens=tokens, choices=choices, masks=self.masks[: len(choices)])


class Teacher:
    """Makes lessons for one schema and tokenizer. Raises GrammarError for a schema that cannot be enforced."""

    def __init__(self, schema: Schema, locale: str | None, encoder: PromptEncoder, compiler: GrammarCompiler) -> None:
        self._encoder = encoder
        self._compiler = compiler
        self._vocabulary = compiler.vocabulary
        self.spelling = Spelling(schema, locale)
        try:
            compiler.json_schema(self.spelling.request_schema(Passage("", None, "").evidence(self.spelling)))
        except GrammarError:  # Extraction then asks for the caller's own schema too.
            compiler.json_schema(schema.json)
            self.spelling = Spelling(schema, is_plain=True)
        self.opening = min(_OPENINGS, key=self._length_with)
        self._prompt = TunedPrompt(schema, self.opening)
        self.prompt_tokens = len(self._encode(self._prompt.messages("")))

    def chunks(self, text: str, chunk_tokens: int) -> list[Span]:
        """Where extraction will cut a document."""

        def count(piece: str) -> Flow[int]:
            yield from ()  # A server's client would send a request here.
            return len(self._encode(self._prompt.messages(piece))) - self.prompt_tokens

        try:
            next(split(text, chunk_tokens, count))
        except StopIteration as end:
            return end.value
        raise AssertionError("counting takes no step")

    def lesson(self, passage: Passage) -> Lesson:
        """Where the grammar refuses a value, one that it allows stands in. Raises GrammarError if none is found."""
        evidence = passage.evidence(self.spelling)
        grammar = self._compiler.json_schema(self.spelling.request_schema(evidence))
        answer, given_up = self.spelling.spell(passage.answer, evidence), list[str]()
        for _ in range(_MOST_MENDS):
            text, untaught = written(answer)
            tokens, choices, is_whole = self._walk(grammar.matcher(passage.text), text, untaught)
            if is_whole:
                prompt = self._encode(self._prompt.messages(passage.text))
                needed, places = tokens[: max(choices, default=-1) + 1], [len(prompt) + index for index in choices]
                return Lesson(prompt + needed, places, list(choices.values()), len(tokens), given_up)
            answer, pointer = mended(answer, self._completed(grammar, passage.text, tokens))
            given_up += [] if pointer is None else [pointer]
        raise GrammarError(f"more than {_MOST_MENDS} of its values cannot be written")

    def _walk(
        self, matcher: Matcher, text: bytes, untaught: list[Span]
    ) -> tuple[list[int], dict[int, NDArray[np.int32]], bool]:
        """The tokens of as much of a text as the grammar takes, the mask at each choice, and whether that is all."""
        tokens: list[int] = []
        choices: dict[int, NDArray[np.int32]] = {}
        start = 0
        while not matcher.is_finished():
            mask = np.empty(matcher.num_words, dtype=np.int32)
            matcher.fill_mask(mask)  # Inside forced text it allows one token, so the spelling is the engine's.
            token = self._next_token(mask, text[start : start + _LOOKAHEAD_BYTES])
            if token is None or not matcher.accept(token):
                return tokens, choices, False
            end = start + len(self._vocabulary.text_bytes[token])
            is_choice = np.bitwise_count(mask.view(np.uint32)).sum() > 1
            if is_choice and not any(first < max(end, start + 1) and start < last for first, last in untaught):
                choices[len(tokens)] = mask
            tokens.append(token)
            start = end
        return tokens, choices, start == len(text)

    def _next_token(self, mask: NDArray[np.int32], rest: bytes) -> int | None:
        """The tokenizer's own where the mask allows it, and else the longest allowed one that fits."""
        own = self._vocabulary.encode(rest)[0] if rest else self._vocabulary.eos_token_ids[0]
        spellings = self._vocabulary.text_bytes
        if mask[own >> 5] >> (own & 31) & 1 and rest.startswith(spellings[own]):
            return own
        fitting = (t for t in self._vocabulary.tokens_in(mask) if spellings[t] and rest.startswith(spellings[t]))
        return max(fitting, key=lambda token: len(spellings[token]), default=None)

    def _completed(self, grammar: Grammar, source: str, tokens: list[int]) -> Any:
        """A short valid record that begins with these tokens, or with as many of them as lead to one."""
        matcher, taken = grammar.budget_matcher(_ANY_LENGTH, source), []
        for token in tokens:
            if not matcher.accept(token):
                break
            taken.append(token)
        text = b"".join(self._vocabulary.text_bytes[token] for token in [*taken, *matcher.ending()])
        return exact_json.loads(text.decode())

    def _length_with(self, opening: list[Json]) -> float:
        try:
            return len(self._encode([*opening, {"role": "user", "content": ""}]))
        except RequestError:
            if not opening:
                raise
            return float("inf")  # The template takes no system message.

    def _encode(self, messages: list[Json]) -> list[int]:
        checked, chat = [Message(**message) for message in messages], ChatOptions(thinks=False)
        return self._encoder.encode_chat(checked, chat, self._encoder.render(checked, chat))
