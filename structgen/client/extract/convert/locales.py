"""What a locale says of dates, numbers and units. Babel is imported on first use, since many jobs need none of it."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

from structgen.client.errors import InputError

if TYPE_CHECKING:
    from babel import Locale

# Months and units are recognised in these languages when no locale is given.
_COMMON_LANGUAGES = ("en", "de", "es", "fr", "it", "nl", "pl", "pt", "ru", "sv", "tr", "id")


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
