"""The output folder: a checkpoint while tuning runs, and the adapter once it has ended."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from structgen.client.errors import InputError
from structgen.tuning import ADAPTER_FILES, CHECKPOINT, FILE_NAME

_VERSION = "1"  # Of the checkpoint.


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int  # The next to take.
    before: dict[str, Any]  # The untuned model's scores.
    state: dict[str, Tensor]


class Folder:
    """An adapter that the folder already holds stays whole until the new one is ready."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self.path = path
        self._checkpoint = path / CHECKPOINT
        self.unfinished = self._checkpoint.parent
        self._overwrite = overwrite
        if path.is_file() or (path / "config.json").exists():
            raise InputError(f"{path} is a file or holds a model; name a folder for the adapter alone")
        if self.unfinished.exists() and not self._is_ours():
            raise InputError(f"{self.unfinished} holds other files, and tuning needs that name; choose another folder")
        has_adapter = any((path / name).exists() for name in (FILE_NAME, *ADAPTER_FILES))
        if has_adapter and not (overwrite or self._checkpoint.exists()):
            raise InputError(f"{path} already holds an adapter; pass --overwrite to replace it, or name another folder")

    def progress(self, settings: str) -> Progress | None:
        """That of an earlier run, if it had the same digest of its settings."""
        if not self._checkpoint.exists():
            return None
        try:
            with safe_open(self._checkpoint, "pt") as file:
                notes = file.metadata()
                if (notes["format"], notes["settings"]) == (_VERSION, settings):
                    state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
                    return Progress(int(notes["step"]), json.loads(notes["before"]), state)
            cause = "is of a run with other labels or settings, or by another release"
        except SafetensorError as error:
            cause = f"is damaged ({error})"
        if not self._overwrite:
            raise InputError(f"{self._checkpoint} {cause}; pass --overwrite to start again")
        return None

    def keep(self, settings: str, progress: Progress) -> None:
        """A kill leaves the last checkpoint or this one."""
        self.unfinished.mkdir(parents=True, exist_ok=True)
        notes = {"format": _VERSION, "settings": settings, "step": str(progress.step)}
        draft = self._checkpoint.with_suffix(".draft")
        try:
            save_file(progress.state, draft, notes | {"before": json.dumps(progress.before)})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        draft.replace(self._checkpoint)

    def finish(self) -> None:
        """Move the adapter into place. Its own file goes first and comes last, so it never describes other weights."""
        (self.path / FILE_NAME).unlink(missing_ok=True)
        for name in (*ADAPTER_FILES, FILE_NAME):
            (self.unfinished / name).replace(self.path / name)
        shutil.rmtree(self.unfinished)

    def _is_ours(self) -> bool:
        return self._checkpoint.exists() or all(
            file.name.startswith((".tmp", "checkpoint.")) for file in self.unfinished.iterdir()
        )
