"""The string formats that are enforced.

Few formats are regular languages exactly. So each has a pattern for what is written, all of which is valid, and one
for what might be valid, which `not` and `oneOf` stay clear of.
"""

from __future__ import annotations

from functools import cache

import jsonschema_rs

from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.assertions import language
from structgen_grammars.regex.expressions import Regex
from structgen_grammars.schema.ir import punycode
from structgen_grammars.schema.ir.shapes import Pattern

_HEX = "[0-9a-fA-F]"

_DAY = r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-({_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"({_CLOCK}:[0-5]\d(\.\d{{1,12}})?([zZ]|[+-]{_CLOCK})|23:59:60(\.\d{{1,12}})?([zZ]|\+00:00))"
_ANY_TIME = r"\d\d:\d\d:\d\d(\.\d+)?([zZ]|[+-]\d\d:\d\d)"
_SPAN = r"\d{1,12}"
_HOURS = f"T({_SPAN}H({_SPAN}M({_SPAN}S)?)?|{_SPAN}M({_SPAN}S)?|{_SPAN}S)"
_DURATION = f"P(({_SPAN}Y({_SPAN}M({_SPAN}D)?)?|{_SPAN}M({_SPAN}D)?|{_SPAN}D)({_HOURS})?|{_HOURS}|{_SPAN}W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_H16 = _HEX + "{1,4}"


def _ipv6() -> str:
    last_two = f"({_H16}:{_H16}|{_IPV4})"
    tails = [*(f"({_H16}:){{{n}}}{last_two}" for n in range(5, -1, -1)), _H16, ""]
    heads = ["", *(f"(({_H16}:){{0,{n}}}{_H16})?" for n in range(7))]
    shortened = (f"{head}::{tail}" for head, tail in zip(heads, tails, strict=True))
    return f"(({_H16}:){{6}}{last_two}|{'|'.join(shortened)})"


def _label(length: int) -> str:
    """A label of a host name. Hyphens in both the third and fourth place would claim that it is Punycode."""
    alnum, inner = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
    return f"{alnum}({inner}{{0,2}}{alnum}|{inner}({alnum}{inner}|-{alnum}){inner}{{0,{length - 5}}}{alnum})?"


_MAX_HOSTNAME_CHARS, _MAX_LOCAL_CHARS = 253, 64
_LABEL = f"({_label(63)}|{punycode.labels()})"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]"
_LOCAL = rf"{_ATOM}+(\.{_ATOM}+)*"
# Bounds on the labels that keep the whole within its length. They make far fewer states than a bound on both.
_SIMPLEST_HOSTNAME = rf"{_label(63)}(\.{_label(63)})?(\.{_label(24)}){{0,5}}"
_SIMPLEST_DOMAIN = rf"{_label(63)}(\.{_label(24)}){{0,5}}"  # An address then has at most 254 characters.
_SIMPLER_HOSTNAME = "|".join(
    [
        rf"({_LABEL}\.){{0,2}}{_LABEL}",
        rf"({_label(63)}\.){{3}}{_label(61)}",
        _SIMPLEST_HOSTNAME,
        rf"{_label(15)}(\.{_label(15)}){{7,14}}",
    ]
)


def _uri(letters: str, relative: bool) -> str:
    def char(more: str) -> str:
        return f"([a-zA-Z0-9._~!$&'()*+,;={letters}{more}-]|%{_HEX}{_HEX})"

    path = f"{char(':@/')}*"
    authority = rf"//({char(':')}*@)?(\[{_ipv6()}\]|{char('')}*)(:\d{{0,5}})?(/{path})?"
    rooted = f"{authority}|/({char(':@')}{path})?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{char(':@')}{path})?"
    if relative:
        start = f"({start}|{rooted}|{char('@')}+(/{path})?)?"
    return rf"{start}(\?{char(':@/?')}*)?(#{char(':@/?')}*)?"


_IRI_LETTERS = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{1fffd}\u{20000}-\u{2fffd}"
_POINTER = "(/([^~]|~[01])*)?"
_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?"
_TEMPLATE = rf"([!#$&(-;=?-\[\]_a-z~]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"


def _regex() -> str:
    """Patterns of a plain kind, with groups two deep."""
    escape = r"\\[dDwWsSnrt.*+?()\[\]{}|^$/\\]"
    members = rf"\[\^?([a-zA-Z0-9_ .,:;/@#%+*?!=<>()$'\x22]|a-[fz]|A-[FZ]|[01]-9|{escape})+-?\]"
    atom = rf"[^\\*+?()\[\]{{}}|^$\x00-\x1f]|{escape}|{members}"
    count = r"(([*+?]|\{\d{1,2},?\}|\{\d,[1-9]\d\}|\{[01],[1-9]\}|\{2,[2-9]\}|\{3,[3-9]\})\??)?"
    pattern = f"(({atom}){count}|[|^$])*"
    for _ in range(2):
        pattern = rf"(({atom}|\((\?:)?{pattern}\)){count}|[|^$])*"
    return pattern


_ANY = "[^]*"
_PRINTABLE = "[!-~]*"
_UUID = f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"
_PATTERNS = {  # What is written, and what might be valid
    "date": (_DATE, r"\d{4}-\d\d-\d\d"),
    "time": (_TIME, _ANY_TIME),
    "date-time": (f"{_DATE}[tT]{_TIME}", rf"\d{{4}}-\d\d-\d\d[tT]{_ANY_TIME}"),
    "duration": (_DURATION, "P[0-9YMWDTHS]+"),
    "email": (_HOSTNAME, f"{_ANY}@{_ANY}"),  # `_written` puts the local part in front.
    "idn-email": (_HOSTNAME, f"{_ANY}@{_ANY}"),
    "hostname": (_HOSTNAME, "[a-zA-Z0-9.-]+"),
    "idn-hostname": (_HOSTNAME, "[^]+"),
    "ipv4": (_IPV4, _IPV4),
    "ipv6": (_ipv6(), _ipv6()),
    "uri": (_uri("", relative=False), f"[a-zA-Z][a-zA-Z0-9+.-]*:{_PRINTABLE}"),
    "uri-reference": (_uri("", relative=True), _PRINTABLE),
    "iri": (_uri(_IRI_LETTERS, relative=False), f"[a-zA-Z][a-zA-Z0-9+.-]*:{_ANY}"),
    "iri-reference": (_uri(_IRI_LETTERS, relative=True), "[^ ]*"),
    "uri-template": (_TEMPLATE, _ANY),
    "json-pointer": (_POINTER, _POINTER),
    "relative-json-pointer": (rf"(0|[1-9]\d{{0,8}})(#|{_POINTER})", rf"\d{_ANY}"),
    "uuid": (_UUID, _UUID),
    "regex": (_regex(), _ANY),
}
FORMATS = frozenset(_PATTERNS)


@cache
def pattern(name: str) -> Pattern:
    """The strings that are surely of the format, and those that possibly are."""
    surely, possibly = _PATTERNS[name]
    return Pattern(_written(name, surely), _whole(possibly), name)


def beside_others(name: str, max_length: float) -> Regex:
    """What is written where the string has a pattern or another format too.

    To see that the two have no way on in common, the lexer goes through all of their states, in the middle of decoding.
    A `max_length` that has to be counted multiplies them again.
    """
    if _PATTERNS[name][0] != _HOSTNAME:
        return pattern(name).surely
    regex = _written(name, _SIMPLER_HOSTNAME)
    if regex.longest <= max_length:
        return regex
    return _written(name, _SIMPLEST_DOMAIN if name.endswith("email") else _SIMPLEST_HOSTNAME)


@cache
def _written(name: str, text: str) -> Regex:
    regex = rx.with_length(_whole(text), 0, _MAX_HOSTNAME_CHARS) if text == _HOSTNAME else _whole(text)
    if name.endswith("email"):
        return rx.sequence(rx.with_length(_whole(_LOCAL), 0, _MAX_LOCAL_CHARS), rx.literal("@"), regex)
    return regex


def _whole(text: str) -> Regex:
    return language(f"^(?:{text})$")


def is_valid(name: str, text: str) -> bool:
    """The exact answer, for a string that the schema itself lists."""
    return _validator(name).is_valid(text)


@cache
def _validator(name: str) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True)
