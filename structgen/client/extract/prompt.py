"""The conversation that asks for a record. All that comes before the document's own part is the same each time."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Sequence

from structgen.client.extract.demonstrations import DEMONSTRATIONS
from structgen.client.extract.examples import Example
from structgen.client.extract.field_list import LONGEST_CHOICE, outline
from structgen.client.extract.schemas import Schema
from structgen.client.http.protocol import Json

TASK = "Extract the fields below from the text and answer in JSON. Use only what the text says."
NULL_RULE = "If the text does not mention a field, its value is null."
IMAGE_TEXT = "(see the image)"
_SHORT_CHOICE = 130  # Characters. A small model copies a longer list of labels from its top, whatever the text says.


class Prompt:
    """The task, the caller's instructions, the fields and the worked examples, then the document.

    `hides_long_lists` and `demonstrates` are for a model that guesses.
    """

    def __init__(
        self,
        schema: Schema,
        instructions: str = "",
        *,
        hides_long_lists: bool = False,
        demonstrates: bool = False,
        quotes: bool = True,
    ) -> None:
        self._is_verbatim = schema.is_verbatim
        self._opening = _opening(
            outline(schema, _SHORT_CHOICE if hides_long_lists else LONGEST_CHOICE, quotes=quotes), instructions
        )
        self._before: list[Json] = []
        for fields, pairs in DEMONSTRATIONS if demonstrates else ():
            self._before += _turns(_opening(fields), [(text, json.dumps(record)) for text, record in pairs])

    def messages(self, text: str, examples: Sequence[Example] = ()) -> list[Json]:
        """The conversation for a document. It has no system turn, which some chat templates refuse."""
        pairs = [*((example.text, example.answer) for example in examples), (self._shown(text), "")]
        return [*self._before, *_turns(self._opening, pairs)[:-1]]

    def _shown(self, text: str) -> str:
        """Models read composed accents best, but a verbatim value must be spelt as its source is."""
        return text if self._is_verbatim else unicodedata.normalize("NFC", text)

    @staticmethod
    def correction(answer: str, refusal: str) -> list[Json]:
        """The messages that follow an answer which a validator refused."""
        request = f"That answer was refused: {refusal}\nRead the text again and give the corrected JSON."
        return [_message("assistant", answer), _message("user", request)]


def _opening(fields: str, instructions: str = "") -> str:
    task = f"{TASK} {NULL_RULE}" if "| null" in fields or "null |" in fields else TASK
    return "\n\n".join(filter(None, (task, instructions.strip(), fields)))


def _turns(opening: str, pairs: Sequence[tuple[str, str]]) -> list[Json]:
    turns: list[Json] = []
    for text, answer in pairs:
        turns += [_message("user", f"Text: {text}" if turns else f"{opening}\n\nText: {text}")]
        turns += [_message("assistant", answer)]
    return turns


def _message(role: str, content: str) -> Json:
    return {"role": role, "content": content}
