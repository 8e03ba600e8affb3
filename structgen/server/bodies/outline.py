"""Counting a JSON text's values and finding its separators, a slice at a time and without building anything."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from structgen.engine.errors import RequestError
from structgen.server.config import ServerConfig

SLICE_BYTES = 1 << 16

Raw = bytes | bytearray


def _table(characters: bytes) -> np.ndarray:
    return np.isin(np.arange(256), list(characters))


_DEPTH_CHANGE = _table(b"[{").astype(np.int8) - _table(b"]}")
_SEPARATES = _table(b",:")
_BEGINS_VALUE = _table(b'[{"tfn')
_BEGINS_NUMBER = _table(b"-0123456789")
_IN_NUMBER = _table(b"-+.eE0123456789")


@dataclass(frozen=True)
class Outline:
    """`separators` are the offsets of the commas and colons outside strings, and `depths` how deep each lies."""

    values: int  # Keys among them, but no numbers.
    numbers: int
    separators: np.ndarray
    depths: np.ndarray


def outline(raw: Raw, config: ServerConfig) -> Outline:
    """Raises a RequestError at the first slice that passes a limit."""
    values = numbers = num_separators = depth = 0
    separators, depths = [np.empty(0, np.min_scalar_type(len(raw)))], [np.empty(0, np.int16)]
    was_number = False
    for offsets, marks in _outside_strings(raw):
        levels = depth + np.cumsum(_DEPTH_CHANGE[marks])
        in_number, separates = np.append(was_number, _IN_NUMBER[marks]), _SEPARATES[marks]
        values += int(_BEGINS_VALUE[marks].sum())
        numbers += int((_BEGINS_NUMBER[marks] & ~in_number[:-1]).sum())
        num_separators += int(separates.sum())
        _check(config, int(levels.max()), values, numbers)
        if num_separators > values + numbers + SLICE_BYTES:  # Or commas alone could fill the memory.
            raise RequestError("the request body is not valid JSON: it has commas or colons with no value between")
        separators.append(offsets[separates].astype(separators[0].dtype))
        depths.append(levels[separates].astype(np.int16))
        depth, was_number = int(levels[-1]), in_number[-1]
    return Outline(values, numbers, np.concatenate(separators), np.concatenate(depths))


def _outside_strings(raw: Raw) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The offsets and the bytes of each slice, with a string's closing quote standing for all of it."""
    start, in_string = 0, False
    while start < len(raw):
        piece = raw[start : start + SLICE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if not in_string or b'"' in piece:
            codes = np.frombuffer(piece, np.uint8)
            inside = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
            in_string = bool(inside[-1])
            if len(offsets := np.flatnonzero(~inside)):
                yield start + offsets, codes[offsets]
        start += len(piece) + piece.endswith(b"\\")  # What that escapes is skipped.


def _check(config: ServerConfig, depth: int, values: int, numbers: int) -> None:
    if depth > config.max_json_depth:
        raise RequestError(f"the request body is nested deeper than --max-json-depth ({config.max_json_depth})")
    if values > config.max_json_values:
        cause = f"holds more strings, keys, lists and objects than --max-json-values ({config.max_json_values})"
        raise RequestError(f"the request body {cause}", status=413)
    if numbers > config.max_json_numbers:
        cause = f"holds more numbers than --max-json-numbers ({config.max_json_numbers})"
        raise RequestError(f"the request body {cause}", status=413)
