"""Numbers in figures, with any grouping and either decimal mark."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache

from structgen.client.extract.convert.locales import currency_signs, decimal_mark, scale_words
from structgen.client.extract.convert.mention import TypedMention, mention_at

# Not a piece of a longer run of figures, such as a date, a time or a version. Long runs are codes.
_ALONE = r"(?<![\d.,])(?<!\d[/:'’])(?P<figures>{})(?![.,/:'’]?\d)"
_AFTER_A_WORD = r"(?<=[^\W\d][.,]|\.\.)(?P<figures>{})(?![.,/:'’]?\d)"
_FIGURES = (
    r"[1-9]\d{0,2}(?:,\d{2,3}){0,9},\d{3}(?:\.\d{1,30})?|[1-9]\d{0,2}(?:\.\d{3}){1,9}(?:,\d{1,30})?"
    r"|[1-9]\d{0,2}(?:['’]\d{3}){1,9}(?:[.,]\d{1,30})?|\d{1,30}(?:[.,]\d{1,30})?|(?<![\w.])\.\d{1,30}"
)
# `2 100.00` may be one number or two, so it is offered both ways.
_SPACED = r"[1-9]\d{0,2}(?:[ \u00a0\u202f\u2009]\d{3}){1,9}(?:[.,]\d{1,30})?"
_NUMBERS = [re.compile(form) for form in (*map(_ALONE.format, (_FIGURES, _SPACED)), _AFTER_A_WORD.format(_FIGURES))]
_EITHER_MARK = re.compile(r"(?!0)\d{1,3}[.,]\d{3}")
_CODE_BEFORE = re.compile(r"[A-Za-z][-/]?$")
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺₪]|[A-Z]{2,3})"
_BEFORE = re.compile(rf"(?<![\w.%])(?P<sign>[-−–])?(?:(?P<currency>{_CURRENCY}) ?(?P<inner_sign>[-−–])?)?$")
_AFTER = re.compile(rf" ?(?:%|{_CURRENCY}(?!\w))")
_SIGNED_WORD = re.compile(r"(?<![\w.%])[-−–](?P<word>[^\W\d_]{1,3})\.? ?$")  # `-Rs. 500`
_MINUS_AFTER = re.compile(r"(?<=[.,]\d\d)[-−](?![\w$€£-])")
# A single letter counts only right after the figures: the T of `$4.50 T` marks a tax.
_SCALE = re.compile(r"(?:[ \u00a0](?=\w\w))?(?P<word>[^\W\d_]+)\b(?:\.(?= ?[$€£]| [A-Z]{3}\b))?")
_CREDIT = re.compile(r"(?<=[.,]\d\d) ?CR\b")
_TIME_OR_DAY = re.compile(r"(?:[01]?\d|2[0-4])\.[0-5]\d|(?:[0-2]?\d|3[01])\.(?:0?[1-9]|1[0-2])")
_FOREIGN = re.compile(r"[^\D0-9]|[٫٬．－]|(?<=[０-９])，(?=[０-９])")
_LATIN_MARKS = dict(zip("٫٬．－，", ".,.-,", strict=True))


def find_numbers(text: str, locale: str | None, document: str) -> list[TypedMention]:
    """Each number by itself, and again with its currency or percent sign, since a model may copy either."""
    original, text = text, _in_latin(text)
    spans = _spans(text)
    mentions: list[TypedMention] = []
    for span in spans:
        figures = text[slice(*span)]
        if figures.isdigit() and _is_code(text, *span):
            continue
        if not _EITHER_MARK.fullmatch(figures):
            value, rival = _number(figures, _own_mark(figures) or "."), None
        else:
            is_arabic = bool({"٫", "٬"} & {*original[slice(*span)]})  # These marks have one meaning each.
            settled = "." if is_arabic else decimal_mark(locale) if locale else _shown_mark(document)
            value, rival = _number(figures, settled or "."), None if settled else _number(figures, ",")
            if rival is not None and rival > value and _is_money(text, *span):  # Few prices have three decimals.
                value, rival = rival, value
        mentions += [
            replace(mention, spelling=" ".join(original[slice(*mention.span)].split()))
            for mention in _with_scale(text, span, value, rival, locale)
        ]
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


def _in_latin(text: str) -> str:
    """The text with the digits and marks of other scripts replaced, one for one."""
    return _FOREIGN.sub(lambda match: _LATIN_MARKS.get(match[0]) or str(unicodedata.digit(match[0])), text)


def _spans(text: str) -> list[tuple[int, int]]:
    return sorted({match.span("figures") for pattern in _NUMBERS for match in pattern.finditer(text)})


@lru_cache(maxsize=16)  # Each chunk of a document asks.
def _shown_mark(document: str) -> str | None:
    """The decimal mark that a document's numbers agree on. `14.30` and `25.12.` have no say: they may be no numbers."""
    text = _in_latin(document)
    shown = {
        _own_mark(text[start:end])
        for start, end in _spans(text)
        if not _TIME_OR_DAY.fullmatch(text, start, end) or _is_money(text, start, end)
    } - {None}
    return shown.pop() if len(shown) == 1 else None


def _is_money(text: str, start: int, end: int) -> bool:
    before, after = _BEFORE.search(text, max(0, start - 6), start), _AFTER.match(text, end)
    signs = [before["currency"] or "" if before else "", after[0].strip(" %") if after else ""]
    return any(sign and (not sign.isalpha() or sign in currency_signs(None)) for sign in signs)


def _number(figures: str, mark: str) -> Decimal:
    from babel.numbers import parse_decimal

    return parse_decimal(re.sub(r"['’\s]", "", figures), locale="de" if mark == "," else "en")


def _with_scale(
    text: str, span: tuple[int, int], value: Decimal, rival: Decimal | None, locale: str | None
) -> Iterator[TypedMention]:
    """`$1.5M` is offered whole. Its 1.5 is too, with a doubt, since a field may count in millions."""
    doubt = None
    if after := _SCALE.match(text, span[1]):
        words = scale_words(locale, _is_money(text, span[0], after.end()))
        if power := words.get(after["word"]) or words.get(after["word"].lower()):
            yield from _with_signs(
                text, (span[0], after.end()), value.scaleb(power), rival and rival.scaleb(power), locale
            )
            doubt = f"the {after['word']} after {text[slice(*span)]} was not applied"
    if _CREDIT.match(text, span[1]):
        doubt = f"the CR after {text[slice(*span)]} may or may not mean a negative amount"
    for mention in _with_signs(text, span, value, rival, locale):
        yield replace(mention, doubt=mention.doubt or doubt)


def _with_signs(
    text: str, span: tuple[int, int], value: Decimal, rival: Decimal | None, locale: str | None
) -> Iterator[TypedMention]:
    start, end = span
    starts, is_negative = _starts(text, start, text[start:end].isdigit(), locale)
    if minus := _MINUS_AFTER.match(text, end):
        end, is_negative = minus.end(), True
    ends = [end, after.end()] if (after := _AFTER.match(text, end)) else [end]
    outer = (starts[-1] - 1, ends[-1] + 1)
    negated = value.copy_negate(), None if rival is None else rival.copy_negate()
    # Accounts put a negative amount in brackets, and prose puts any there. `(3)` is hardly ever an amount.
    is_bracketed = text[outer[0] : outer[0] + 1] + text[ends[-1] : outer[1]] == "()"
    doubt = None
    if is_bracketed and not is_negative and not text[starts[-1] : ends[-1]].isdigit():
        doubt = f"the brackets of {text[slice(*outer)]} may or may not mean a negative amount"
    for first in starts:
        for last in ends:
            yield replace(mention_at(text, (first, last), *(negated if is_negative else (value, rival))), doubt=doubt)
    if doubt:
        yield replace(mention_at(text, outer, *negated), doubt=doubt)


def _starts(text: str, start: int, is_whole: bool, locale: str | None) -> tuple[list[int], bool]:
    """Where a quote of the figures at `start` may begin, the nearest first, and whether a minus stands before them."""
    word = _SIGNED_WORD.search(text, max(0, start - 6), start)
    if word and word["word"] in currency_signs(locale):
        return [word.start()], True
    if not (before := _BEFORE.search(text, max(0, start - 6), start)):
        return [start], False
    if not before["inner_sign"]:
        is_negative = bool(before["sign"])
        return [before.start()] if is_negative else [*dict.fromkeys([start, before.start()])], is_negative
    if is_whole and before[0][:-1].isalpha() and before["currency"] not in currency_signs(locale):
        return [start], False  # The hyphen of `INV-2024`.
    return [before.start("inner_sign"), before.start()], True
