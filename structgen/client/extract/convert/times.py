"""Times of day, with the half of the day and the zone that the text gives."""

import re
import threading
from dataclasses import replace
from functools import lru_cache

from structgen.client.extract.convert.locales import AM, PM, day_periods, is_english_name, zone_offsets
from structgen.client.extract.convert.mention import TypedMention, mention_at

_DAY_MINUTES = 24 * 60
_HALF_DAY = r"[AaPp](?:\.\s?[Mm]\b\.?|[Mm]\b)"
_CLOCK = (
    r"(?<![\d.+])(?<!\d:)(?P<hour>\d\d?)(?::(?=\d\d)|h(?=\d\d\b)"
    rf"|\.(?=\d\d(?: Uhr|[^\S\n]?{_HALF_DAY}))|(?=[^\S\n]?{_HALF_DAY}))"
    r"(?P<minute>\d\d)?(?:(?P<seconds>:\d\d(?:\.\d{1,6})?)(?:(?<=\.\d{6})\d+)?)?(?!:?\d)"
)
_OFFSET = r"(?:0\d|1[0-4]):?[034][05]\b(?!:\d)"
_ZONE = (
    r"(?P<utc>Z\b|[^\S\n]?(?P<bracket>\()?(?:UTC|GMT)"
    r"(?: ?(?P<shift>[+−-](?:1[0-4]|0?\d)(?::?\d\d)?)\b(?!:\d| ?(?:UTC|GMT)))?\b(?(bracket)\)))"
    # `09:00-11:00` is two times, so a minus is an offset only after seconds or in ISO 8601.
    rf"| ?(?P<offset>(?:\+|(?(seconds)-|(?(iso)-|(?!)))){_OFFSET})"
)
_ZONE_NAME = re.compile(r"[^\S\n]([A-Z]{2,5})\b")
_RANGE = re.compile(r"\s?[-–—~～]\s?| [^\W\d_]{1,5} ")
_GERMAN_AM = re.compile(r" am (?:(?P<noun>[A-ZÄÖÜ][a-zäöüß]+)|\d\d?\.)")  # "at the", and not "before noon".
_PARSER_LOCK = threading.Lock()  # dateparser changes its shared settings while it works.


def find_times(text: str, locale: str | None) -> list[TypedMention]:
    """Times of day, with a zone only where the text gives one."""
    matches = list(_pattern(locale).finditer(text))
    mentions = []
    for index, match in enumerate(matches):
        minutes = _minutes(match, locale)
        for other in matches[max(0, index - 1) : index + 2] if _period(match, locale) is None else ():
            minutes = _in_range(minutes, match, other, locale)
        if int(match["minute"] or 0) < 60 and (mention := _mention(match, minutes, locale)):
            mentions.append(mention)
    return mentions


@lru_cache(maxsize=32)
def _pattern(locale: str | None) -> re.Pattern[str]:
    before, after = (
        "|".join(re.escape(word).replace(r"\ ", r"\s") for word in sorted(words, key=len, reverse=True))
        for words in day_periods(locale)
    )
    return re.compile(
        rf"(?:(?P<before>(?i:{before}))\s?)?(?P<iso>(?<=\dT))?{_CLOCK}"
        rf"(?:[^\S\n]?(?P<after>{_HALF_DAY}|(?i:{after})(?!\w)))?(?:{_ZONE})?"
    )


def _period(match: re.Match[str], locale: str | None) -> float | None:
    """The middle of the part of the day that stands beside a time, in minutes."""
    word = " ".join((match["after"] or match["before"] or "").lower().split())
    if re.fullmatch(_HALF_DAY, word):
        return AM if word[0] == "a" else PM
    before, after = day_periods(locale)
    return after.get(word, before.get(word))


def _minutes(match: re.Match[str], locale: str | None) -> int:
    minutes, middle = int(match["hour"]) * 60 + int(match["minute"] or 0), _period(match, locale)
    if middle is None or not 1 <= int(match["hour"]) <= 12:
        return minutes
    return min(_halves(minutes), key=lambda one: min((one - middle) % _DAY_MINUTES, (middle - one) % _DAY_MINUTES))


def _halves(minutes: int) -> tuple[int, int]:
    return minutes % 720, minutes % 720 + 720


def _in_range(minutes: int, match: re.Match[str], other: re.Match[str], locale: str | None) -> int:
    """In `2:30-4:30 pm` one word serves both ends. The range is then the shorter of the two that it may be."""
    first, last = sorted([match, other], key=re.Match.start)
    is_served = last["after"] if match is first else first["before"]
    if not (is_served and 1 <= int(match["hour"]) <= 12 and _RANGE.fullmatch(match.string, first.end(), last.start())):
        return minutes
    end, direction = _minutes(other, locale), 1 if match is first else -1
    return min(_halves(minutes), key=lambda one: (end - one) * direction % _DAY_MINUTES)


def _mention(match: re.Match[str], minutes: int, locale: str | None) -> TypedMention | None:
    text, (start, end), seconds = match.string, match.span(), match["seconds"] or ""
    zone, doubt = match["offset"] or (f"UTC{match['shift'] or ''}".replace("−", "-") if match["utc"] else ""), None
    if not zone and (name := _ZONE_NAME.match(text, end)):
        offsets = zone_offsets(name[1], locale)
        if len(offsets) == 1:
            (zone,), end = offsets, name.end()
        elif offsets or re.fullmatch("[ECMP]T", name[1]):  # These four change with the season.
            end, doubt = name.end(), f"the time zone {name[1]} has more than one meaning, so it was not applied"
    if not (value := _time(minutes, seconds, zone)):
        return None
    german = match["after"] == "am" and match["minute"] and _GERMAN_AM.match(text, match.start("after") - 1)
    if german and not is_english_name(german["noun"] or "") and (locale or "de").startswith("de"):
        as_written = _time(int(match["hour"]) * 60 + int(match["minute"]), seconds, "") or value
        return mention_at(text, (start, german.start()), as_written, None if locale else value)
    return replace(mention_at(text, (start, end), value), doubt=doubt)


@lru_cache(maxsize=4096)
def _time(minutes: int, seconds: str, zone: str) -> str | None:
    import dateparser

    with _PARSER_LOCK:
        parsed = dateparser.parse(
            f"2000-01-01 {minutes // 60:02}:{minutes % 60:02}{seconds} {zone}",
            languages=["en"],
            settings={"PARSERS": ["absolute-time"]},
        )
    return parsed.isoformat().partition("T")[2].replace("+00:00", "Z") if parsed else None
