"""Works on the tree of a regex, grammar or tag, with no mask: draws a text from it, and tells whether one derives."""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from structgen_grammars.check.draft import own_source
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.tree import Chars, Choice, Node, Repeat, Sequence, Text, shortest_lengths
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.validator import Validator
from structgen_grammars.syntax.nodes import FreeText, GrammarRule, Json, Language

_MOST_STEPS = 200_000
_ROOMY_STEPS = 60  # A drawn text has what is optional until so many nodes have been spelt.

_Item = tuple[Node, int, int]  # A node, how many of its parts are matched, and where it began.


class UndecidedError(Exception):
    """The tree has a part that only a matcher can read, or it takes too many steps."""


def draw_text(root: Node, rng: random.Random, value_of: Callable[[Json], str]) -> str:
    """A short text that the tree is likely to admit."""
    lengths, pending = shortest_lengths(root), [root]
    pieces: list[str] = []
    for step in range(_MOST_STEPS):
        if not pending:
            return "".join(pieces)
        roomy = step < _ROOMY_STEPS
        match node := pending.pop():
            case Text(value):
                pieces.append(value)
            case Chars(ranges):
                pieces.append(rng.choice([char for char in "abcABC123 " if char in node] or [chr(ranges[0][0])]))
            case Language(example=example):
                pieces.append(example)
            case FreeText():
                pieces.append(rng.choice(["", "Text "]))
            case Json():
                pieces.append(value_of(node))
            case Choice(items):
                shortest = min(lengths[item] for item in items)
                pending.append(rng.choice([item for item in items if roomy or lengths[item] == shortest]))
            case Repeat(item, least, most):
                count = least + roomy * rng.choice([1, 2])
                pending += [item] * (count if most is None else min(count, most))
            case _:
                pending += reversed(node.children())
    raise UndecidedError


def derives(root: Node, text: str) -> bool:
    """Earley's algorithm, with each node as a rule."""
    callers: dict[tuple[Node, int], list[_Item]] = defaultdict(list)
    ends: dict[tuple[Node, int], set[int]] = defaultdict(set)
    pending: list[tuple[_Item, int]] = [((root, 0, 0), 0)]
    seen = set()
    validator = cache(Validator)
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        if len(seen) > _MOST_STEPS:
            raise UndecidedError
        (node, done, start), at = state
        parts, is_whole = _next_parts(node, done)
        for end in _leaf_ends(node, text, at, validator) if not node.children() else [at] * is_whole:
            if end not in ends[node, start]:
                ends[node, start].add(end)
                pending += ((caller, end) for caller in callers[node, start])
        is_endless = isinstance(node, Repeat) and node.most is None and done >= node.least
        advanced = (node, done if is_endless else done + 1, start)
        for part in parts:
            callers[part, at].append(advanced)
            pending += [((part, 0, at), at), *((advanced, end) for end in ends[part, at])]
    return len(text) in ends[root, 0]


def _next_parts(node: Node, done: int) -> tuple[tuple[Node, ...], bool]:
    """The nodes of which one may come next, and whether this one may end."""
    match node:
        case Sequence(items):
            return items[done : done + 1], done == len(items)
        case Repeat(item, least, most):
            return (item,) if most is None or done < most else (), done >= least
        case Choice() | GrammarRule():
            return () if done else node.children(), done > 0
    return (), False


def _leaf_ends(node: Node, text: str, at: int, validator: Callable[[str], Validator]) -> Iterator[int]:
    match node:
        case Text(value):
            yield from [at + len(value)] * text.startswith(value, at)
        case Chars():
            yield from [at + 1] * (at < len(text) and text[at] in node)
        case Language(regex):
            yield from [len(text)] * Automata(Budget()).matches(regex, text[at:])
        case FreeText(excludes):
            barred = (found + len(one) for one in excludes if (found := text.find(one, at)) >= 0)
            yield from range(at, min(barred, default=len(text) + 1))
        case Json(schema_text, style="json"):
            for value in _values_at(text, at):
                if (verdict := validator(schema_text).verdict(value, own_source(value))) is None:
                    raise UndecidedError
                yield from [at + len(value)] * verdict
        case Sequence() | Choice():
            yield from [at] * isinstance(node, Sequence)
        case _:
            raise UndecidedError


def _values_at(text: str, at: int) -> Iterator[str]:
    """Each JSON value that begins here. Only a number can be the start of another."""
    with suppress(ValueError, RecursionError):
        whole = text[at : json.JSONDecoder(parse_int=str).raw_decode(text, at)[1]]
        is_number = whole[-1].isdigit()
        yield from (whole[:end] for end in range(1, len(whole)) if is_number and whole[end - 1].isdigit())
        yield whole
