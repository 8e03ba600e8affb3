"""Telling a failure that the machine caused, and that a later try may escape, from any other."""

import errno
from collections.abc import Iterator

_NO_DESCRIPTORS = "the server has no file descriptors left"
_SHORTAGES: dict[int | None, str] = {
    errno.EMFILE: _NO_DESCRIPTORS,
    errno.ENFILE: _NO_DESCRIPTORS,
    errno.EAGAIN: "the server can start no more threads or processes just now",
    errno.ENOMEM: "the server is short of memory",
}


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, the one that it was raised for, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def shortage_behind(error: BaseException) -> str | None:
    """What ran out, in words, if that is why the error was raised."""
    numbers = (cause.errno for cause in causes(error) if isinstance(cause, OSError))
    return next(filter(None, map(_SHORTAGES.get, numbers)), None)
