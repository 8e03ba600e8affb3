"""Numbers in figures, with any grouping and either decimal mark."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

from structgen.client.extract.convert.locales import decimal_mark
from structgen.client.extract.convert.mention import TypedMention, mention_at

# Not a piece of a longer run of figures, such as a date, a time or a version. Long runs are codes.
_ALONE = r"(?<![\d.,])(?<!\d[/:'’])(?P<figures>{})(?![.,/:'’]?\d)"
_AFTER_A_WORD = r"(?<=[^\W\d][.,])(?P<figures>{})(?![.,/:'’]?\d)"
_FIGURES = (
    r"[1-9]\d{0,2}(?:,\d{2,3}){0,9},\d{3}(?:\.\d{1,30})?|[1-9]\d{0,2}(?:\.\d{3}){1,9}(?:,\d{1,30})?"
    r"|[1-9]\d{0,2}(?:['’]\d{3}){1,9}(?:[.,]\d{1,30})?|\d{1,30}(?:[.,]\d{1,30})?|(?<!\w)\.\d{1,30}"
)
# `2 100.00` may be one number or two, so it is offered both ways.
_SPACED = r"[1-9]\d{0,2}(?:[ \u00a0\u202f\u2009]\d{3}){1,9}(?:[.,]\d{1,30})?"
_NUMBERS = [re.compile(form) for form in (*map(_ALONE.format, (_FIGURES, _SPACED)), _AFTER_A_WORD.format(_FIGURES))]
_EITHER_MARK = re.compile(r"(?!0)\d{1,3}[.,]\d{3}")
_CODE_BEFORE = re.compile(r"[A-Za-z][-/]?$")
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺₪]|[A-Z]{2,3})"
_BEFORE = re.compile(rf"(?<![\w.])(?P<sign>[-−])?(?:{_CURRENCY} ?(?P<inner_sign>[-−])?)?$")
_AFTER = re.compile(rf" ?(?:%|{_CURRENCY}(?!\w))")


def find_numbers(text: str, locale: str | None) -> list[TypedMention]:
    """Each number by itself, and again with its currency or percent sign, since a model may copy either."""
    spans = sorted({match.span("figures") for pattern in _NUMBERS for match in pattern.finditer(text)})
    shown = {_own_mark(text[slice(*span)]) for span in spans} - {None}
    settled = decimal_mark(locale) if locale else shown.pop() if len(shown) == 1 else None
    mentions: list[TypedMention] = []
    for span in spans:
        figures = text[slice(*span)]
        if figures.isdigit() and _is_code(text, *span):
            continue
        if not _EITHER_MARK.fullmatch(figures):
            value, rival = _number(figures, _own_mark(figures) or "."), None
        else:
            value, rival = _number(figures, settled or "."), None if settled else _number(figures, ",")
        mentions += _with_signs(text, span, value, rival)
    return mentions


def _is_code(text: str, start: int, end: int) -> bool:
    """Whether bare digits are part of a reference or a telephone number."""
    is_joined = bool(_CODE_BEFORE.search(text, max(0, start - 2), start))
    is_joined |= end - start > 4 and bool(re.fullmatch(r"\d-", text[start - 2 : start]))
    return is_joined or end - start > 9 or (end - start > 1 and text[start] == "0")


def _own_mark(figures: str) -> str | None:
    """The decimal mark that a number shows by itself, if it does."""
    marks = re.findall(r"[.,]", figures)
    if not marks or _EITHER_MARK.fullmatch(figures):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else ",."[marks[-1] == ","]


def _number(figures: str, mark: str) -> Decimal:
    from babel.numbers import parse_decimal

    latin = "".join(str(unicodedata.digit(char, char)) for char in re.sub(r"['’\s]", "", figures))
    return parse_decimal(latin, locale="de" if mark == "," else "en")


def _with_signs(text: str, span: tuple[int, int], value: Decimal, rival: Decimal | None) -> Iterator[TypedMention]:
    start, end = span
    before, after = _BEFORE.search(text, max(0, start - 6), start), _AFTER.match(text, end)
    starts = {start, before.start() if before else start}
    if before and (before["sign"] or before["inner_sign"]):
        value, rival = value.copy_negate(), rival and rival.copy_negate()
        starts = {before.start(), before.start("inner_sign") if before["inner_sign"] else before.start()}
    for first in sorted(starts, reverse=True):
        for last in (end, after.end()) if after else (end,):
            yield mention_at(text, (first, last), value, rival)
