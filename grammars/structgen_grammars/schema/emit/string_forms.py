"""Chooses a form of a value's strings that llguidance can match within its fuel, or refuses them before decoding."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from structgen_grammars.regex import charsets
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.schema.emit import trial
from structgen_grammars.schema.emit.endings import with_known_endings
from structgen_grammars.schema.emit.lark import Lark
from structgen_grammars.schema.emit.string_lexemes import StringLexemes
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Numbers, Pattern, Strings
from structgen_grammars.schema.layout.layouts import Layout
from structgen_grammars.schema.limits import MAX_KEPT_ALTERNATIVES, exceeded

Union = tuple[Strings, ...]

_STEPS_PER_TRIAL = 3_000
_TRIAL_ROOM = 48  # Characters beyond those that the patterns need, in a trial of the last ones
_LONG = 512  # Characters that a length bound lets a search stray
_MANY = 16  # Characters that are needed, or copies of a group that are counted
_MANY_PATTERNS = 4
_SHORTEST_RUN = 24  # A run of characters is not cut to fewer.


class StringForms:
    """The shapes of which only a part is written are added to `narrowed`."""

    def __init__(self, automata: Automata, narrowed: set[Numbers | Strings]) -> None:
        self._automata = automata
        self._narrowed = narrowed
        self._forms: dict[Union, Union] = {}
        self._chosen: dict[int, dict[Strings, Strings]] = {}  # By the id of the rivals, which the value space keeps

    def choose(self, shape: Strings, rivals: Sequence[Layout], pointer: str) -> Strings:
        """What to write for a shape. `rivals` are all the choices in its place, which a mask follows at once."""
        if id(rivals) not in self._chosen:
            shapes = tuple(s for s in rivals if isinstance(s, Strings) and _num_patterns(s) and not s.verbatim)
            if shapes not in self._forms:
                self._forms[shapes] = self._form(shapes, pointer) if _need_trial(shapes) else shapes
            self._chosen[id(rivals)] = dict(zip(shapes, self._forms[shapes], strict=True))
        return self._chosen[id(rivals)].get(shape, shape)

    def _form(self, shapes: Union, pointer: str) -> Union:
        self._automata.budget.pointer = pointer
        for subsets in self._narrowings(shapes):
            is_simple = sum(map(_num_patterns, set(subsets))) <= _MANY_PATTERNS
            for has_endings in (False, True)[: 1 + is_simple]:
                tried = dict.fromkeys([subsets, tuple(map(_shortened, subsets))])
                if all(self._survives(self._spelt(union, has_endings)) for union in tried):
                    self._narrowed.update(set(shapes) - set(subsets))
                    return self._spelt(subsets, has_endings)
        cause = "the string's patterns and lengths are too much work to match together"
        hint = "Drop minLength or maxLength, lower the counts in the pattern, or use fewer patterns."
        raise exceeded(cause, "MAX_TRIAL_FUEL", pointer, hint)

    def _narrowings(self, shapes: Union) -> Iterator[Union]:
        """The shapes, and then ever simpler parts of their union, with one to stand for each."""
        yield shapes
        if len(shapes) > MAX_KEPT_ALTERNATIVES:
            yield (shapes := _plainest(shapes, MAX_KEPT_ALTERNATIVES))
        for narrow in (strings.in_order, _with_short_runs):
            parts = {shape: narrow(shape) for shape in shapes}
            parts = {s: part for s, part in parts.items() if part != s and not strings.is_empty(part, self._automata)}
            if parts:
                yield (shapes := tuple(parts.get(shape, shape) for shape in shapes))
        if len(set(shapes)) > 1:
            yield _plainest(shapes, 1)

    def _spelt(self, shapes: Union, has_endings: bool) -> Union:
        if not has_endings:
            return shapes
        return tuple(_of_regex(with_known_endings(shape, self._automata), shape) for shape in shapes)

    def _survives(self, shapes: Union) -> bool:
        self._automata.budget.spend(_STEPS_PER_TRIAL)
        lexemes = StringLexemes(lark := Lark("start"))
        possible = [shape for shape in dict.fromkeys(shapes) if strings.language(shape) is not rx.NOTHING]
        return not possible or trial.survives(lark.text(" | ".join(lexemes.lexeme(s, False) for s in possible)))


def _of_regex(regex: Regex, shape: Strings) -> Strings:
    return Strings(patterns=(Pattern(regex, regex),), excluded=shape.excluded)


def _num_patterns(shape: Strings) -> int:
    return len(shape.patterns) + len(shape.barred)


def _plainest(shapes: Union, count: int) -> Union:
    kept = sorted(dict.fromkeys(shapes), key=_num_patterns)[:count]
    return tuple(shape if shape in kept else kept[0] for shape in shapes)


def _need_trial(shapes: Union) -> bool:
    if len(shapes) == 1 and shapes[0] == Strings(patterns=shapes[0].patterns[:1]) and shapes[0].patterns[0].format:
        return False
    regexes = {shape: strings.language(shape) for shape in shapes}
    num_patterns = sum(_num_patterns(shape) for shape, regex in regexes.items() if not regex.plain)
    return num_patterns >= _MANY_PATTERNS or any(map(_is_suspect, regexes.values()))


@lru_cache(maxsize=1024)
def _is_suspect(regex: Regex) -> bool:
    return any(map(_may_be_costly, rx.walk(regex)))


def _may_be_costly(regex: Regex) -> bool:
    if regex.op is Op.REPEAT and regex.parts[0].shortest != regex.parts[0].longest and _top_count(regex) >= _MANY:
        return not _is_delimited(regex.parts[0])
    if regex.op is Op.BOTH:
        runs = [part for part in regex.parts if _is_run(part)]
        others = [part for part in regex.parts if not _is_run(part)]
        is_rigid = any(part.longest - part.shortest < _MANY for part in others)  # The search has little room.
        is_long = sum(part.shortest for part in others) >= _MANY or any(_top_count(run) > _LONG for run in runs)
        is_long |= any(run.low > _MANY for run in runs)
        return len(others) >= _MANY_PATTERNS or (is_long and not is_rigid)
    return False


def _is_delimited(group: Regex) -> bool:
    """Whether the group is like a word and a gap, so that a text splits into copies of it in one way only."""
    if group.op is not Op.SEQUENCE or any(part.nullable for part in group.parts):
        return False
    sets = [part.parts[0].chars if _is_run(part) else part.chars for part in group.parts]
    neighbours = pairwise([*sets, sets[0]])
    return all(sets) and not any(charsets.within(first, *span) for first, second in neighbours for span in second)


def _is_run(regex: Regex) -> bool:
    return regex.op is Op.REPEAT and regex.parts[0].op is Op.CHARS


def _top_count(repeat: Regex) -> float:
    return repeat.low if repeat.high == math.inf else repeat.high


def _shortened(shape: Strings) -> Strings:
    """A shape like this one, in which a short walk comes up against `max_length`."""
    regex = strings.language_of_any_length(shape)
    needed = sum(part.shortest for part in regex.parts) if regex.op is Op.BOTH else regex.shortest
    longest = int(needed) + _TRIAL_ROOM
    if not longest < shape.max_length < regex.longest:
        return shape
    return shape._replace(min_length=max(0, longest - int(shape.max_length) + shape.min_length), max_length=longest)


def _with_short_runs(shape: Strings) -> Strings:
    """The strings in which no run of characters, such as a word, is so long that `max_length` could be passed."""
    regex = strings.language_of_any_length(shape)
    if not regex.plain or not shape.max_length < regex.longest:
        return shape
    lengths = range(_SHORTEST_RUN, int(min(shape.max_length, _LONG)))
    count = bisect_right(lengths, shape.max_length, key=lambda most: _cut_runs(regex, most).longest)
    if not count:
        return shape
    return _of_regex(_cut_runs(regex, lengths[count - 1]), shape)._replace(min_length=shape.min_length)


def _cut_runs(regex: Regex, most: int) -> Regex:
    cut: dict[Regex, Regex] = {}
    for part in rx.walk(regex):
        if _is_run(part):
            cut[part] = rx.repeat(part.parts[0], part.low, max(part.low, min(part.high, most)))
        else:
            cut[part] = rx.with_parts(part, [cut[inner] for inner in part.parts])
    return cut[regex]
