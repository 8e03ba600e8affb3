"""Finding a GGUF model: PATH.gguf, or REPO:FILE.gguf on the Hugging Face Hub. A large one is in several files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import huggingface_hub as hub
from gguf import GGUFReader

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_HEADER_BYTES = 64 * 2**20  # The largest vocabularies take a quarter of this.


@dataclass(frozen=True)
class GgufFile:
    repo: str | None
    name: str
    revision: str | None

    def fetch(self) -> Path:
        """The whole file."""
        return self._local() or Path(hub.hf_hub_download(str(self.repo), self.name, revision=self.revision))

    def identity(self) -> tuple[Any, ...]:
        """Changes whenever the content does."""
        local = self._local()
        if local is None:
            return self.repo, self.name, self._remote.commit_hash
        if self.repo:  # The cache has it under the commit's hash.
            return self.repo, self.name, local.parts[-len(Path(self.name).parts) - 1]
        return str(local.resolve()), local.stat().st_size, local.stat().st_mtime_ns

    @contextmanager
    def header(self) -> Iterator[GGUFReader]:
        """Its metadata, its list of tensors and those of RoPE. No other weight is fetched for it."""
        if local := self._local():
            yield _open(local)
            return
        with NamedTemporaryFile(buffering=0) as sparse:
            sparse.write(self._read(0, _HEADER_BYTES))
            sparse.truncate(self._remote.size)
            reader = _open(Path(sparse.name))
            for tensor in reader.tensors:
                if tensor.name.startswith("rope_"):
                    sparse.seek(tensor.data_offset)
                    sparse.write(self._read(tensor.data_offset, tensor.n_bytes))
            yield reader

    def _local(self) -> Path | None:
        if self.repo:
            cached = hub.try_to_load_from_cache(self.repo, self.name, revision=self.revision)
            return Path(cached) if isinstance(cached, str) else None
        if not Path(self.name).is_file():
            raise FileNotFoundError(f"there is no file {self.name}. One on the Hugging Face Hub is REPO:FILE.gguf.")
        return Path(self.name)

    @cached_property
    def _url(self) -> str:
        return hub.hf_hub_url(str(self.repo), self.name, revision=self.revision)

    @cached_property
    def _remote(self) -> Any:
        return hub.get_hf_file_metadata(self._url)

    def _read(self, start: int, count: int) -> bytes:
        span = {"Range": f"bytes={start}-{min(start + count, self._remote.size) - 1}"}
        headers = hub.utils.build_hf_headers(headers=span)
        with hub.get_session().stream("GET", self._url, headers=headers, follow_redirects=True, timeout=60) as reply:
            reply.raise_for_status()
            if reply.status_code != 206 and self._remote.size > count:
                raise OSError("the Hub's server does not send parts of files. Download it, and give its path.")
            return reply.read()


def files_of(path: str, revision: str | None) -> list[GgufFile]:
    """All parts, whichever of them `path` names."""
    repo, colon, name = path.partition(":")
    if not colon or Path(path).exists() or path.startswith(("/", ".", "~")):
        repo, name = "", path
    names = [name]
    if match := _PART.search(name):
        names = [f"{name[: match.start()]}-{part + 1:05d}-of-{match[1]}.gguf" for part in range(int(match[1]))]
    return [GgufFile(repo or None, name, revision) for name in names]


def _open(file: Path) -> GGUFReader:
    try:
        return GGUFReader(file)
    except (ValueError, IndexError) as error:
        if "GGMLQuantizationType" in str(error):
            raise ValueError(f"it has a type of tensor that the gguf package does not know: {error}") from error
        raise ValueError(f"it is cut short, or is no GGUF file ({error})") from error
