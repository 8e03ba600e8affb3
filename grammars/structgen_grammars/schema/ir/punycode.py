"""The Punycode labels that are written in host names.

Whether a label is valid depends on the characters that it decodes to, which no regular expression can work out. So
these are two families that are known to be: Latin names with one accented letter, and top-level domains.
"""

import itertools
import string
from collections import defaultdict

_MAX_PLAIN_CHARS = 16
_ACCENTED = ((0xDF, 0xF6), (0xF8, 0xFF))  # The small letters of Latin-1
_DIGITS = string.ascii_lowercase + string.digits
# None is written from right to left, which would restrict the name's other labels.
_TOP_LEVEL = """рф рус москва онлайн сайт укр бел бг ею срб мкд қаз мон ελ ευ հայ გე 中国 中國 香港 澳門 台湾
台灣 新加坡 公司 网络 网址 在线 中文网 한국 コム みんな ไทย ລາວ भारत বাংলা இந்தியா ලංකා"""


def labels() -> str:
    """A pattern for them."""
    listed = (name.encode("punycode").decode() for name in _TOP_LEVEL.split())
    return f"xn--({'|'.join([*map(_with_one_accent, range(1, _MAX_PLAIN_CHARS + 1)), *listed])})"


def _with_one_accent(length: int) -> str:
    """The plain characters, then a number in three digits that says which letter goes where (RFC 3492)."""
    plain = f"[a-z0-9]{{{length}}}" if length < 6 else f"[a-z0-9]{{4}}[a-z0-9-]{{{length - 5}}}[a-z0-9]"
    places = length + 1
    numbers = (number for low, high in _ACCENTED for number in range((low - 128) * places, (high - 127) * places))
    seconds: dict[tuple[str, int], str] = defaultdict(str)  # By the first digits that go with them, and the third
    for (third, second), run in itertools.groupby(numbers, lambda number: divmod((number - 1) // 35 - 1, 35)):
        seconds["".join(_DIGITS[1 + (number - 1) % 35] for number in run), third] += _DIGITS[1 + second]
    return f"{plain}-({'|'.join(f'[{first}][{second}]{_DIGITS[third]}' for (first, third), second in seconds.items())})"
