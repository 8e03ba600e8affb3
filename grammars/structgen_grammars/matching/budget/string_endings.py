"""Ways to finish a JSON string. Each ending includes the closing quote."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator

from structgen_grammars.jsontext.strings import spelt, split_string
from structgen_grammars.matching.budget.characters import finishes, some_of
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Strings
from structgen_grammars.schema.source import Pieces

_BRANCHING = 62  # Characters tried from each class: enough for the letters and digits

_Draft = tuple[str, bytes, Regex]  # A string, the bytes that were added to make it, and what may follow


def free_endings(shape: Strings, inside: bytes, work: Work) -> Iterator[bytes]:
    """A shortest ending of the string that holds `inside` so far, and then ever more others."""
    text, begun = split_string(inside)
    state = _after(shape, text, work)
    starts: Iterable[_Draft] = [(text, b"", state)]
    if begun:
        moves = sorted(work.automata.moves(state), key=lambda move: move[1].shortest)
        starts = ((text + char, rest, to) for chars, to in moves for char, rest in finishes(begun, chars))
    pending, seen = deque([starts]), set(shape.excluded)
    while pending:
        for text, ending, state in pending.popleft():
            work.spend(15)
            if (rest := _example(state, work)) is None:
                continue
            if text + rest not in seen:
                seen.add(text + rest)
                yield ending + spelt(rest) + b'"'
            pending.append(_longer(text, ending, state, work))


def _longer(text: str, ending: bytes, state: Regex, work: Work) -> Iterator[_Draft]:
    for chars, target in work.automata.moves(state):
        yield from ((text + char, ending + spelt(char), target) for char in some_of(chars, _BRANCHING))


def _after(shape: Strings, text: str, work: Work) -> Regex:
    if not shape.patterns and not shape.barred:
        return rx.repeat(rx.ANY_CHAR, max(0, shape.min_length - len(text)), shape.max_length - len(text))
    work.spend(len(text) // 4)
    return work.automata.after_text(strings.language(shape), text)


def _example(state: Regex, work: Work) -> str | None:
    if state.op is Op.REPEAT and state.parts[0].op is Op.CHARS:
        return some_of(state.parts[0].chars, 1)[0] * state.low
    return work.automata.example(state)


def verbatim_endings(shape: Strings, pieces: Pieces, inside: bytes, work: Work) -> Iterator[bytes]:
    """For each place in the source that begins with `inside`, the shortest piece there that has the shape.

    The source is searched as JSON spells it, so an open escape is no special case.
    """
    text, offsets = pieces.spelling
    chunk = 0
    while chunk < len(offsets) - 1 and (start := text.find(inside, offsets[chunk])) >= 0:
        work.spend(2)
        chunk = bisect_left(offsets, start)
        if offsets[chunk] == start:
            if (end := _first_end(shape, pieces, chunk, start + len(inside), work)) is not None:
                yield text[start + len(inside) : end] + b'"'
            chunk += 1


def _first_end(shape: Strings, pieces: Pieces, first: int, least_end: int, work: Work) -> int | None:
    chunks, offsets = pieces.chunks, pieces.spelling[1]
    last = max(first + 1, bisect_left(offsets, least_end))
    piece = "".join(chunks[first:last])
    state = _after(shape, piece, work)
    while state is not rx.NOTHING:
        work.spend(5)
        if state.nullable and piece not in shape.excluded:
            return offsets[last]
        if last >= len(chunks):
            break
        piece, state, last = piece + chunks[last], work.automata.after_text(state, chunks[last]), last + 1
    return None
