"""Opening `OUT.state`: in place, as a copy that may be changed freely, or anew where it is damaged."""

from __future__ import annotations

import shutil
import sqlite3
from collections.abc import Callable
from itertools import count
from pathlib import Path

from structgen.client.batch.damage import UnreadableStateError
from structgen.client.batch.journal import Journal
from structgen.client.errors import InputError

_PIECES = ("", "-wal")  # After a kill, the latest results are in the second.


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def unused_name(path: Path, suffix: str) -> Path:
    """The first of PATH.suffix, PATH.suffix1 and so on that does not exist."""
    return next(name for number in count() if not (name := beside(path, f"{suffix}{number or ''}")).exists())


def open_state(state: Path, *, may_replace: bool, notify: Callable[[str], None]) -> Journal:
    """The journal in a file. One that cannot be read is never deleted, since it may hold a person's verdicts."""
    state.parent.mkdir(parents=True, exist_ok=True)
    if journal := _readable(state, state, may_replace):
        return journal
    aside = unused_name(state, ".damaged")
    _carry(state, aside, Path.rename)
    notify(f"{state.name} cannot be read. It is kept as {aside.name}; any verdicts in it are not carried over.")
    return Journal(state)


def open_copy(state: Path, folder: Path, *, may_replace: bool) -> Journal:
    """What `open_state` would give, with all changes going to a folder."""
    copy = folder / "state"
    _carry(state, copy, shutil.copyfile)
    return _readable(copy, state, may_replace) or Journal(None)


def _carry(state: Path, target: Path, carry: Callable[[Path, Path], object]) -> None:
    for piece in _PIECES:
        if beside(state, piece).exists():
            carry(beside(state, piece), beside(target, piece))


def _readable(path: Path, shown: Path, may_replace: bool) -> Journal | None:
    try:
        return Journal(path)
    except UnreadableStateError as error:
        if may_replace:
            return None
        raise InputError(
            f"{shown} {error}. Put back a copy of it, or run `structgen extract` with --overwrite, which starts "
            "again and keeps this file aside"
        ) from None
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname != "SQLITE_BUSY":
            raise
        output = shown.with_suffix("")
        raise InputError(
            f"another run is writing {output}: end its `structgen extract` or `structgen review` first"
        ) from None
