"""Dates, alone or with a time. Patterns find them: dateparser's own search is slow and takes any number for a date."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import date
from functools import lru_cache

import regex

from structgen.client.extract.convert.locales import date_marks, date_order, month_numbers
from structgen.client.extract.convert.mention import TypedMention, mention_at
from structgen.client.extract.convert.times import find_times

_IN_FIGURES = regex.compile(
    r"(?<!\d)(?:(?<!\d[./-])|(?<=-)(?=\d+[./])|(?<=/)(?=\d{4}-))"  # It may follow the first date of a range.
    r"(?P<first>\d{4}|\d\d?)(?P<mark>[./-]) ?(?P<second>\d\d?)(?P=mark) ?(?P<third>\d{4}|\d\d?)(?!\d|(?P=mark)\d)"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|[.º°])?"
_MONTH = r"(?P<month>\p{Thai}{1,3}\.\p{Thai}|[\p{L}\p{M}]{3,}+)\.?"
_GAP = r"[\s,./-]{0,4}"
_YEAR = r"['’]?(?P<year>\d{4}|\d\d(?![:.]\d|\s?(?:[ap]\.?\s?m|uhr)\b))(?!\d)"
_COUNT = r"(?<=\s)\d\d (?-i:\p{Ll})(?!\p{L}{0,2} \d)"  # As in `March 5, 10 people`, but not `5 May 24 at 9:00`.
_SPELT_OUT = [
    regex.compile(pattern, regex.IGNORECASE)
    for pattern in (
        rf"(?<!\d){_DAY}(?:\s+(?:day\s+of|of|de))?{_GAP}{_MONTH}(?:\s+del?)?{_GAP}{_YEAR}",
        rf"(?<![\p{{L}}\p{{M}}]){_MONTH}{_GAP}(?:the\s)?{_DAY}(?!\d){_GAP}(?!{_COUNT}){_YEAR}",
        rf"(?<!\d)(?P<year>\d{{4}})[-/]{_MONTH}[-/](?P<day>\d\d?)(?!\d)",
        r"(?<!\d)(?P<year>\d{4}) ?[年년] ?(?P<month>\d\d?) ?[月월] ?(?P<day>\d\d?) ?[日일]",
    )
]
_JOINT = regex.compile(r"T|[\s,@-]{1,4}(?:\p{L}{1,3}\s){0,2}|(?<=[日일])")  # Between a date and its time: ", at ".
_LONGEST_JOINT = 12
_YEARS_AHEAD = 10  # A year in two figures that is no further off than this is in our century.
_BUDDHIST_ERA = 543  # Thai years are ahead by this.


def find_dates(text: str, locale: str | None, document: str) -> list[TypedMention]:
    """Dates with a day, month and year. Where nothing tells day from month, the day is first and the other a rival."""
    mentions = _in_figures(text, locale, document) + _spelt_out(text, locale)
    # In `3 March 20 14`, or `10 May 5, 2024`, the longest reading is the one that is meant.
    kept: list[TypedMention] = []
    for mention in sorted(mentions, key=lambda mention: mention.span):
        if not kept or kept[-1].span[1] <= mention.span[0]:
            kept.append(mention)
        elif len(mention.spelling) > len(kept[-1].spelling):
            kept[-1] = mention
    return kept


def _spelt_out(text: str, locale: str | None) -> list[TypedMention]:
    mentions = []
    for pattern in _SPELT_OUT:
        for match in pattern.finditer(text):
            month = match["month"]
            number = int(month) if month.isdecimal() else month_numbers(locale).get(month.lower())
            if number and (values := _dates(match["year"], str(number), match["day"], locale)):
                mention = mention_at(text, match.span(), *values)
                if regex.match(_COUNT, text, pos=match.start("year")):
                    mention = replace(mention, doubt=f"the {match['year']} of {mention.spelling} may not be a year")
                mentions.append(mention)
    return mentions


def _in_figures(text: str, locale: str | None, document: str) -> list[TypedMention]:
    mentions = []
    for match in _IN_FIGURES.finditer(text):
        if not (readings := _readings(match, locale)):
            continue
        order = date_order(locale) if locale else _shown_order(document) if len(readings) > 1 else None
        if locale and order == "YMD" and match["mark"] not in date_marks(locale):
            order = None  # Canada writes 2024-03-05, which says nothing of 05/03/24.
        order = order or ("DMY" if match["mark"] == "." else "")  # No country puts the month first with full stops.
        likeliest, *others = [readings[order]] if order in readings else readings.values()
        values = [*dict.fromkeys([likeliest[0], *(other[0] for other in others), *likeliest])][:2]
        mentions.append(mention_at(text, match.span(), *values))
    return mentions


@lru_cache(maxsize=16)  # Each chunk of a document asks.
def _shown_order(document: str) -> str | None:
    """The order of the dates that can be read only one way, or else of those that are also spelt out, if they agree."""
    found = [_readings(match, None) for match in _IN_FIGURES.finditer(document)]
    if not (shown := _only_orders(found)):
        spelt = {mention.value for mention in _spelt_out(document, None)}
        shown = _only_orders([[order for order in readings if spelt & {*readings[order]}] for readings in found])
    return shown.pop() if len(shown) == 1 else None


def _only_orders(found: Iterable[Collection[str]]) -> set[str]:
    return {order for orders in found if len(orders) == 1 for order in orders} - {"YMD"}


def _readings(match: regex.Match[str], locale: str | None) -> dict[str, list[str]]:
    """The dates in each order that gives any."""
    first, second, third = match.group("first", "second", "third")
    readings = {"DMY": _dates(third, second, first, locale), "MDY": _dates(third, first, second, locale)}
    if len(first) == 4 or (locale and date_order(locale) == "YMD"):
        readings["YMD"] = _dates(first, second, third, locale)
    return {order: values for order, values in readings.items() if values}


def _dates(year: str, month: str, day: str, locale: str | None) -> list[str]:
    """The date in each year that may be meant, the likelier first."""
    if len(year) == 1 or len(month) > 2 or len(day) > 2:
        return []
    try:
        return [date(number, int(month), int(day)).isoformat() for number in _years(year, locale)]
    except ValueError:
        return []


def _years(figures: str, locale: str | None) -> list[int]:
    year, horizon = int(figures), date.today().year + _YEARS_AHEAD
    is_thai = (locale or "").partition("_")[0] == "th"
    if len(figures) == 4:
        return [year - _BUDDHIST_ERA if is_thai and year > 2400 else year]
    if 2000 + year <= horizon:
        return [2000 + year]
    if is_thai:
        return [2500 + year - _BUDDHIST_ERA, 1900 + year]
    if 2000 + year <= horizon + _YEARS_AHEAD:
        return [2000 + year, 1900 + year]
    return [1900 + year, 2000 + year] if year < 69 else [1900 + year]  # From 69 on, POSIX too takes the last century.


def find_datetimes(text: str, locale: str | None, document: str) -> list[TypedMention]:
    """A date with a time right beside it, on either side."""
    mentions = []
    times = {edge: time for time in find_times(text, locale) for edge in time.span}
    for day in find_dates(text, locale, document):
        near = range(day.span[0] - _LONGEST_JOINT, day.span[1] + _LONGEST_JOINT + 1)
        for time in dict.fromkeys(times[edge] for edge in near if edge in times):
            (start, gap_start), (gap_end, end) = sorted([day.span, time.span])
            if gap_start <= gap_end and _JOINT.fullmatch(text, gap_start, gap_end):
                rival = f"{day.rival or day.value}T{time.rival or time.value}"
                mention = mention_at(text, (start, end), f"{day.value}T{time.value}", rival)
                mentions.append(replace(mention, doubt=time.doubt or day.doubt))
    return mentions
