"""A reasoning model's thinking: its markers, whether a reply will have any, and parting it from the answer."""

from dataclasses import replace

from structgen.engine.wire.requests import Thinking
from structgen.server.openai.pieces import WhitespaceRun, unsettled_start

EXACT_GAP = "\n\n"  # All that may stand between the thinking and an answer whose own whitespace counts.

_THINK = Thinking("<think>", "</think>")
_MISTRAL = Thinking("[THINK]", "[/THINK]")
_BY_FLAG = {
    # These think even where neither they nor their templates write the opener.
    **dict.fromkeys(("deepseek-r1", "deepseek_r1", "qwen3-thinking"), replace(_THINK, begun=True)),
    **dict.fromkeys(("deepseek-v3", "glm45", "qwen3"), _THINK),
    "mistral": _MISTRAL,
    "none": None,
}


def thinking_style(parser_flag: str, template: str) -> Thinking | None:
    """The style that --reasoning-parser names, or with "auto" the one whose markers the chat template has."""
    if parser_flag != "auto":
        return _BY_FLAG[parser_flag]
    return next((style for style in (_THINK, _MISTRAL) if style.opener in template or style.closer in template), None)


def expected_thinking(style: Thinking, prompt: str, continued: str, *, switched_off: bool) -> Thinking | None:
    """What the prompt leaves to come. `continued` is the text of the message that the reply carries on, if any.

    Only the prompt's end is read, since a user's text may hold the markers too.
    """
    ending = prompt.rstrip()
    if ending.endswith(style.opener) or continued.rfind(style.opener) > continued.rfind(style.closer):
        return replace(style, begun=True)
    if continued or switched_off or ending.endswith(style.closer):
        return None
    return style


class ThinkingReader:
    """Parts text into thinking and answer as it arrives, and drops the whitespace next to the markers."""

    def __init__(self, thinking: Thinking, *, exact_answer: bool) -> None:
        """An exact answer, such as the match of a regex, keeps any whitespace that it starts with."""
        self._thinking = thinking
        self._exact_answer = exact_answer
        self._held = ""
        self._run = WhitespaceRun()
        self._trims_start = True
        self._read = self._read_start

    @property
    def num_held(self) -> int:
        """How many of the last characters have not been placed yet."""
        return len(self._held) + self._run.length

    def push(self, text: str) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        if (passed := self._run.passed(text, self._held)) is None:
            return "", ""
        self._held += passed
        return self._read()

    def flush(self) -> tuple[str, str]:
        """What was held back in case it became a marker."""
        held, self._held = self._held + self._run.rest(), ""
        is_thought = self._read == self._read_thought or (self._read == self._read_start and self._thinking.begun)
        return (self._trimmed(held.rstrip()), "") if is_thought else ("", held)

    def _read_start(self) -> tuple[str, str]:
        opener = self._thinking.opener
        start = self._held if self._exact_answer and not self._thinking.begun else self._held.lstrip()
        if start.startswith(opener):
            self._held, self._read = start[len(opener) :], self._read_thought
        elif opener.startswith(start):
            return "", ""
        elif self._thinking.begun:
            self._read = self._read_thought
        else:
            self._trims_start, self._read = False, self._read_answer
        return self._read()

    def _read_thought(self) -> tuple[str, str]:
        thought, closer, rest = self._held.partition(self._thinking.closer)
        if not closer:
            settled = unsettled_start(self._held, self._thinking.closer)
            thought, self._held = self._held[:settled], self._held[settled:]
            return self._trimmed(thought), ""
        thought = self._trimmed(thought.rstrip())
        self._held, self._trims_start = rest, not self._exact_answer
        self._read = self._read_gap if self._exact_answer else self._read_answer
        return thought, self._read()[1]

    def _read_gap(self) -> tuple[str, str]:
        if self._held != EXACT_GAP and EXACT_GAP.startswith(self._held):
            return "", ""
        self._held, self._read = self._held.removeprefix(EXACT_GAP), self._read_answer
        return self._read()

    def _read_answer(self) -> tuple[str, str]:
        answer, self._held = self._held, ""
        return "", self._trimmed(answer)

    def _trimmed(self, text: str) -> str:
        if self._trims_start:
            text = text.lstrip()
            self._trims_start = not text
        return text
