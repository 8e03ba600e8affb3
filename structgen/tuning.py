"""What `structgen tune` takes, and the file that it puts beside a PEFT adapter. Engine and clients read that file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

FILE_NAME = "structgen.json"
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
        version = data.get("format") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise ValueError(f"its {FILE_NAME} was not written by structgen tune")
        if version > VERSION:
            raise ValueError(f"it was tuned by a newer structgen (format {version}); upgrade to use it")
        names = [field.name for field in fields(cls)]
        if missing := [name for name in names if name not in data]:
            raise ValueError(f"its {FILE_NAME} lacks {missing[0]!r}")
        return cls(**{name: data[name] for name in names})

    @classmethod
    def read(cls, folder: str | Path) -> Tuning | None:
        """That of a local folder, or None if it has none. Raises ValueError with the cause."""
        path = Path(folder, FILE_NAME)
        if not path.is_file():
            if Path(folder, CHECKPOINT).is_file():
                raise ValueError("its tuning has not ended; run the same `structgen tune` command again to go on")
            return None
        try:
            return cls.from_json(json.loads(path.read_bytes()))
        except (OSError, json.JSONDecodeError, UnicodeError) as error:
            raise ValueError(f"its {FILE_NAME} cannot be read: {error}") from None

    def to_json(self) -> dict[str, Any]:
        return {"format": VERSION, **asdict(self)}

    def write(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(json.dumps(self.to_json(), indent=1) + "\n", encoding="utf-8")
