"""Reads the keys of one JSON object of a structural tag, with errors that say where."""

from __future__ import annotations

from typing import Any

import jsonpointer

from structgen_grammars.errors import GrammarError, UnsupportedSchemaError

_REQUIRED: Any = object()
_TYPE_NAMES = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "an object"}


class Fields:
    """Null counts as absent. `finish` refuses any key that was not read, so none is dropped silently."""

    def __init__(self, value: Any, pointer: str) -> None:
        if not isinstance(value, dict):
            raise GrammarError("must be an object", pointer)
        self.pointer = pointer
        self._unread = {key: item for key, item in value.items() if item is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def take(self, key: str, *types: type, default: Any = _REQUIRED) -> Any:
        """The value of a key, which must have one of the types."""
        if key not in self._unread:
            if default is _REQUIRED:
                raise GrammarError(f"{key!r} is required", self.pointer, key)
            return default
        value = self._unread.pop(key)
        if type(value) not in types:
            raise self.error(key, f"must be {' or '.join(_TYPE_NAMES[kind] for kind in types)}")
        return value

    def strings(self, key: str, default: Any = _REQUIRED) -> tuple[str, ...]:
        """A list of strings, none of them empty."""
        values = self.take(key, list, default=default)
        if not all(isinstance(value, str) and value for value in values):
            raise self.error(key, "must be a list of strings that are not empty")
        return tuple(values)

    def tokens(self, key: str, default: Any = _REQUIRED) -> tuple[int | str, ...]:
        """A list of tokens, each an id or a spelling."""
        values = self.take(key, list, default=default)
        if not all(type(value) in (int, str) for value in values):
            raise self.error(key, "must be a list of token ids and strings")
        return tuple(values)

    def count(self, key: str) -> int | None:
        """An integer that is not negative, if there is one."""
        value = self.take(key, int, default=None)
        if value is not None and value < 0:
            raise self.error(key, "must not be negative")
        return value

    def pairs(self, key: str, *types: type) -> list[tuple[Any, Fields]]:
        """A list of at least one pair, of a value with one of the types and an object."""
        values = self.take(key, list)
        if not values:
            raise self.error(key, "must not be empty")
        for index, pair in enumerate(values):
            if not (isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in types and pair[0] != ""):
                first = " or ".join(_TYPE_NAMES[kind] for kind in types)
                cause = f"must be a list of {first} that is not empty, and a format"
                raise GrammarError(cause, f"{self.pointer}/{key}/{index}", key)
        return [(first, Fields(value, f"{self.pointer}/{key}/{i}/1")) for i, (first, value) in enumerate(values)]

    def child(self, key: str) -> Fields:
        """An object."""
        return Fields(self.take(key, dict), f"{self.pointer}/{key}")

    def children(self, key: str) -> list[Fields]:
        """A list of at least one object."""
        values = self.take(key, list)
        if not values:
            raise self.error(key, "must not be empty")
        return [Fields(value, f"{self.pointer}/{key}/{index}") for index, value in enumerate(values)]

    def finish(self) -> None:
        """Refuse what is left, unless it asks for nothing."""
        for key, value in self._unread.items():
            if not (value is False or value == []):
                raise self.error(key, "the key is not supported", UnsupportedSchemaError)

    def error(self, key: str, problem: str, kind: type[GrammarError] = GrammarError) -> GrammarError:
        """An error about one key's value."""
        return kind(problem, f"{self.pointer}/{jsonpointer.escape(key)}", key)
