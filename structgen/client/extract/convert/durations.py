"""Lengths of time, such as `90 minutes`, `1h 30m` or `three (3) years`."""

import re
import unicodedata
from fractions import Fraction

from structgen.client.extract.convert.locales import time_units
from structgen.client.extract.convert.mention import TypedMention, mention_at

_COUNT = r"(?:\d{1,9}[ -])?[1-9][/⁄][2-9]|(?:\d{1,9} ?)?[¼-¾⅓⅔]|\d{1,9}(?:[.,]\d\d?)?"
_PART = re.compile(rf"(?<![\d.,:/⁄])\(?(?P<count>{_COUNT})\)?[\s-]?(?P<unit>[^\W\d_]++)")
_BARE_MINUTES = re.compile(r"[0-5]\d(?!\w)| [0-5]\d(?![.,:/-]?\w| \w|%)")  # The end of `1h30`.
_JOINT = re.compile(r"[\s,]{0,3}(?:(?:and|und|y|et|e|en|i|и|och|ve|dan)\s)?")
_SIZES = {  # Months have no length in seconds, so the two are counted apart.
    "year": ("months", 12),
    "month": ("months", 1),
    "week": ("seconds", 604_800),
    "day": ("seconds", 86_400),
    "hour": ("seconds", 3600),
    "minute": ("seconds", 60),
    "second": ("seconds", 1),
}


def find_durations(text: str, locale: str | None) -> list[TypedMention]:
    """Neighbouring parts in ever smaller units are one duration."""
    runs: list[list[tuple[re.Match[str], str]]] = []
    order = list(_SIZES)
    for match in _PART.finditer(text):
        if unit := time_units(locale).get(match["unit"].lower()):
            last, last_unit = runs[-1][-1] if runs else (match, unit)
            if order.index(last_unit) >= order.index(unit) or not _JOINT.fullmatch(text, last.end(), match.start()):
                runs.append([])
            runs[-1].append((match, unit))
    mentions = []
    for run in runs:
        totals = {"months": Fraction(0), "seconds": Fraction(0)}
        for match, unit in run:
            measure, size = _SIZES[unit]
            totals[measure] += _count(match["count"]) * size
        end = match.end()
        if unit == "hour" and (minutes := _BARE_MINUTES.match(text, end)):
            totals["seconds"] += int(minutes[0]) * 60
            end = minutes.end()
        if not any(total % 1 for total in totals.values()):
            mentions.append(mention_at(text, (run[0][0].start(), end), _iso(*map(int, totals.values()))))
    return mentions


def _count(figures: str) -> Fraction:
    spaced = re.sub("[¼-¾⅓⅔]", lambda sign: " " + unicodedata.normalize("NFKD", sign[0]), figures)
    return sum(map(Fraction, spaced.translate(str.maketrans("⁄,-", "/. ")).split()), Fraction(0))


def _iso(months: int, seconds: int) -> str:
    days, seconds = divmod(seconds, 86_400)
    calendar = _parts({"Y": months // 12, "M": months % 12, "D": days})
    clock = _parts({"H": seconds // 3600, "M": seconds // 60 % 60, "S": seconds % 60})
    return f"P{calendar}T{clock}" if clock else f"P{calendar or 'T0S'}"


def _parts(counts: dict[str, int]) -> str:
    """RFC 3339 lets no unit be skipped between two others, so only the zeros at the ends go."""
    text = "".join(f"{count}{letter}" for letter, count in counts.items())
    return re.sub(r"^(0\D)+|(?<=\D)(0\D)+$", "", text)
