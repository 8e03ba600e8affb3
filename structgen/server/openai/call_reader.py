"""Reading tool calls out of a model's text as it arrives. The grammar has already made them well formed."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

import regex

from structgen.engine.inflight.holding import WhitespaceRun, unsettled_start
from structgen.server.openai.argument_ends import JsonEnd, StyledEnd
from structgen.server.openai.call_syntax import CallSyntax
from structgen.server.openai.markup import AnyOf, Markup, pattern_of
from structgen.server.openai.pieces import Piece
from structgen_grammars.schema.styles.table import STYLES

# What the output may have besides calls: free text around them, an answer in their place, or nothing.
Beside = Literal["text", "answer", "nothing"]

_SLICE_CHARS = 128  # Each state searches or copies all that is held, so a whole reply is read as a stream would be.
_NAME = r'(?P<name>[^\x00-\x1f"\\<>]{1,256}?)'


class _Patterns(NamedTuple):
    first_head: regex.Pattern[str]
    next_head: regex.Pattern[str]
    tail: regex.Pattern[str]


class CallReader:
    """A state machine. Each `_read_*` state takes what it can from `_held`, and returns the next state or None."""

    def __init__(self, syntax: CallSyntax, functions: Collection[str], beside: Beside) -> None:
        self.num_read = 0
        self.content_spans: deque[tuple[int, int]] = deque()  # Where in the text each piece of content stood.
        self._syntax, self._functions, self._beside = syntax, functions, beside
        self._patterns = _patterns(syntax, beside == "text" and not syntax.channels)
        self._triggers = [syntax.channels.remark_end] if syntax.channels else [one.trigger for one in syntax.starts]
        self._held = ""
        self._run = WhitespaceRun()
        self._pieces: list[Piece] = []
        self._skipped: list[str] = []
        self._styled: list[str] = []  # The arguments so far
        self._end: JsonEnd | StyledEnd = JsonEnd()
        self._has_called = self._has_spoken = False
        self._state: Callable[[], Callable | None] = self._read_first_head
        if syntax.channels or beside == "text":
            self._state = self._read_header if syntax.channels else self._read_text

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
        if self._state == self._read_text:
            is_text = not self._has_called or bool(self._held.strip())
        else:
            is_text = self._state == self._read_first_head and self._beside == "answer" and not self._syntax.channels
        self._give_content(len(self._held) if is_text else 0)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_header(self) -> Callable | None:
        channels = self._syntax.channels
        assert channels
        for header, state in ((channels.answer, self._read_answer), (channels.remark, self._read_text)):
            if self._held.startswith(header):
                self._skip(len(header))
                self._pieces += [Piece("gap", "\n\n")] * self._has_spoken
                return state
            if header.startswith(self._held):
                return None
        return self._read_first_head

    def _read_text(self) -> Callable | None:
        found = [(at, trigger) for trigger in self._triggers if (at := self._held.find(trigger)) >= 0]
        if not found:
            self._give_content(min(unsettled_start(self._held, trigger) for trigger in self._triggers))
            return None
        at, trigger = min(found)
        length = len(self._held[:at].rstrip())
        self._give_content(length)
        self._skip(at - length + len(trigger) * bool(self._syntax.channels))
        return self._read_header if self._syntax.channels else self._read_first_head

    def _read_first_head(self) -> Callable | None:
        return self._read_head(self._patterns.first_head, otherwise=self._read_answer)

    def _read_next_head(self) -> Callable | None:
        return self._read_head(self._patterns.next_head, otherwise=self._read_closing)

    def _read_head(self, pattern: regex.Pattern[str], otherwise: Callable) -> Callable | None:
        found = pattern.match(self._held, partial=True)
        if found and found.partial:
            return None
        if not found or found["name"] not in self._functions:
            return otherwise
        self._pieces.append(Piece("call", found["name"]))
        self._skip(found.start("next"))
        self._has_called = True
        self._end = JsonEnd() if self._syntax.style == "json" else StyledEnd(self._syntax)
        return self._read_arguments

    def _read_arguments(self) -> Callable | None:
        length, is_over = self._end.take(self._held)
        text = self._skip(length)
        if self._syntax.style == "json":
            self._pieces += [Piece("arguments", text)] * bool(text)
        else:
            self._styled.append(text)
            if is_over:
                self._pieces.append(Piece("styled", "".join(self._styled)))
                self._styled.clear()
        return self._read_tail if is_over else None

    def _read_tail(self) -> Callable | None:
        if not (found := self._patterns.tail.match(self._held)):
            return None
        self._skip(found.end())
        return self._read_next_head

    def _read_closing(self) -> Callable | None:
        closing = self._syntax.closing
        if closing and closing.startswith(self._held.lstrip()) and len(self._held.lstrip()) < len(closing):
            return None
        self._skip(self._held.find(closing) + len(closing))
        return self._read_text

    def _read_answer(self) -> None:
        self._give_content(len(self._held))

    def _skip(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        self._skipped.append(text)
        return text

    def _give_content(self, length: int) -> None:
        if length:
            start = self.num_read - len(self._held)
            self.content_spans.append((start, start + length))
            self._pieces.append(Piece("content", self._held[:length], "".join(self._skipped)))
            self._held, self._skipped, self._has_spoken = self._held[length:], [], True


def reads_back(syntax: CallSyntax, function: str) -> bool:
    """Whether the name can be told from what follows it."""
    found = _patterns(syntax, False).first_head.match(syntax.spell([(function, {})]))
    return found is not None and found["name"] == function and (syntax.style == "json" or function == function.strip())


@cache
def _patterns(syntax: CallSyntax, in_text: bool) -> _Patterns:
    """In free text only what follows a trigger is a call, since the grammar holds nothing else to a schema."""
    first: Markup = (syntax.any_opening, syntax.before_name)
    later: Markup = syntax.before_name
    if in_text and syntax.closing:
        first = (AnyOf(syntax.starts), later)
    elif in_text:
        first = later = AnyOf(syntax.starts)
    opens = ""  # A name that no markup follows ends where the arguments begin, and loose markup ends there too.
    if (style := STYLES.get(syntax.style)) and not syntax.after_name:
        opens = r"[ \t\r\n]*<" if style.is_markup else r"\(" if style.is_call else r"\{"
    elif not style and not isinstance(syntax.after_name, str):
        opens = r"\{"
    rest = f"{_NAME}{pattern_of(syntax.after_name)}(?P<next>{opens})"
    separator = r"[ \t\r\n]{0,4}" if (syntax.separator or "").isspace() else pattern_of(syntax.separator or "")
    heads = (pattern_of(first) + rest, separator + pattern_of(later) + rest, pattern_of(syntax.after_arguments))
    return _Patterns(*map(regex.compile, heads))


def _joined(pieces: list[Piece]) -> Iterator[Piece]:
    for kind, group in groupby(pieces, attrgetter("kind")):
        run = list(group)
        if kind == "call" or any(piece.skipped for piece in run[1:]):
            yield from run
        else:
            yield run[0]._replace(text="".join(piece.text for piece in run))
