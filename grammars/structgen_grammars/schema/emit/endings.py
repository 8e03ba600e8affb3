"""Spells out a few ways to finish a string, so that llguidance need not search for one.

They add no string to the set. But wherever one of them fits, the lexer sees at once that the string can be finished.
"""

from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Strings

_MAX_ENDINGS = 4
_MAX_STATES = 200


def with_known_endings(shape: Strings, automata: Automata) -> Regex:
    """The shape's language, joined with subsets of it, each of the strings that close with one text."""
    unbounded = strings.language_of_any_length(shape)
    backwards, subsets = _reversed(unbounded), []
    for ending in _endings(unbounded, automata):
        before = _reversed(automata.after_text(backwards, ending[::-1]))
        before = rx.with_length(before, max(0, shape.min_length - len(ending)), shape.max_length - len(ending))
        subsets.append(rx.sequence(before, rx.literal(ending)))
    return rx.either(strings.language(shape), *subsets)


def _endings(regex: Regex, automata: Automata) -> list[str]:
    """Texts that between them finish the first states of the expression, as far as a few can."""
    endings: list[str] = []
    states, seen = [regex], {regex}
    for state in states:  # The list grows as it is read.
        if not any(automata.matches(state, text) for text in ("", *endings)) and (text := automata.example(state)):
            endings.append(text)
        if len(endings) == _MAX_ENDINGS:
            break
        for _, target in automata.moves(state) if len(states) < _MAX_STATES else ():
            if target not in seen:
                seen.add(target)
                states.append(target)
    return endings


def _reversed(regex: Regex) -> Regex:
    flipped: dict[Regex, Regex] = {}
    for part in rx.walk(regex):
        parts = [flipped[inner] for inner in part.parts]
        flipped[part] = rx.with_parts(part, parts[::-1] if part.op is Op.SEQUENCE else parts)
    return flipped[regex]
