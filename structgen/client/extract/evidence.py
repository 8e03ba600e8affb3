"""What a text holds that could bear a value out: its words, and its dates, times and numbers."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import compress, count

from structgen.client.extract.convert.kinds import find, shows_zone
from structgen.client.extract.convert.mention import TypedMention
from structgen.client.extract.documents import Document
from structgen.client.extract.lazy import lazy_property
from structgen.client.extract.splitting import Span

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese: each character is a word.
_WORD = re.compile(rf"[{_UNSPACED}]|\d+|(?:[^\W\d_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963])+")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_PLURAL = re.compile(r"(?<=...)(?:ies|es|[esy])$")
_ALIKE = 0.82  # "centre" is "center", and "pepper" is not "pepperoni".


class Evidence:
    """One text, searched on demand. `document` is the whole of which it is a chunk."""

    def __init__(self, text: str, locale: str | None, document: Document | None = None) -> None:
        self.text = text
        self.document = document or Document(text)
        self._locale = locale
        self._typed: dict[str, list[TypedMention]] = {}
        self._named: dict[tuple[str, ...], dict[str, list[Span]]] = {}

    def typed(self, kind: str) -> list[TypedMention]:
        """The mentions of a kind of value."""
        if kind not in self._typed:
            self._typed[kind] = find(kind, self.text, self._locale, self.document.text)
        return self._typed[kind]

    def may_have_zone(self) -> bool:
        """Whether a time zone could come from the document, and need not be invented."""
        return bool(self.document.images) or shows_zone(self.typed("time:optional"))

    def places(self, phrase: str) -> list[Span]:
        """Where a phrase's words follow one another, give or take accents and endings, or else where it is copied."""
        wanted = [self._positions(word) for word in words_of(phrase)]
        if not (wanted and all(wanted)):
            return self.copies(phrase)
        rarest = min(range(len(wanted)), key=lambda n: len(wanted[n]))
        starts = sorted(at - rarest for at in wanted[rarest])
        return [
            (self._words[at].start(), self._words[at + len(wanted) - 1].end())
            for at in starts
            if all(at + n in found for n, found in enumerate(wanted))
        ] or self.copies(phrase)

    def copies(self, phrase: str) -> list[Span]:
        """Where a phrase stands in any case, spacing and punctuation, other than inside a word or a number."""
        if not (wanted := _letters(phrase)):  # A sign, such as that of a currency.
            return [match.span() for match in re.finditer(re.escape(phrase), self.text)] if phrase.strip() else []
        letters = self._all_letters
        spans, at = [], letters.find(wanted)
        while at >= 0:
            span = self._offsets[at], self._offsets[at + len(wanted) - 1] + 1
            is_cut = any(0 < edge < len(self.text) and _is_joined(self.text[edge - 1 : edge + 1]) for edge in span)
            spans += [] if is_cut else [span]
            at = letters.find(wanted, at + (1 if is_cut else len(wanted)))
        return spans

    def share_found(self, phrase: str) -> float:
        """The share of a phrase's letters that are in words which the text has somewhere."""
        words = words_of(phrase)
        return sum(len(word) for word in words if self._positions(word)) / max(1, sum(map(len, words)))

    def named(self, labels: Sequence[str]) -> dict[str, list[Span]]:
        """The labels that the text names, with their places.

        "red peppers" does not name "peppers" as well, nor does "Australia" name "Austria".
        """
        if not labels:
            return {}
        if (key := tuple(labels)) not in self._named:
            found = {label: self._label_places(label) for label in labels if self._may_name(label)}
            copied = {label: {*self.copies(label)} for label, places in found.items() if places}
            claimed = set().union(*copied.values())
            found = {
                label: [at for at in found[label] if at in own or at not in claimed] for label, own in copied.items()
            }
            inner, reached = set(), -1
            for span in sorted({span for places in found.values() for span in places}, key=lambda s: (s[0], -s[1])):
                if span[1] <= reached:
                    inner.add(span)
                reached = max(reached, span[1])
            own = {label: [span for span in places if span not in inner] for label, places in found.items()}
            self._named[key] = {label: places for label, places in own.items() if places}
        return self._named[key]

    def _may_name(self, label: str) -> bool:
        """A quick test that most labels fail, and none that has a place."""
        letters, wordings = _forms(label)
        if letters in self._all_letters:
            return True
        for words in wordings:
            for word in words:
                if word[:2] not in self._index or not self._positions(word):
                    break
            else:
                return True
        return False

    def _label_places(self, label: str) -> list[Span]:
        places = self.places(label)
        if not places and _CAMEL_CASE.search(label):
            places = self.places(_CAMEL_CASE.sub(" ", label))
        is_code = label.isupper() and len(label) <= 2  # "us" does not name "US", nor "it's" the size "S".
        return [place for place in places if not (is_code and self.text[slice(*place)].islower())]

    @lazy_property
    def _all_letters(self) -> str:
        """The text's letters and digits."""
        return _letters(self.text)

    @lazy_property
    def _offsets(self) -> list[int]:
        """Where each of them stands."""
        if self.text.isascii():
            return list(compress(count(), map(str.isalnum, self.text)))
        return [offset for offset, piece in enumerate(map(_letters_of_character, self.text)) for _ in piece]

    @lazy_property
    def _words(self) -> list[re.Match[str]]:
        return list(_WORD.finditer(self.text))

    @lazy_property
    def _index(self) -> dict[str, dict[str, set[int]]]:
        """The positions of each word, under its first two letters."""
        index: dict[str, dict[str, set[int]]] = {}
        for position, match in enumerate(self._words):
            word = _stem(match[0])
            index.setdefault(word[:2], {}).setdefault(word, set()).add(position)
        return index

    def _positions(self, word: str) -> set[int]:
        near = self._index.get(word[:2], {})
        if not near or word in near or len(word) < 4 or word.isdigit():
            return near.get(word, set())
        return set().union(*(near[other] for other in _alike(word, tuple(near))))


def words_of(text: str) -> list[str]:
    """The words of a text, without case, accents and plural endings."""
    return [_stem(word) for word in _WORD.findall(text)]


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


_letters_of_character = lru_cache(maxsize=8192)(_letters)


@lru_cache(maxsize=4096)
def _forms(label: str) -> tuple[str, set[tuple[str, ...]]]:
    """A label's letters, and its words with and without its camel case undone."""
    return _letters(label), {tuple(words_of(form)) for form in (label, _CAMEL_CASE.sub(" ", label))}


@lru_cache(maxsize=4096)
def _alike(word: str, others: tuple[str, ...]) -> list[str]:
    """The texts of one job set the same few words against each label."""
    return get_close_matches(word, others, cutoff=_ALIKE)


def _is_joined(pair: str) -> bool:
    """Scripts without letter case often lack spaces or attach particles, so any cut in them may be a word's edge."""
    return pair.isdigit() or all(character.lower() != character.upper() for character in pair)


@lru_cache(maxsize=65536)
def _stem(word: str) -> str:
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", word.casefold()))
    return _PLURAL.sub("", bare)
