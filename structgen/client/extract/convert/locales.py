"""What a locale says of dates, numbers and units. Babel is imported on first use, since many jobs need none of it."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from structgen.client.errors import InputError

if TYPE_CHECKING:
    from babel import Locale

# Months and units are recognised in these languages when no locale is given.
_COMMON_LANGUAGES = ("en", "de", "es", "fr", "it", "nl", "pl", "pt", "ru", "sv", "tr", "id")
_DAY_PERIOD_LANGUAGES = ("en", "ja", "ko", "zh", "zh_Hant")  # Likewise the words for morning and afternoon.
AM, PM = 359.5, 1079.5  # The middle of each half of the day, in minutes.


def checked_locale(name: str | None) -> str | None:
    """A locale's name as Babel spells it: `en-GB` is `en_GB`."""
    if name is None:
        return None
    from babel import Locale, UnknownLocaleError

    try:
        return str(Locale.parse(name.replace("-", "_")))
    except (AttributeError, ValueError, UnknownLocaleError):
        raise InputError(f"locale must be a language with an optional region, such as en-GB, got {name!r}") from None


def _languages(locale: str | None) -> list[Locale]:
    from babel import Locale

    return [Locale.parse(name) for name in ((locale, "en") if locale else _COMMON_LANGUAGES)]


def date_order(locale: str) -> str:
    """The order of a date in figures: "DMY", "MDY" or "YMD"."""
    from babel.dates import get_date_format

    pattern = get_date_format("short", locale).pattern.upper()
    return "".join(sorted("DMY", key=pattern.find))


def date_marks(locale: str) -> str:
    """What stands between the parts of a date in figures."""
    from babel.dates import get_date_format

    return "".join(mark for mark in "./-" if mark in get_date_format("short", locale).pattern)


def is_english_name(word: str) -> bool:
    """Whether a word is an English month or day of the week."""
    (english, *_) = _languages("en")
    tables = (english.months["format"], english.days["format"])
    return any(word in names.values() for widths in tables for names in widths.values())


@lru_cache(maxsize=32)
def day_periods(locale: str | None) -> tuple[dict[str, float], dict[str, float]]:
    """The words for parts of the day that stand before a time, and those after it, each with its middle in minutes."""
    from babel import Locale

    before: dict[str, float] = {}
    after: dict[str, float] = {}
    for language in map(Locale.parse, (*_DAY_PERIOD_LANGUAGES, *filter(None, [locale]))):
        middles = {"am": AM, "pm": PM}
        for period, (rule, *_) in language.day_period_rules.get(None, {}).items():
            if "from" in rule:
                middles[period] = (rule["from"] + (rule["before"] - rule["from"]) % 86_400 / 2) / 60
        words = after if language.datetime_skeletons["hm"].pattern.startswith("h") else before
        for width in ("wide", "abbreviated"):
            for period, word in language.day_periods["format"][width].items():
                if period in middles and not (words is before and word.isascii()):
                    words.setdefault(" ".join(word.lower().split()), middles[period])
    return before, after


def zone_offsets(name: str, locale: str | None) -> set[str]:
    """What a time zone's abbreviation may mean: in the locale's country, or else in the US, or else anywhere."""
    country = _languages(locale)[0].territory if locale else None
    return next(filter(None, (_zones(place).get(name) for place in (country or "US", "US", None))), set())


@lru_cache(maxsize=32)
def _zones(country: str | None) -> dict[str, set[str]]:
    from babel.core import get_global
    from babel.dates import get_timezone

    offsets: dict[str, set[str]] = {}
    for zone, place in get_global("zone_territories").items():
        for month in (1, 7) if country in (None, place) and "/" in zone and not zone.startswith("Etc") else ():
            with suppress(LookupError):  # Babel may know of a newer zone than the time zone database does.
                moment = datetime(datetime.now().year, month, 15).astimezone(get_timezone(zone))
                offsets.setdefault(f"{moment:%Z}", set()).add(f"{moment:%z}")
    return offsets


@lru_cache(maxsize=32)
def currency_signs(locale: str | None) -> frozenset[str]:
    """Currencies' codes and symbols, without a full stop."""
    languages = [*_languages(locale), *_languages("en_PK")]  # The last is for the rupee's `Rs`.
    symbols = (symbol.rstrip(".") for language in languages for symbol in language.currency_symbols.values())
    return frozenset((*symbols, *languages[-1].currencies))


@lru_cache(maxsize=32)
def scale_words(locale: str | None, of_money: bool) -> dict[str, int]:
    """The power of ten of words such as "million". Only in a sum of money is `m` or `bin` likely to be one."""
    languages = _languages(locale or "en")
    if of_money:
        languages += [*_languages("en_GB"), *_languages(locale)]  # British English has `k`, `m` and `bn`.
    return {
        form.pattern.replace("'.'", "").strip("0 \u00a0\u202f"): len(size) - 1
        for language in reversed(languages)
        for width in (("long", "short") if of_money else ("long",))
        for forms in language.compact_decimal_formats.get(width, {}).values()
        for size, form in forms.items()
        if form.pattern.count("0") == 1
    }


def decimal_mark(locale: str) -> str:
    """The point or the comma."""
    from babel.numbers import get_decimal_symbol

    return get_decimal_symbol(locale)


@lru_cache(maxsize=32)
def month_numbers(locale: str | None) -> dict[str, int]:
    """The number of each month's name and abbreviation, in lower case and without a full stop."""
    names = {"sept": 9}
    for language in reversed(_languages(locale)):
        for widths in language.months.values():
            for number, name in (*widths["wide"].items(), *widths["abbreviated"].items()):
                names[name.lower().rstrip(".")] = number
    return names


@lru_cache(maxsize=32)
def time_units(locale: str | None) -> dict[str, str]:
    """The English name of the unit of time that each word or abbreviation stands for, by its lower case."""
    from babel.units import format_unit

    names = {"hrs": "hour", "mins": "minute", "secs": "second", "s": "second", "m": "minute", "h": "hour", "d": "day"}
    for language in _languages(locale):
        for unit in ("year", "month", "week", "day", "hour", "minute", "second"):
            for count in (1, 2, 5):  # Enough for each plural form.
                for length in ("long", "short") if language.language == "en" or locale else ("long",):
                    word = format_unit(count, f"duration-{unit}", length, locale=language).replace(str(count), "")
                    names.setdefault(word.strip().lower().rstrip("."), unit)
    return names
