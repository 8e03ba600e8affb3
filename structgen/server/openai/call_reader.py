"""Reading tool calls out of a model's text as it arrives. The grammar has already made them well formed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Literal

from structgen.server.openai.call_syntax import CallSyntax
from structgen.server.openai.pieces import Piece, WhitespaceRun, unsettled_start
from structgen_grammars.jsontext.lexer import START, Lexer, one_byte_each

_SLICE_CHARS = 128  # Each state searches or copies all that is held, so a whole reply is read as a stream would be.


class CallReader:
    """A state machine. Each `_read_*` state takes what it can from `_held`, and returns the next state or None."""

    def __init__(self, syntax: CallSyntax, functions: Iterable[str], *, among_text: bool) -> None:
        """Calls may come `among_text`. Otherwise the output is either calls or an answer, and its start tells which."""
        self.num_read = 0
        self.content_spans: deque[tuple[int, int]] = deque()  # Where in the text each piece of content stood.
        self._syntax = syntax
        self._heads = {syntax.head(function): function for function in functions}
        self._among_text = among_text
        self._held = ""
        self._run = WhitespaceRun()
        self._pieces: list[Piece] = []
        self._has_called = False
        self._lexer, self._depth = START, 0  # How far the arguments have been read, and how many objects are open
        self._state: Callable[[], Callable | None] = self._read_start

    @property
    def num_held(self) -> int:
        """How many of the last characters have not been placed yet."""
        return len(self._held) + self._run.length

    def push(self, text: str) -> list[Piece]:
        """The pieces that are now certain."""
        for start in range(0, len(text), _SLICE_CHARS):
            part = text[start : start + _SLICE_CHARS]
            self.num_read += len(part)
            if (passed := self._run.passed(part, self._held) if self._state == self._read_text else part) is not None:
                self._held += passed
                while state := self._state():
                    self._state = state
        pieces, self._pieces = self._pieces, []
        return list(_joined(pieces))

    def flush(self) -> list[Piece]:
        """Text that was held back in case it became a call. The markup of a call that was cut short is dropped."""
        self._held += self._run.rest()
        if self._has_called:
            is_text = self._state == self._read_text and bool(self._held.strip())
        else:
            is_text = self._state != self._read_first_head or not self._among_text
        self._give("content", len(self._held) if is_text else 0)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_start(self) -> Callable | None:
        lead = self._syntax.lead
        if len(self._held) < len(lead) and lead.startswith(self._held):
            return None
        self._held = self._held.removeprefix(lead)
        return self._read_text if self._among_text else self._read_first_head

    def _read_text(self) -> Callable | None:
        text, trigger, rest = self._held.partition(self._syntax.trigger)
        if not trigger:
            self._give("content", unsettled_start(text, self._syntax.trigger))
            return None
        self._give("content", len(text.rstrip()))
        self._held = trigger + rest
        return self._read_first_head

    def _read_first_head(self) -> Callable | None:
        return self._read_head(self._syntax.opening, otherwise=self._read_answer)

    def _read_next_head(self) -> Callable | None:
        return self._read_head(self._syntax.separator, otherwise=self._read_closing)

    def _read_head(self, prefix: str, otherwise: Callable) -> Callable | None:
        for head, function in self._heads.items():
            if self._held.startswith(prefix + head):
                self._pieces.append(Piece("call", function))
                self._held, self._has_called = self._held[len(prefix + head) :], True
                return self._read_arguments
        return None if any((prefix + head).startswith(self._held) for head in self._heads) else otherwise

    def _read_arguments(self) -> Callable | None:
        lexemes, after = self._lexer.feed(one_byte_each(self._held))
        self._lexer = Lexer(after.mode)  # Without the string that was begun, which it would copy for each token.
        for lexeme, _, end in lexemes:
            self._depth += (lexeme == b"{") - (lexeme == b"}")
            if lexeme == b"}" and self._depth == 0:
                self._give("arguments", end)
                self._lexer = START  # It has run on into the markup after the arguments.
                return self._read_tail
        self._give("arguments", len(self._held))
        return None

    def _read_tail(self) -> Callable | None:
        length = len(self._syntax.after_arguments)
        if len(self._held) < length:
            return None
        self._held = self._held[length:]
        return self._read_next_head

    def _read_closing(self) -> Callable | None:
        self._held = self._held.removeprefix(self._syntax.closing)
        return self._read_text

    def _read_answer(self) -> None:
        self._give("content", len(self._held))

    def _give(self, kind: Literal["content", "arguments"], length: int) -> None:
        if length:
            if kind == "content":
                start = self.num_read - len(self._held)
                self.content_spans.append((start, start + length))
            self._pieces.append(Piece(kind, self._held[:length]))
            self._held = self._held[length:]


def _joined(pieces: list[Piece]) -> Iterator[Piece]:
    for kind, run in groupby(pieces, attrgetter("kind")):
        texts = [piece.text for piece in run]
        yield from (Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)]))
