"""Keeps lowered constraints across restarts.

An entry is one file: a checksum, a line of JSON, and the program. The checksum also covers the key and our own code.
Value spaces are pickles, which must not be loaded from a folder, so a constraint that comes with them is not kept.
"""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

from structgen_grammars.constraint import Constraint, Lowered

MAX_DISK_BYTES = 1 << 30
_SUFFIX = ".structgen-grammar"  # Trimming deletes no file of another name.
_BLOCK_BYTES = 4096  # What even a small file takes.
_log = logging.getLogger(__name__)


class DiskCache:
    """Safe to share between processes. An entry that is damaged, or from other code, is a miss."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = MAX_DISK_BYTES) -> None:
        self._folder = Path(folder)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot use {folder} as the grammar cache folder: {error.strerror}") from None
        self._max_bytes = max_bytes
        self._code = _code_digest()
        self._bytes_until_trim = 0

    def get(self, key: str, constraint: Constraint) -> Lowered | None:
        """The entry, or None."""
        path = self._folder / (key + _SUFFIX)
        try:
            checksum, body = path.read_bytes().split(b"\n", 1)
            if checksum != self._checksum(key, body):
                return None
            fields, program = body.split(b"\n", 1)
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            path.touch()
        backend, sites = json.loads(fields)
        return Lowered(key, constraint, backend, program, sites=sites)

    def put(self, lowered: Lowered) -> None:
        """Store the entry. A full or read-only disk costs only the caching."""
        if lowered.spaces:
            return
        body = json.dumps([lowered.backend, lowered.sites]).encode() + b"\n" + lowered.program
        try:
            # A file left by a killed writer has the same suffix, so that it is trimmed in its turn.
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=_SUFFIX, delete=False) as file:
                file.write(self._checksum(lowered.key, body) + b"\n" + body)
            os.replace(file.name, self._folder / (lowered.key + _SUFFIX))
            self._bytes_until_trim -= len(body) + _BLOCK_BYTES
            if self._bytes_until_trim <= 0:
                self._trim()
        except OSError as error:
            _log.warning("Could not write to the grammar cache in %s: %s", self._folder, error)

    def _checksum(self, key: str, body: bytes) -> bytes:
        return hashlib.sha256(self._code + key.encode() + body).hexdigest().encode()

    def _trim(self) -> None:
        """Delete the least recently used entries, leaving room for the writes until the next trim."""
        self._bytes_until_trim = self._max_bytes // 16
        entries = []
        for path in self._folder.glob("*" + _SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size + _BLOCK_BYTES, path))
        room = self._max_bytes - self._bytes_until_trim
        for _, size, path in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)


def _code_digest() -> bytes:
    """Changes with the compiler's source and the mask engines' versions, any of which may change a program."""
    digest = hashlib.sha256(" ".join(map(version, ("llguidance", "xgrammar", "outlines-core"))).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
