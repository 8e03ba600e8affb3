"""The typed cells of a spreadsheet or a Parquet file, as JSON data."""

from __future__ import annotations

import math
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.schemas import plain_data


def plain_cell(value: Any) -> Any:
    """Dates and times become ISO 8601 text, and a decimal keeps its digits. NaN is how pandas writes "missing"."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): plain_cell(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_cell(item) for item in value]
    if isinstance(value, Decimal):
        return exact_json.loads(format(value, "f"))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # Some writers do not mark their strings as such.
    if isinstance(value, date | time):
        return value.isoformat()
    return plain_data(value) if isinstance(value, timedelta) else str(value)
