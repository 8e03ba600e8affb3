"""Terminals for JSON strings."""

from functools import lru_cache
from json.encoder import encode_basestring

from structgen_grammars.errors import UnsupportedSchemaError
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.schema.emit.characters import spellings
from structgen_grammars.schema.emit.lark import Lark, literal, times
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Quoting, Strings

# The terminals for the pieces of the source. They are left undefined, for each request to add its own.
SOURCE_TERMINALS: dict[Quoting, str] = {True: "SOURCE", "words": "SOURCE_WORDS"}
_QUOTE = literal('"')
ANY_BYTES = r"~/[^\s\S]/"


def quoted(text: str) -> str:
    """The Lark literal of a string's one spelling."""
    if not text.isascii() and any("\ud800" <= char <= "\udfff" for char in text):
        raise UnsupportedSchemaError(f"{text!r} holds half of a surrogate pair, which is not text", hint="Remove it.")
    return literal(encode_basestring(text))


class StringLexemes:
    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._terminals: dict[tuple[Regex, bool], str] = {}

    def lexeme(self, shape: Strings, canonical: bool) -> str:
        """The terminal of a shape. `canonical` gives each string a single spelling."""
        if shape.verbatim:
            shape = shape._replace(min_length=max(1, shape.min_length))
        regex = strings.language(shape)
        # A complement is taken of spellings, so it is only one of strings where each has a single spelling.
        canonical = canonical or bool(shape.verbatim or shape.excluded) or _has_complement(regex)
        parts = [f"{_QUOTE} {SOURCE_TERMINALS[shape.verbatim]} {_QUOTE}"] if shape.verbatim else []
        parts += self._conjuncts(regex, canonical, _QUOTE)
        if shape.excluded:
            parts.append(f"~({' | '.join(map(quoted, shape.excluded))})")
        return self._lark.terminal(" & ".join(parts))

    def _conjuncts(self, regex: Regex, canonical: bool, quote: str = "") -> list[str]:
        """With the quotes inside each conjunct, llguidance sees the runs of free characters that it is fast for."""
        if regex.plain:
            return [f"{quote} {self._terminal(regex, canonical)} {quote}"]
        parts = regex.parts if regex.op is Op.BOTH else (regex,)
        wanted = [part for part in parts if part.op is not Op.NOT] or [rx.ANYTHING]
        barred = [part.parts[0] for part in parts if part.op is Op.NOT]
        return [
            f"{quote} {self._terminal(wanted[0], canonical)} {quote}",
            *(f"({self._test(part, canonical, quote)})" for part in wanted[1:]),
            *(f"~({self._test(part, canonical, quote)})" for part in barred),
        ]

    def _test(self, regex: Regex, canonical: bool, quote: str) -> str:
        """A further condition on a well-formed string.

        Where anything may follow, that is written as any bytes at all. llguidance then sees at once that the
        condition is settled, where it would otherwise search all the states of the other conjuncts to prove it.
        """
        if regex.op is Op.EITHER and any(part.parts[-1:] == (rx.ANYTHING,) for part in regex.parts):
            return " | ".join(self._test(part, canonical, quote) for part in regex.parts)
        if regex.op is Op.SEQUENCE and regex.parts[-1:] == (rx.ANYTHING,):
            return f"{quote} {self._terminal(rx.sequence(*regex.parts[:-1]), canonical)} {ANY_BYTES}"
        return f"{quote} {self._terminal(regex, canonical)} {quote}"

    def _terminal(self, regex: Regex, canonical: bool) -> str:
        if regex is rx.EMPTY_STRING:
            return '""'
        if (regex, canonical) not in self._terminals:
            self._terminals[regex, canonical] = self._lark.terminal(self._body(regex, canonical))
        return self._terminals[regex, canonical]

    def _body(self, regex: Regex, canonical: bool) -> str:
        if regex.op is Op.BOTH or regex.op is Op.NOT:
            return " & ".join(self._conjuncts(regex, canonical))
        if regex.op is Op.CHARS or _is_short(regex, canonical):
            return f"/{_plain(regex, canonical)}/"
        parts = [self._terminal(part, canonical) for part in regex.parts]  # Long classes are then parsed only once.
        if regex.op is Op.REPEAT:
            return parts[0] + times(regex.low, regex.high)
        return (" " if regex.op is Op.SEQUENCE else " | ").join(parts)


def _is_short(regex: Regex, canonical: bool) -> bool:
    """Whether to write it as one regex. One whose parts are shared may have far more leaves than parts."""
    if not regex.plain or _num_leaves(regex) > 2000:
        return False
    return len(_plain(regex, canonical)) < 20 * _num_leaves(regex) + 50


@lru_cache(maxsize=4096)
def _plain(regex: Regex, canonical: bool) -> str:
    if regex.op is Op.CHARS:
        return spellings(regex.chars, canonical)
    parts = [_plain(part, canonical) for part in regex.parts]
    if regex.op is Op.REPEAT:
        item = parts[0] if regex.parts[0].op in (Op.CHARS, Op.EITHER) else f"({parts[0]})"
        return item + times(regex.low, regex.high)
    return "".join(parts) if regex.op is Op.SEQUENCE else f"({'|'.join(parts)})"


@lru_cache(maxsize=4096)
def _num_leaves(regex: Regex) -> int:
    return sum(map(_num_leaves, regex.parts)) or 1


def _has_complement(regex: Regex) -> bool:
    return not regex.plain and (regex.op is Op.NOT or any(map(_has_complement, regex.parts)))
