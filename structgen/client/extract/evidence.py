"""What a text holds that could bear a value out: its words, and its dates, times and numbers."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property, lru_cache

from structgen.client.extract.convert.kinds import find, shows_zone
from structgen.client.extract.convert.mention import TypedMention
from structgen.client.extract.documents import Document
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
        self._document = document or Document(text)
        self._locale = locale
        self._typed: dict[str, list[TypedMention]] = {}
        self._named: dict[tuple[str, ...], dict[str, list[Span]]] = {}

    def typed(self, kind: str) -> list[TypedMention]:
        """The mentions of a kind of value."""
        if kind not in self._typed:
            self._typed[kind] = find(kind, self.text, self._locale, self._document.text)
        return self._typed[kind]

    def may_have_zone(self) -> bool:
        """Whether a time zone could come from the document, and need not be invented."""
        return bool(self._document.images) or shows_zone(self.typed("time:optional"))

    def places(self, phrase: str) -> list[Span]:
        """Where a phrase's words follow one another, give or take case, accents, punctuation and endings."""
        wanted = [self._positions(word) for word in words_of(phrase)]
        starts = (
            [at for at in sorted(wanted[0]) if all(at + n in found for n, found in enumerate(wanted))] if wanted else []
        )
        return [(self._words[at].start(), self._words[at + len(wanted) - 1].end()) for at in starts]

    def share_found(self, phrase: str) -> float:
        """The share of a phrase's letters that are in words which the text has somewhere."""
        words = words_of(phrase)
        return sum(len(word) for word in words if self._positions(word)) / max(1, sum(map(len, words)))

    def named(self, labels: Sequence[str]) -> dict[str, list[Span]]:
        """The labels that the text names, with their places. "red peppers" does not name "peppers" as well."""
        if (key := tuple(labels)) not in self._named:
            found = {label: self.places(label) or self.places(_CAMEL_CASE.sub(" ", label)) for label in labels}
            inner, reached = set(), -1
            for span in sorted({span for places in found.values() for span in places}, key=lambda s: (s[0], -s[1])):
                if span[1] <= reached:
                    inner.add(span)
                reached = max(reached, span[1])
            own = {label: [span for span in places if span not in inner] for label, places in found.items()}
            self._named[key] = {label: places for label, places in own.items() if places}
        return self._named[key]

    @cached_property
    def _words(self) -> list[re.Match[str]]:
        return list(_WORD.finditer(self.text))

    @cached_property
    def _index(self) -> dict[str, dict[str, set[int]]]:
        """The positions of each word, under its first two letters."""
        index: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        for position, match in enumerate(self._words):
            word = _stem(match[0])
            index[word[:2]][word].add(position)
        return index

    def _positions(self, word: str) -> set[int]:
        near = self._index.get(word[:2], {})
        if word in near or len(word) < 4 or word.isdigit():
            return near.get(word, set())
        return set().union(*(near[other] for other in get_close_matches(word, near, cutoff=_ALIKE)))


def words_of(text: str) -> list[str]:
    """The words of a text, without case, accents and plural endings."""
    return [_stem(word) for word in _WORD.findall(text)]


@lru_cache(maxsize=65536)
def _stem(word: str) -> str:
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", word.casefold()))
    return _PLURAL.sub("", bare)
