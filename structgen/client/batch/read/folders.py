"""Which files of a folder are documents."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

# Hidden files, what Windows and macOS leave in a folder, and what Office keeps beside a file that is open.
_NO_DOCUMENT = re.compile(r"(?is)\..*|thumbs\.db|desktop\.ini|__macosx|icon\r|~\$.*|~.*\.tmp")


def files_in(folder: Path, skip: Collection[Path]) -> Iterator[Path]:
    """Those of its subfolders too, by name. `skip` holds resolved paths."""
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if _NO_DOCUMENT.fullmatch(name) or path.resolve() in skip:
            continue
        if path.is_dir() and not path.is_symlink():
            yield from files_in(path, skip)
        else:
            yield path
