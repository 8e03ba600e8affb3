"""Reads the schemas and instances that `structgen check` is given."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from structgen.cli.messages import say
from structgen.client.encodings import decode
from structgen.client.errors import InputError

_JSON_LINES = (".jsonl", ".ndjson")


class UnusableInputError(Exception):
    """An argument names nothing that can be read."""


def read_schemas(names: list[str], skip: list[str]) -> list[tuple[str, str]]:
    """The name and JSON text of each schema. Within a folder, the files and folders in `skip` are passed over."""
    skipped = {Path(name).resolve() for name in skip}
    schemas = []
    for name in names:
        if ":" in name and not Path(name).exists():
            schemas.append((name, _class_schema(name)))
        else:
            schemas += [(str(path), _read(path)) for path in _files(name, (".json",), skipped)]
    return schemas


def read_instances(names: list[str]) -> Iterator[tuple[str, int, str]]:
    """The file, first line and text of each instance."""
    for path in (path for name in names for path in _files(name, (".json", *_JSON_LINES), set())):
        text = _read(path)
        if not text.strip():
            raise UnusableInputError(f"{path} is empty")
        lines = text.split("\n") if path.suffix.lower() in _JSON_LINES else [text]
        yield from ((str(path), number, line) for number, line in enumerate(lines, 1) if line.strip())


def _files(name: str, suffixes: tuple[str, ...], skipped: set[Path]) -> list[Path]:
    root = Path(name)
    if not root.is_dir():
        return [root]
    found = [
        path
        for path in sorted(root.rglob("*"))
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
        and skipped.isdisjoint((path.resolve(), *path.resolve().parents))
    ]
    if not found:
        raise UnusableInputError(f"{name} holds no {' or '.join(suffixes)} file")
    return found


def _read(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path), say, remedy="save it as UTF-8")
    except OSError as error:
        raise UnusableInputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise UnusableInputError(f"{path}: {error}") from None


def _class_schema(name: str) -> str:
    from structgen.client.batch.read.definitions import load_schema
    from structgen.client.extract.schemas import Schema

    try:
        with contextlib.redirect_stdout(sys.stderr):  # What the user's module prints must not spoil --json.
            return Schema(load_schema(name)).text
    except InputError as error:
        raise UnusableInputError(str(error).removeprefix("--schema ")) from None
