"""Sets of strings as regular languages."""

from __future__ import annotations

from functools import cache

from structgen_grammars.regex import charsets
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.schema.ir import formats
from structgen_grammars.schema.ir.shapes import Pattern, Strings

_MANY_PATTERNS = 3


def listed(values: tuple[str, ...]) -> Pattern:
    regex = rx.either(*map(rx.literal, values))
    return Pattern(regex, regex)


def single_spaced(shape: Strings) -> Strings:
    """The strings of the shape that have no whitespace but single spaces, as `"x-verbatim": "words"` gives them."""
    return shape._replace(barred=(*shape.barred, _other_spacing()))


@cache
def _other_spacing() -> Pattern:
    others = "".join(filter(str.isspace, map(chr, range(0x3001)))).replace(" ", "")
    regex = rx.sequence(rx.ANYTHING, rx.either(rx.one_of(charsets.of_text(others)), rx.literal("  ")), rx.ANYTHING)
    return Pattern(regex, regex)


def language(shape: Strings, *, surely: bool = True) -> Regex:
    """The strings that surely fit, or else all that possibly do. `shape.excluded` is not taken out."""
    if not shape.patterns and not shape.barred:
        return rx.with_length(rx.ANYTHING, shape.min_length, shape.max_length)
    wanted = rx.both(*(_written(pattern, shape) if surely else pattern.possibly for pattern in shape.patterns))
    barred = (rx.other_than(pattern.possibly if surely else pattern.surely) for pattern in shape.barred)
    return rx.both(rx.with_length(wanted, shape.min_length, shape.max_length), *barred)


def _written(pattern: Pattern, shape: Strings) -> Regex:
    is_alone = len(shape.patterns) + len(shape.barred) == 1
    return (
        formats.beside_others(pattern.format, shape.max_length) if pattern.format and not is_alone else pattern.surely
    )


def language_of_any_length(shape: Strings, *, surely: bool = True) -> Regex:
    return language(Strings(patterns=shape.patterns, barred=shape.barred), surely=surely)


def in_order(shape: Strings) -> Strings:
    """The strings of the shape in which its unanchored patterns match one after another, which is far simpler."""
    floating = [pattern for pattern in shape.patterns if pattern.surely is pattern.possibly and _floats(pattern.surely)]
    if len(floating) < 2:
        return shape
    regex = rx.sequence(*(pattern.surely for pattern in floating))
    return shape._replace(patterns=(*(p for p in shape.patterns if p not in floating), Pattern(regex, regex)))


def _floats(regex: Regex) -> bool:
    return regex.op is Op.SEQUENCE and regex.parts[:1] == (rx.ANYTHING,) == regex.parts[-1:]


def contains(shape: Strings, text: str, automata: Automata) -> bool:
    """Whether the text fits, leaving aside `shape.excluded`."""

    def matches(pattern: Pattern) -> bool:
        return formats.is_valid(pattern.format, text) if pattern.format else automata.matches(pattern.surely, text)

    fits = shape.min_length <= len(text) <= shape.max_length
    return fits and all(map(matches, shape.patterns)) and not any(map(matches, shape.barred))


def is_empty(shape: Strings, automata: Automata, *, surely: bool = True) -> bool:
    """Whether `language` has no string but excluded ones."""
    if shape.min_length > shape.max_length:
        return True
    if shape.excluded:
        return listing(shape, len(shape.excluded), automata, surely=surely) == []
    if not shape.patterns and not shape.barred:
        return False
    simpler = in_order(shape) if len(shape.patterns) > _MANY_PATTERNS else shape
    if simpler is not shape and not is_empty(simpler, automata, surely=surely):
        return False
    # A length bound multiplies the states, so the answer is first sought without it.
    unbounded = language_of_any_length(shape, surely=surely)
    if automata.is_empty(unbounded):
        return True
    lengths = (unbounded.shortest, unbounded.longest) if unbounded.plain else (len(automata.example(unbounded) or ""),)
    if any(shape.min_length <= length <= shape.max_length for length in lengths):
        return False
    return automata.is_empty(language(shape, surely=surely))


def listing(shape: Strings, limit: int, automata: Automata, *, surely: bool = True) -> list[str] | None:
    """All the strings of `language` that are not excluded, or None if there are more than `limit`."""
    regex = language(shape, surely=surely)
    if rx.is_open_ended(regex):
        return None
    if is_empty(shape._replace(excluded=()), automata, surely=surely):
        return []
    found = automata.strings(regex, limit + len(shape.excluded))
    if found is None:
        return None
    excluded = set(shape.excluded)
    found = [text for text in found if text not in excluded]
    return found if len(found) <= limit else None
