"""What `structgen tune` takes, and the file that it puts beside a PEFT adapter. Engine and clients read that file."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FILE_NAME = "structgen.json"
ADAPTER_FILES = _CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# In the `auto_mapping` of PEFT's config, which PEFT keeps and has no use for beside a task type.
MARK = {"made_by": "structgen tune"}
CHECKPOINT = "unfinished/checkpoint.safetensors"
VERSION = 1
DEFAULT_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Label:
    """A text and its right record."""

    place: str  # How a message names the row.
    text: str
    record: Any


@dataclass(frozen=True)
class Tuning:
    """What an adapter was trained for, and how well it did. It holds no document's text."""

    base_model: str
    base_revision: str | None
    base_sample: dict[str, list[float]]  # The first weights of a layer, which know the model under any name.
    schema: dict[str, Any]
    prompt: list[dict[str, str]]  # The messages before the user's, which is the document and nothing else.
    locale: str | None
    chunk_tokens: int
    scores: dict[str, Any]  # "rows" that were held out, and by field the F1 "before" and "after".
    trained_on: list[str]  # A digest of each text, so that those rows are never taken as evidence.
    weights_digest: str

    @classmethod
    def from_json(cls, data: Any) -> Tuning:
        """Raises ValueError with the cause."""
        from pydantic import TypeAdapter, ValidationError

        version = data.get("format") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise ValueError(f"its {FILE_NAME} was not written by structgen tune")
        if version > VERSION:
            raise ValueError(f"it was tuned by a newer structgen (format {version}); upgrade to use it")
        try:
            return TypeAdapter(cls).validate_python(data)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"its {FILE_NAME} is damaged at {fault['loc'][0]!r}: {fault['msg']}") from None

    @classmethod
    def read(cls, folder: str | Path) -> Tuning | None:
        """That of a local folder, or None if `tune` did not make it. Raises ValueError unless the folder is whole."""
        path = Path(folder, FILE_NAME)
        if not path.is_file():
            if Path(folder, CHECKPOINT).is_file():
                raise ValueError("its tuning has not ended; run the same `structgen tune` command again to go on")
            if _is_marked(Path(folder, _CONFIG)):
                raise ValueError(f"it lacks {FILE_NAME}, which has its schema and prompt; copy the whole folder")
            return None
        try:
            tuning = cls.from_json(json.loads(path.read_bytes()))
        except (OSError, json.JSONDecodeError, UnicodeError) as error:
            raise ValueError(f"its {FILE_NAME} cannot be read: {error}") from None
        tuning._check_adapter(Path(folder))
        return tuning

    def _check_adapter(self, folder: Path) -> None:
        """Other weights would have learnt from other rows, and a job would take them for this model."""
        if missing := [name for name in ADAPTER_FILES if not (folder / name).is_file()]:
            raise ValueError(f"it lacks {missing[0]}; copy the whole folder")
        try:
            digest = digest_of_weights(folder)
        except OSError as error:
            raise ValueError(f"its {_WEIGHTS} cannot be read: {error.strerror}") from None
        if digest != self.weights_digest:
            raise ValueError(f"its {_WEIGHTS} is cut short, changed or of another run; copy the whole folder again")

    def to_json(self) -> dict[str, Any]:
        return {"format": VERSION, **asdict(self)}

    def write(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(json.dumps(self.to_json(), indent=1) + "\n", encoding="utf-8")


def digest_of_weights(folder: Path) -> str:
    with (folder / _WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_marked(path: Path) -> bool:
    with suppress(OSError, ValueError):  # Whatever loads the adapter tells of that.
        config = json.loads(path.read_bytes())
        return isinstance(config, dict) and config.get("auto_mapping") == MARK
    return False
