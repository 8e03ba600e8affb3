"""Where in a JSON value a text stands, followed from lexeme to lexeme."""

import json

from jsonpointer import escape

# A step for each open array or object, outermost first: an index, a key's lexeme, or None while a key is due.
Steps = tuple[int | bytes | None, ...]


def after_lexeme(path: Steps, lexeme: bytes) -> Steps:
    """The path one lexeme on. It is empty before the value and after it."""
    if lexeme in (b"[", b"{"):
        return (*path, 0 if lexeme == b"[" else None)
    if lexeme in (b"]", b"}"):
        return path[:-1]
    if path and lexeme == b",":
        return (*path[:-1], path[-1] + 1 if isinstance(path[-1], int) else None)
    return (*path[:-1], lexeme) if awaits_key(path) else path


def awaits_key(path: Steps) -> bool:
    """Whether the string that is open, or opens next, is a key."""
    return path[-1:] == (None,)


def pointer_of(path: Steps) -> str:
    """The JSON pointer of the value at a path that awaits no key."""
    return "".join(f"/{escape(json.loads(step)) if isinstance(step, bytes) else step}" for step in path)
