"""For readers that hold text back until they know whether a marker comes."""

_LONG_RUN = 256


class WhitespaceRun:
    """Keeps the tokens of a long run of whitespace from a reader, which would search all that it holds for each."""

    def __init__(self) -> None:
        self.length = 0
        self._parts: list[str] = []

    def passed(self, text: str, held: str) -> str | None:
        """The text for a reader that holds `held`, with any that was kept before it; or None, if it is kept."""
        self._parts.append(text)
        self.length += len(text)
        return None if len(held) > _LONG_RUN and not text.strip() else self.rest()

    def rest(self) -> str:
        parts, self._parts, self.length = self._parts, [], 0
        return "".join(parts)


def unsettled_start(text: str, marker: str) -> int:
    """Where the tail begins that could still turn out to be whitespace followed by the marker."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    partial = next((start for start in starts if marker.startswith(text[start:])), len(text))
    return len(text[:partial].rstrip())
