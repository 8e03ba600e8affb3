"""The conversation that asks for a record. All that comes before the document is the same each time."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from structgen.client.errors import InputError
from structgen.client.extract.field_list import blank_record, in_schema_order, outline
from structgen.client.extract.schemas import Schema, plain_data
from structgen.client.http.protocol import Json

TASK = "Extract the fields below from the text and answer in JSON. Use only what the text says."
NULL_RULE = "If the text does not mention a field, its value is null."
IMAGE_TEXT = "(see the image)"
NO_TEXT = "There is nothing more to say about it."


class Prompt:
    """The task, the caller's instructions, the fields and the worked examples, then the document."""

    def __init__(self, schema: Schema, instructions: str, examples: Iterable[tuple[str, Any]]) -> None:
        blank = blank_record(schema)
        task = f"{TASK} {NULL_RULE}" if blank else TASK
        self._opening = "\n\n".join(filter(None, (task, instructions.strip(), outline(schema))))
        shown = [_checked_example(number, example, schema) for number, example in enumerate(examples, 1)]
        if blank:
            # Small models fill in every field unless they have just seen a null, and lean on the last answer shown.
            shown.append((NO_TEXT, blank))
        self._shown: list[Json] = []
        for text, record in shown:
            self._shown += [_question(text), _message("assistant", json.dumps(record, ensure_ascii=False))]

    def messages(self, text: str) -> list[Json]:
        """The conversation for a document. It has no system turn, which some chat templates refuse."""
        first, *rest = [*self._shown, _question(text)]
        return [_message("user", f"{self._opening}\n\n{first['content']}"), *rest]

    @staticmethod
    def correction(answer: str, refusal: str) -> list[Json]:
        """The messages that follow an answer which a validator refused."""
        request = f"That answer was refused: {refusal}\nRead the text again and give the corrected JSON."
        return [_message("assistant", answer), _message("user", request)]


def _checked_example(number: int, example: Any, schema: Schema) -> tuple[str, Any]:
    if not (isinstance(example, tuple | list) and len(example) == 2 and isinstance(example[0], str)):
        raise InputError(f"example {number} must be a pair of a text and its record")
    record = plain_data(example[1])
    for path, message in schema.violations(record):
        raise InputError(f"example {number} does not fit the schema at /{'/'.join(map(str, path))}: {message}")
    return example[0].strip(), in_schema_order(record, schema, schema.json)


def _question(text: str) -> Json:
    return _message("user", f"Text: {text}")


def _message(role: str, content: str) -> Json:
    return {"role": role, "content": content}
