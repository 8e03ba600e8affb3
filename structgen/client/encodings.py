"""Turning bytes into text. chardet decides how; a guess at anything but Unicode is told to the user."""

from collections.abc import Callable

from structgen.client.errors import InputError

SAMPLE_BYTES = 2**22  # How much of a file's start to give `encoding_of`. The rest is not looked at.

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # chardet's names for a file with a byte-order mark.
_UNICODE = (*_MARKED, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_LEGACY = {
    "cp1252": "Windows-1252, Western",
    "cp1250": "Windows-1250, Central European",
    "cp1251": "Windows-1251, Cyrillic",
    "cp932": "Shift JIS, Japanese",
    "gb18030": "Chinese",
}
_CANDIDATES = ("ascii", *_UNICODE, *_LEGACY)
_REMEDY = "save it as UTF-8 or name its encoding with --encoding"


def encoding_of(
    data: bytes,
    name: str,
    notify: Callable[[str], None],
    given: str | None = None,
    *,
    trust_unicode: bool = False,
    remedy: str = _REMEDY,
) -> str:
    """The codec for a file that begins with `data`. Raises an InputError, which does not name it, if it is no text.

    A byte-order mark outranks the encoding given, and with `trust_unicode` so does any Unicode. `remedy` is for a file
    that `--encoding` does not apply to.
    """
    import chardet

    # A byte less than the sample, so that chardet knows that the last character may be cut in two.
    found = chardet.detect(data, max_bytes=SAMPLE_BYTES - 1, include_encodings=_CANDIDATES, compat_names=False)
    guess = found["encoding"]
    if guess is None and found["mime_type"] != "application/octet-stream":
        raise InputError(f"it is not text but {found['mime_type']}")
    if given and guess not in (("ascii", *_UNICODE) if trust_unicode else _MARKED):
        return given
    if guess is None:
        raise InputError(f"it looks like a binary file; if it is text, {remedy}")
    if guess in _LEGACY:
        notify(f"{name} is not Unicode; reading it as {guess} ({_LEGACY[guess]}). If that guess is wrong, {remedy}.")
    return "utf-8" if guess == "ascii" else guess


def decode(
    data: bytes, name: str, notify: Callable[[str], None], given: str | None = None, *, remedy: str = _REMEDY
) -> str:
    """The text of a whole file, with its line ends as they are. Raises an InputError, which does not name the file."""
    encoding = encoding_of(data, name, notify, given, remedy=remedy)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"it is not valid text in {encoding} at byte {error.start}; {remedy}") from None
    except LookupError:  # An e-mail may name any.
        raise InputError(f"its encoding, {encoding}, is unknown; {remedy}") from None
