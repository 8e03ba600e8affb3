"""The results of `structgen check` as text for a terminal."""

import json
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any

_NOUNS = {"json_schema": "schema", "regex": "regex", "ebnf": "grammar", "structural_tag": "tag"}
_MAX_FAILURES_SHOWN = 5
_MAX_EXPECTED_SHOWN = 24


def describe(result: dict[str, Any]) -> str:
    """One schema's entry of the JSON document, as text."""
    return "\n".join(map(printable, _lines(result)))


def printable(text: str) -> str:
    """The text with whatever a terminal would obey, or cannot show, written as an escape."""
    shown = "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _lines(result: dict[str, Any]) -> Iterator[str]:
    status = "ok" if result["passed"] else "FAILED"
    noun = _NOUNS[result["kind"]]
    enforced = "every keyword is enforced" if noun == "schema" else f"the {noun} is enforced"
    yield f"{result['name']}: {status}, {enforced if result['ok'] else f'the {noun} is refused'}"
    for error in result["errors"]:
        yield f"  error: {error['message']}"
    for warning in result["warnings"]:
        yield f"  warning: {warning['pointer']}: {warning['message']}"
    if result["example"] is not None:
        yield f"  example: {json.dumps(result['example'], ensure_ascii=False)}"
    for verdict in result["instances"]:
        yield from _instance_lines(verdict)
    if fuzzed := result["fuzz"]:
        failures = fuzzed["failures"]
        yield f"  fuzz: {fuzzed['valid']} valid, {len(failures)} failed, {fuzzed['unfinished']} too long to finish"
        for failure in failures[:_MAX_FAILURES_SHOWN]:
            yield f"    {failure['text'][-300:]}  <- {failure['cause']}"


def _instance_lines(verdict: dict[str, Any]) -> Iterator[str]:
    rejection, head = verdict["rejection"], f"  {'ok' if verdict['passed'] else 'FAILED'}: {verdict['file']}"
    but = "" if verdict["passed"] else f", but should be {verdict['expected']}"
    if not rejection:
        yield f"{head}:{verdict['line']}: {verdict['error'] or 'accepted' + but}"
        return
    where = repr(rejection["character"]) if rejection["character"] else "its end"
    yield f"{head}:{rejection['line']}:{rejection['column']}: rejected at {where}{but}"
    expected = rejection["expected"]
    note = f" expected one of: {' '.join(expected)}" if 0 < len(expected) <= _MAX_EXPECTED_SHOWN else ""
    yield f"    {rejection['before']}{rejection['after'].rstrip()}"
    yield f"    {' ' * _width(printable(rejection['before']))}^{note}"
    if rejection["valid"]:
        yield "    The schema admits this value, but under these options it is never written this way."


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
