"""Dates and times of day. Patterns find them, since dateparser's own search is slow and takes any number for a date."""

import re
import threading
from bisect import bisect_left
from datetime import datetime
from functools import lru_cache

from structgen.client.extract.convert.locales import date_order, month_numbers
from structgen.client.extract.convert.mention import TypedMention, mention_at

_IN_FIGURES = re.compile(
    r"(?<!\d)(?<!\d[./-])(?P<first>\d{4}|\d\d?)(?P<mark>[./-]) ?(?P<second>\d\d?)(?P=mark) ?(?P<third>\d{4}|\d\d?)"
    r"(?!\d|(?P=mark)\d)"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|[.º°])?"
_MONTH = r"(?P<month>[^\W\d_]{3,}+)\.?"
_GAP = r"[\s,./-]{0,4}"
_YEAR = r"(?P<year>\d{4}|\d\d(?![:.]\d))(?!\d)"
_SPELT_OUT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<!\d){_DAY}(?:\s+(?:day\s+of|of|de))?{_GAP}{_MONTH}(?:\s+de)?{_GAP}{_YEAR}",
        rf"(?<![^\W\d_]){_MONTH}{_GAP}(?:the\s)?{_DAY}(?!\d){_GAP}{_YEAR}",
        rf"(?<!\d)(?P<year>\d{{4}})[-/]{_MONTH}[-/](?P<day>\d\d?)(?!\d)",
        r"(?<!\d)(?P<year>\d{4}) ?[年년] ?(?P<month>\d\d?) ?[月월] ?(?P<day>\d\d?) ?[日일]",
    )
]
_HALF_DAY = r" ?[AaPp](?:\.[Mm]\.|[Mm]\b)"
_ZONE = r"Z\b| ?(?:UTC|GMT)(?:[+-]\d\d?(?::?\d\d)?)?\b| (?:[ECMP][SD]T|[CEW]ES?T|BST|JST)\b"
_OFFSET = r" ?[+-](?:0\d|1[0-4]):?[034][05]\b"
_TIME = re.compile(
    # Only a time with seconds takes a bare offset, because `09:00-11:00` is two times.
    rf"(?<![\d:.+])(?<!:\d\d:\d\d-)(?P<clock>\d\d?:\d\d(?P<seconds>:\d\d(?:\.\d{{1,6}})?)?(?![:\d])(?:{_HALF_DAY})?"
    rf"|\d\d?(?:\.\d\d)?{_HALF_DAY}|\d\d?h\d\d\b|\d\d?\.\d\d(?= Uhr))(?P<zone>{_ZONE}|(?(seconds){_OFFSET}|(?!)))?"
)
_JOINT = re.compile(r"T|[\s,@-]{1,4}(?:[^\W\d_]{1,3}\s){0,2}")  # Between a date and its time: ", at ", " a las ".
_PARSER_LOCK = threading.Lock()  # dateparser changes its shared settings while it works.


def find_dates(text: str, locale: str | None) -> list[TypedMention]:
    """Dates with a day, month and year. Where nothing tells day from month, the day is first and the other a rival."""
    mentions = _in_figures(text, locale)
    for pattern in _SPELT_OUT:
        for match in pattern.finditer(text):
            month = match["month"]
            number = int(month) if month.isdecimal() else month_numbers(locale).get(month.lower())
            if number and (value := _date(match["year"], str(number), match["day"])):
                mentions.append(mention_at(text, match.span(), value))
    # In `3 March 20 14`, or `10 May 5, 2024`, the longest reading is the one that is meant.
    kept: list[TypedMention] = []
    for mention in sorted(mentions, key=lambda mention: mention.span):
        if not kept or kept[-1].span[1] <= mention.span[0]:
            kept.append(mention)
        elif len(mention.spelling) > len(kept[-1].spelling):
            kept[-1] = mention
    return kept


def _in_figures(text: str, locale: str | None) -> list[TypedMention]:
    found = [(match, _readings(match, locale)) for match in _IN_FIGURES.finditer(text)]
    shown = {order for _, readings in found if len(readings) == 1 for order in readings} - {"YMD"}
    settled = date_order(locale) if locale else shown.pop() if len(shown) == 1 else None
    mentions = []
    for match, readings in found:
        values = list(readings.values())
        if order := settled or (match["mark"] == "." and "DMY"):  # No country puts the month first with full stops.
            values = [readings[order]] if order in readings else values
        if values:
            mentions.append(mention_at(text, match.span(), *values[:2]))
    return mentions


def _readings(match: re.Match[str], locale: str | None) -> dict[str, str]:
    """The date in each order that gives one."""
    first, second, third = match.group("first", "second", "third")
    readings = {"DMY": _date(third, second, first), "MDY": _date(third, first, second)}
    if len(first) == 4 or (locale and date_order(locale) == "YMD"):
        readings["YMD"] = _date(first, second, third)
    return {order: value for order, value in readings.items() if value}


def _date(year: str, month: str, day: str) -> str | None:
    if len(year) == 1 or len(month) > 2 or len(day) > 2:
        return None
    figures = f"{int(year):0{len(year)}}-{int(month)}-{int(day)}"
    try:
        return datetime.strptime(figures, "%Y-%m-%d" if len(year) == 4 else "%y-%m-%d").date().isoformat()
    except ValueError:
        return None


def find_times(text: str, locale: str | None) -> list[TypedMention]:
    """Times of day, with a zone only where the text gives one."""
    return [
        mention_at(text, match.span(), value)
        for match in _TIME.finditer(text)
        if (value := _time(re.sub(r"^(\d+)[.h](?=\d)", r"\1:", match["clock"]), match["zone"] or ""))
    ]


@lru_cache(maxsize=4096)
def _time(clock: str, zone: str) -> str | None:
    import dateparser

    with _PARSER_LOCK:
        parsed = dateparser.parse(
            f"2000-01-01 {clock} {zone}", languages=["en"], settings={"PARSERS": ["absolute-time"]}
        )
    return parsed.isoformat().partition("T")[2].replace("+00:00", "Z") if parsed else None


def find_datetimes(text: str, locale: str | None) -> list[TypedMention]:
    """A date with a time right beside it, on either side."""
    mentions = []
    times = find_times(text, locale)
    for day in find_dates(text, locale):
        following = bisect_left(times, day.span, key=lambda time: time.span)
        for time in times[max(0, following - 1) : following + 1]:
            (start, gap_start), (gap_end, end) = sorted([day.span, time.span])
            if gap_start <= gap_end and _JOINT.fullmatch(text, gap_start, gap_end):
                rival = day.rival and f"{day.rival}T{time.value}"
                mentions.append(mention_at(text, (start, end), f"{day.value}T{time.value}", rival))
    return mentions
