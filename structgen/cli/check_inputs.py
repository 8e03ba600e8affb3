"""Reads the constraints and instances that `structgen check` is given."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from structgen.cli.messages import say
from structgen.client.encodings import decode
from structgen.client.errors import InputError

_JSON_LINES = (".jsonl", ".ndjson")
_GRAMMARS = (".gbnf", ".ebnf", ".lark")


class UnusableInputError(Exception):
    """An argument names nothing that can be read."""


class FileInstance(NamedTuple):
    """Its file, and then the fields of the grammars' `Instance`."""

    file: str
    expected: str
    text: str
    first_line: int
    is_file: bool


def read_constraints(names: list[str], skip: list[str]) -> list[tuple[str, str, str]]:
    """The name, kind and text of each. Within a folder, the files and folders in `skip` are passed over."""
    skipped = {Path(name).resolve() for name in skip}
    found = []
    for name in names:
        if ":" in name and not Path(name).exists():
            found.append((name, "json_schema", _class_schema(name)))
        else:
            found += [read_constraint(str(path)) for path in _files(name, (".json", *_GRAMMARS), skipped)]
    return found


def read_constraint(name: str, kind: str | None = None) -> tuple[str, str, str]:
    """Without a `kind`, a grammar is known by its suffix, and a tag by its `type`."""
    text = _read(Path(name))
    kind = kind or ("ebnf" if name.lower().endswith(_GRAMMARS) else None)
    with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError):
        if kind is None and json.loads(text)["type"] == "structural_tag":
            kind = "structural_tag"
    return name, kind or "json_schema", text


def read_instances(names: list[str], expected: str, is_json: bool) -> Iterator[FileInstance]:
    """Instances that are not JSON may be files of any name. In JSON Lines, each is a string."""
    for path in (path for name in names for path in _files(name, (".json", *_JSON_LINES) if is_json else (), set())):
        text, has_lines = _read(path), path.suffix.lower() in _JSON_LINES
        if (is_json or has_lines) and not text.strip():
            raise UnusableInputError(f"{path} is empty")
        if not has_lines:
            yield FileInstance(str(path), expected, text, 1, not is_json)
        for number, line in enumerate(text.split("\n") if has_lines else (), 1):
            if line.strip():
                yield FileInstance(str(path), expected, line if is_json else _string(line, path, number), number, False)


def _string(line: str, path: Path, number: int) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(line), str):
            return value
    raise UnusableInputError(f"{path}:{number}: an instance of a regex, grammar or tag must be a JSON string")


def _files(name: str, suffixes: tuple[str, ...], skipped: set[Path]) -> list[Path]:
    root = Path(name)
    if not root.is_dir():
        return [root]
    found = [
        path
        for path in sorted(root.rglob("*"))
        if (not suffixes or path.suffix.lower() in suffixes)
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
        and skipped.isdisjoint((path.resolve(), *path.resolve().parents))
    ]
    if not found:
        raise UnusableInputError(f"{name} holds no {' or '.join(suffixes) or 'visible'} file")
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
