"""Files of cases: one `{"name", "schema", "tests": [{"valid", "data"}]}` a line, plain or compressed with xz."""

import json
import lzma
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

Case = dict[str, Any]


def read_cases(path: str | Path, start: int = 0, stop: int | None = None) -> Iterator[Case]:
    opener: Any = lzma.open if str(path).endswith(".xz") else open
    with opener(path, "rt", encoding="utf-8") as lines:
        yield from map(json.loads, islice(filter(str.strip, lines), start, stop))
