"""Putting the words of a page in reading order.

A PDF draws its text in any order. Prose in columns is drawn column by column, and that order is kept. On any other
page the lines go from top to bottom, and all that stands at one height is one row, with a tab between its cells.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

# All are in heights of a line.
_CELL_GAP = 1.2
_PARAGRAPH_GAP = 0.7
_PROSE_LENGTH = 12
_SAME_LINE = 0.5  # How far two things on one line overlap, at least.
_SAME_ROW = 0.8  # And two cells that were set as one row.


@dataclass(slots=True)
class Area:
    """A rectangle, on a page that is turned so that its text is upright. `top` is less than `bottom`."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def height(self) -> float:
        return max(self.bottom - self.top, 0.01)

    def overlap(self, other: Area) -> float:
        """The share of the lower one's height that lies beside the other."""
        return (min(self.bottom, other.bottom) - max(self.top, other.top)) / min(self.height, other.height)

    def gap(self, other: Area) -> float:
        """The space between two that stand side by side, in heights."""
        return max(other.left - self.right, self.left - other.right) / max(self.height, other.height)


@dataclass(slots=True)
class Word(Area):
    text: str
    boxes: list[int]  # Four numbers for each character.


T = TypeVar("T", bound=Area)


class _Group(Area, Generic[T]):
    def __init__(self, parts: list[T]) -> None:
        self.parts = parts
        self.left, self.right = min(part.left for part in parts), max(part.right for part in parts)
        usual = sorted(parts, key=lambda part: part.height)[len(parts) // 2]  # Not a large initial, nor a footnote.
        self.top, self.bottom = usual.top, usual.bottom


_Cell = _Group[Word]
_Row = _Group[_Cell]


def in_reading_order(words: list[Word]) -> Iterator[tuple[str, Word]]:
    """Words in the order of drawing become those in the order of reading, each with the white space before it."""
    lines = _runs(_runs(words, _CELL_GAP))
    if not _has_columns(lines):
        level = _runs(sorted(lines, key=lambda line: line.top + line.bottom))
        lines = [_row([cell for line in group.parts for cell in line.parts]) for group in level]
    for above, line in zip([None, *lines], lines, strict=False):
        is_next = above and above.top < line.top < above.bottom + _PARAGRAPH_GAP * line.height
        space = "\n" if is_next else "\n\n"
        for before, cell in zip([None, *line.parts], line.parts, strict=False):
            if before:
                space = "\t" if before.gap(cell) > _CELL_GAP else " "
            for word in cell.parts:
                yield space, word
                space = " "


def _runs(areas: Iterable[T], most_gap: float = float("inf")) -> list[_Group[T]]:
    """Group those that follow one another on one line."""
    runs: list[list[T]] = []
    for area in areas:
        if runs and runs[-1][-1].overlap(area) > _SAME_LINE and runs[-1][-1].gap(area) <= most_gap:
            runs[-1].append(area)
        else:
            runs.append([area])
    return [_Group(run) for run in runs]


def _has_columns(lines: list[_Row]) -> bool:
    """Whether the lines that stand side by side, though drawn apart, are mostly not the cells of one row."""
    votes = 0
    for first, second in pairwise(sorted(lines, key=lambda line: line.top)):
        if first.overlap(second) > 1 - _SAME_ROW and first.gap(second) > 0:
            is_row = first.overlap(second) > _SAME_ROW and not (_is_prose(first) and _is_prose(second))
            votes += -1 if is_row else 1
    return votes > 1


def _is_prose(line: _Row) -> bool:
    """Whether a cell of it is long: to the side or, as Japanese may be written, downwards."""
    shapes = ((cell.right - cell.left) / cell.height for cell in line.parts)
    return any(not 1 / _PROSE_LENGTH < shape < _PROSE_LENGTH for shape in shapes)


def _row(cells: list[_Cell]) -> _Row:
    directions = [unicodedata.bidirectional(word.text[0]) for cell in cells for word in cell.parts]
    is_right_to_left = directions.count("R") + directions.count("AL") > directions.count("L")
    return _Group(sorted(cells, key=lambda cell: cell.left, reverse=is_right_to_left))
