"""What the commands that handle documents share: their way of printing, and of reading their arguments."""

import argparse
import codecs
import re
import sys

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(message: str, *, to_stdout: bool = False) -> None:
    """Print a message. It may quote a file or a server, so control characters are shown and not obeyed."""
    stream = sys.stdout if to_stdout else sys.stderr
    shown = _CONTROL.sub(lambda match: repr(match[0])[1:-1], message)
    encoding = stream.encoding or "utf-8"
    print(shown.encode(encoding, errors="backslashreplace").decode(encoding), file=stream)


def positive(text: str) -> int:
    """The type of an argument that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, got {text!r}")
    return int(text)


def share(text: str) -> float:
    """The type of an argument that is a probability or a part of a whole."""
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, got {text!r}")


def locale_name(name: str) -> str | None:
    from structgen.client.extract.convert.locales import checked_locale

    try:
        return checked_locale(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("locale ")) from None


def delimiter(text: str) -> str:
    """The type of an argument that parts a table's cells. A tab is hard to type, so it has two spellings."""
    character = "\t" if text.lower() in ("tab", "\\t") else text
    if len(character) != 1 or character in '"\r\n ':
        raise argparse.ArgumentTypeError(f"must be 'tab', or one character that is no quote or space, got {text!r}")
    return character


def encoding_name(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
    return codecs.lookup(name).name
