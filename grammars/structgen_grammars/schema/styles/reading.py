"""Reads a styled text back into a JSON value. It shares no logic with the rules or the guard."""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from structgen_grammars.schema.styles.near_json import SpeltFloat, parse_python, read_bare_keys, read_python
from structgen_grammars.schema.styles.table import BLANKS, GAP, KEY, TYPE, Style, pieces
from structgen_grammars.schema.validator import Validator, parse_json

MAX_READINGS = 1_000

_GAP = f"[{BLANKS}]*+"
_Path = tuple[str | int, ...]


class Arguments(NamedTuple):
    value: Any
    end: int  # Where in the text the value ends
    is_valid: bool | None  # None if that cannot be told


@dataclass(frozen=True, eq=False, slots=True)
class _Either:
    """What one text may mean, the likeliest first."""

    options: Sequence[Any]


def read_arguments(
    text: str, style: Style, validator: Validator, start: int = 0, source: str | None = None
) -> Arguments:
    """The value that stands at `start`. Raises ValueError if it is malformed or unfinished, or repeats a key.

    Where the style does not say whether `42` is a number or a string, it is the number unless only the string makes
    the whole value valid. If no reading is valid, the first one is returned.
    """
    try:
        tree, end = _read_tree(text, start, style)
        value, is_valid = _choose(tree, validator, source)
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None
    return Arguments(value, end, is_valid)


def likeliest_reading(text: str, style: Style) -> tuple[Any, bool]:
    """The value that a text is taken for with no schema, and whether it can mean no other."""
    open_places: dict[_Path, _Either] = {}
    return _value(_read_tree(text, 0, style)[0], (), {}, open_places), not open_places


def _read_tree(text: str, at: int, style: Style) -> tuple[Any, int]:
    if not style.is_markup:
        return read_python(text, at) if style.is_call else read_bare_keys(text, at, style)
    members, end = _Elements(text, style).run(at, style.opening)
    return _object(members), end


class _Elements:
    def __init__(self, text: str, style: Style) -> None:
        self._text, self._style = text, style
        key = rf"(?P<key>{'(?!/)' * style.closes_by_name}[^{re.escape(pieces(style.opening)[2][0])}]*+)"
        slots = {KEY: key, TYPE: r"(?P<type>\w+)", GAP: _GAP}
        self._openings = {
            template: re.compile(_GAP + "".join(slots.get(piece) or re.escape(piece) for piece in pieces(template)))
            for template in (style.opening, style.item)
        }

    def run(self, at: int, opening: str) -> tuple[list[tuple[str, Any]], int]:
        """The keys and values of the elements from there on, and where the last one ends."""
        members = []
        while found := self._openings[opening].match(self._text, at):
            key = found.groupdict().get("key", self._style.item_key)
            value, at = self._content(found.end(), found.groupdict().get("type"), self._style.closing.replace(KEY, key))
            for char, escape in reversed(list(self._style.escapes.items())):
                key = key.replace(escape, char)
            members.append((key, value))
        return members, at

    def _content(self, at: int, type_name: str | None, closing: str) -> tuple[Any, int]:
        style = self._style
        kinds = [kind for kind, name in style.types.items() if name == type_name]
        if style.item and kinds in (["array"], ["object"]):
            members, at = self.run(at, style.item if kinds == ["array"] else style.opening)
            return [value for _, value in members] if kinds == ["array"] else _object(members), self._close(at, closing)
        if style.item and not style.types and self._openings[style.opening].match(self._text, at):
            members, at = self.run(at, style.opening)
            if any(key != style.item_key for key, _ in members):
                return _object(members), self._close(at, closing)
            items = [value for _, value in members]
            return items if len(items) > 1 else _Either([items, _object(members)]), self._close(at, closing)
        end = self._text.find(style.terminator, at)
        if end < 0:
            raise ValueError(f"the element whose value begins at character {at} is not closed")
        text = self._text[at:end]
        value = (
            self._unmarked(text) if not style.types else text if kinds == ["string"] else parse_json(text, SpeltFloat)
        )
        return value, self._close(end, closing)

    def _unmarked(self, text: str) -> Any:
        string = text.removeprefix("\n").removesuffix("\n") if self._style.newlines else text
        if self._style.item and not text.strip(BLANKS):
            return _Either([string, [], {}])
        try:
            value = parse_python(text) if self._style.python else parse_json(text, SpeltFloat)
        except (ValueError, RecursionError):
            return string
        is_string = isinstance(value, str) or (self._style.item and isinstance(value, list | dict))
        return string if is_string else _Either([value, string])

    def _close(self, at: int, closing: str) -> int:
        if not (found := re.compile(_GAP + re.escape(closing)).match(self._text, at)):
            raise ValueError(f"{closing!r} is missing at character {at}")
        return found.end()


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(members)) < len(members):
        raise ValueError("a key is repeated")
    return dict(members)


def _choose(tree: Any, validator: Validator, source: str | None) -> tuple[Any, bool | None]:
    """Try first the other meanings of what the validator finds fault with, and then those of all else."""
    pending: deque[frozenset[tuple[_Either, int]]] = deque([frozenset()])
    tried: set[frozenset[tuple[_Either, int]]] = set()
    is_certain = True
    while pending and len(tried) < MAX_READINGS:
        if (reading := pending.popleft()) in tried:
            continue
        tried.add(reading)
        picks, open_places = dict(reading), dict[_Path, _Either]()
        value = _value(tree, (), picks, open_places)
        verdict = validator.verdict(text := json.dumps(value), source)
        if verdict:
            return value, True
        is_certain &= verdict is False
        # The validator takes no subclass of float.
        faults = validator.faults(json.loads(text), source) if open_places and verdict is False else []
        blamed = _blamed(faults, open_places)
        pending.extendleft(_advanced(picks, changed) for changed in reversed(list(blamed)))
        if len(pending) < MAX_READINGS:
            pending.extend(_advanced(picks, {either}) for either in list(open_places.values())[:MAX_READINGS])
        else:
            is_certain = False
    return _value(tree, (), {}, {}), False if is_certain and not pending else None


def _value(tree: Any, path: _Path, picks: dict[_Either, int], open_places: dict[_Path, _Either]) -> Any:
    """One reading. `open_places` gains the places that have a further meaning."""
    if isinstance(tree, _Either):
        if (pick := picks.get(tree, 0)) + 1 < len(tree.options):
            open_places[path] = tree
        tree = tree.options[pick]
    if isinstance(tree, dict):
        return {key: _value(part, (*path, key), picks, open_places) for key, part in tree.items()}
    if isinstance(tree, list):
        return [_value(part, (*path, index), picks, open_places) for index, part in enumerate(tree)]
    return tree


def _advanced(picks: dict[_Either, int], changed: set[_Either]) -> frozenset[tuple[_Either, int]]:
    return frozenset((picks | {either: picks.get(either, 0) + 1 for either in changed}).items())


def _blamed(faults: Sequence[Any], open_places: dict[_Path, _Either]) -> Iterator[set[_Either]]:
    """Sets of places to read otherwise: one for the plain faults, and one for each branch of a union around some."""
    plain, branches = set(), []
    around = {path[:length] for path in open_places for length in range(len(path))}
    for fault in faults:
        path = tuple(fault.instance_path)
        if path in around and (context := getattr(fault.kind, "context", None)):
            branches += context
        elif known := [path[:length] for length in range(len(path) + 1) if path[:length] in open_places]:
            plain.add(open_places[known[-1]])
    if plain:
        yield plain
    for branch in branches:
        yield from _blamed(branch, open_places)
