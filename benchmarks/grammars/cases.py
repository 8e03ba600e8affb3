"""Files of cases: one `{"name", "schema", "tests": [{"valid", "data"}]}` a line, plain or compressed with xz."""

import json
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Case = dict[str, Any]


def read_cases(path: str | Path) -> Iterator[Case]:
    opener: Any = lzma.open if str(path).endswith(".xz") else open
    with opener(path, "rt", encoding="utf-8") as lines:
        yield from (json.loads(line) for line in lines if line.strip())
