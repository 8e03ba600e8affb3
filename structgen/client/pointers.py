"""JSON pointers into plain data."""

from collections.abc import Iterator
from typing import Any

from jsonpointer import escape


def child(pointer: str, key: str | int) -> str:
    """The pointer of a member or item of the value at `pointer`."""
    return f"{pointer}/{escape(str(key))}"


def children(value: Any) -> Iterator[tuple[str | int, Any]]:
    """The members or items of a value, by key or index. A leaf, which may be an empty container, has none."""
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value if isinstance(value, list) else ())


def is_within(pointer: str, outer: str) -> bool:
    """Whether `pointer` is `outer` or leads into it."""
    return pointer == outer or pointer.startswith(outer + "/")
