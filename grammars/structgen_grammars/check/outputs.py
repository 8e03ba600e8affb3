"""Writes outputs under a mask: a tidy one as an example, and random ones to test the mask."""

import contextlib
import random
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from structgen_grammars.backends.select import whole_expression
from structgen_grammars.check.derivations import UndecidedError, derives, draw_text
from structgen_grammars.check.draft import END, Draft, MaskError, own_source
from structgen_grammars.check.hints import SOURCE, Hints, find_hints
from structgen_grammars.errors import GrammarLimitError, UnsatisfiableSchemaError
from structgen_grammars.grammar import Grammar
from structgen_grammars.jsontext.paths import awaits_key
from structgen_grammars.regex.tree import Node, Text, walk
from structgen_grammars.syntax.nodes import Json

MAX_OUTPUT_BYTES = 8000
_EXAMPLE_BYTES = 40_000  # For all attempts together.
_TEXT_ATTEMPTS = 12
_ROOMY_BYTES, _ROOMY_DEPTH = 1000, 4  # Within these, an example includes what is optional.
_CLOSERS = frozenset([*b'"]}', END])
_LETTERS, _DIGITS = frozenset(string.ascii_lowercase.encode()), frozenset(string.digits.encode())
# A kind of byte is drawn before a byte, or a string would nearly always run on and be all but entirely non-ASCII.
_KINDS = {
    _LETTERS: 4.0,
    _DIGITS: 4.0,
    frozenset(b",[{"): 2.0,
    frozenset(b"\\"): 0.5,
    frozenset(range(33, 128)): 2.0,
    frozenset(range(33)): 0.5,
    frozenset(range(128, 257)): 1.0,
}

Proposer = Callable[[Draft], Iterator[bytes]]


@dataclass(slots=True)
class FuzzResult:
    """`unfinished` outputs reached the length limit, which is no fault. Each failure is a text and its fault."""

    valid: int = 0
    unfinished: int = 0
    failures: list[tuple[str, str]] = field(default_factory=list)


def fuzz(grammar: Grammar, count: int, seed: int = 0) -> FuzzResult:
    """Draw random outputs under the mask, and have a validator that shares nothing with the mask judge them."""
    result, rng, constraint = FuzzResult(), random.Random(seed), grammar.lowered.constraint
    source = _sample_source(grammar)
    root = None if constraint.kind == "json_schema" else whole_expression(constraint)
    propose = partial(_literal_proposals, _literals(root), rng) if root else _json_proposer(constraint.text, rng)
    for _ in range(count):
        draft, fault = Draft(grammar, source), None
        try:
            finished = _write(draft, rng, propose, rng.choice([0.05, 0.2, 0.5]))
            if finished and not _is_valid(grammar, draft, root):
                fault = f"it is not valid under the {'constraint' if root else 'schema'}"
        except (MaskError, GrammarLimitError) as error:
            finished, fault = False, str(error)
        if fault:
            result.failures.append((draft.data.decode(errors="backslashreplace"), fault))
        else:
            result.valid += finished
            result.unfinished += not finished
    return result


def find_example(grammar: Grammar) -> str | None:
    """A valid output, the same one every time; None if none turns up."""
    rng, hints = random.Random(0), find_hints(grammar.lowered.constraint.text)
    propose: Proposer = partial(_tidy_proposals, hints)
    remaining, source = _EXAMPLE_BYTES, _sample_source(grammar)
    while remaining > 0:
        draft = Draft(grammar, source)
        with contextlib.suppress(MaskError, GrammarLimitError):
            if _write(draft, rng, propose, eagerness=0.8) and _is_valid(grammar, draft):
                return draft.data.decode()
        propose, remaining = partial(_random_proposals, hints, rng), remaining - len(draft.data) - 1000
    return None


def find_text(grammar: Grammar, root: Node, value_of: Callable[[Json], str]) -> str | None:
    """As `find_example`, for a constraint that is no schema. `root` is its tree."""
    rng, source = random.Random(0), _sample_source(grammar)
    for attempt in range(_TEXT_ATTEMPTS):
        with contextlib.suppress(MaskError, GrammarLimitError, UndecidedError):
            if attempt % 4 < 3 and grammar.check(text := draw_text(root, rng, value_of), source):
                return text
            draft = Draft(grammar, source)
            if attempt % 4 == 3 and _write(draft, rng, partial(_literal_proposals, _literals(root), rng), 0.5):
                return draft.data.decode()
    return None


def _sample_source(grammar: Grammar) -> str | None:
    """None if the sample has no piece for a required verbatim string, which is no fault of the schema's."""
    try:
        grammar.matcher(SOURCE)
    except UnsatisfiableSchemaError:
        return None
    return SOURCE


def _is_valid(grammar: Grammar, draft: Draft, root: Node | None = None) -> bool:
    try:
        text = draft.data.decode()
    except UnicodeDecodeError:
        return False
    if root is not None:
        with contextlib.suppress(UndecidedError, GrammarLimitError):
            return derives(root, text)
    return grammar.check(text, draft.source or own_source(text))


def _write(draft: Draft, rng: random.Random, propose: Proposer, eagerness: float) -> bool:
    """Write until the output ends (True) or is too long. `eagerness` is the chance of closing what can be closed."""
    planned = b""
    while len(draft.data) < MAX_OUTPUT_BYTES:
        allowed = draft.allowed()
        if not allowed:
            raise MaskError("the mask allows nothing after it")
        if not planned and len(allowed) > 1:
            planned = next((text for text in propose(draft) if text[0] in allowed and draft.fits(text)), b"")
        if planned and planned[0] in allowed:
            byte, planned = planned[0], planned[1:]
        else:
            byte, planned = _draw(allowed, rng, min(0.95, eagerness + len(draft.data) / 1000)), b""
        if byte == END:
            return True
        draft.write(byte)
    return False


def _draw(allowed: list[int], rng: random.Random, eagerness: float) -> int:
    if len(allowed) == 1:
        return allowed[0]
    closers = _CLOSERS.intersection(allowed)
    if b'"'[0] in closers and END not in closers and _LETTERS.issubset(allowed):  # In a string, brackets close nothing.
        closers = frozenset(b'"')
    if closers and rng.random() < eagerness:
        return max(closers)
    options = {kind.intersection(allowed): weight for kind, weight in _KINDS.items() if not kind.isdisjoint(allowed)}
    (kind,) = rng.choices(list(options), list(options.values()))
    return rng.choice(sorted(kind))


def _endings(hints: list[bytes], start: bytes) -> Iterator[bytes]:
    return (hint[len(start) :] for hint in hints if hint.startswith(start) and hint != start)


def _literals(root: Node) -> list[bytes]:
    """The fixed texts, such as a tag's markers, on which random bytes would never hit."""
    return list(dict.fromkeys(node.value.encode() for node in walk(root) if isinstance(node, Text) and node.value))


def _literal_proposals(literals: list[bytes], rng: random.Random, draft: Draft) -> Iterator[bytes]:
    if rng.random() < 0.3:
        yield from rng.sample(literals, min(len(literals), 8))


def _json_proposer(schema_text: str, rng: random.Random) -> Proposer:
    return partial(_random_proposals, find_hints(schema_text), rng)


def _random_proposals(hints: Hints, rng: random.Random, draft: Draft) -> Iterator[bytes]:
    inside = draft.open_string
    # A string that has run on may be waiting for an unanchored pattern to match.
    if inside is not None and len(inside) % 32 == 0 and rng.random() < 0.3 + len(draft.data) / 1000:
        pool = hints.keys + hints.values if awaits_key(draft.path) else hints.values
        yield from rng.sample(pool, len(pool))


def _tidy_proposals(hints: Hints, draft: Draft) -> Iterator[bytes]:
    """What a person might write next, best first."""
    inside, path = draft.open_string, draft.path
    roomy = len(draft.data) < _ROOMY_BYTES and len(path) <= _ROOMY_DEPTH
    if inside is not None:
        yield from _endings(hints.keys + hints.values if awaits_key(path) else hints.values, inside)
        yield from (b'"', b"a") if inside else (b"a",)
    elif draft.last_lexeme in (b"", b":", b"[", b",") and not draft.lexer.begun and not awaits_key(path):
        yield from () if roomy else (b"]", b"null")
        yield from (b'"', b"1", b"true", b"{", b"[", b"null")
    else:
        if roomy and path and not isinstance(path[-1], int):
            for lead in (b'"', b', "', b',"'):
                if draft.fits(lead) and not draft.fits(lead + b"~~"):  # Only declared keys can come.
                    yield from (lead + key for key in hints.keys)
        yield from (b"}", b"]", b",", b":")
