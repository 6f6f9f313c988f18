"""Writes the bytes of a lowered program. native/runtime/records.h describes them."""

import struct
import zlib
from array import array
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERSION = 1
HEADER = struct.Struct("<8sIIQ")  # magic, version, CRC-32 of the records, their size
_MAGIC = b"TMPROGRM"
_TYPE_AND_COUNT = struct.Struct("<cI")

FieldValue = int | float | str | bytes | list[int] | NDArray[Any] | None
"""An array holds int32 or float32. A field that is None is left out."""


def record(kind: str, fields: Mapping[str, FieldValue]) -> bytes:
    encoded = [
        _name(name) + _elements(value) for name, value in fields.items() if value is not None
    ]
    return b"".join([_name(kind), bytes([len(encoded)]), *encoded])


def seal(records: Iterable[bytes]) -> bytes:
    """Joins records into a program, behind a header with its version and checksum."""
    body = b"".join(records)
    return HEADER.pack(_MAGIC, VERSION, zlib.crc32(body), len(body)) + body


@cache
def _name(name: str) -> bytes:
    return bytes([len(name)]) + name.encode("ascii")


def _elements(value: int | float | str | bytes | list[int] | NDArray[Any]) -> bytes:
    if isinstance(value, bytes):
        return _TYPE_AND_COUNT.pack(b"b", len(value)) + value
    if isinstance(value, str):
        return _TYPE_AND_COUNT.pack(b"s", len(value)) + value.encode("ascii")
    if isinstance(value, float):
        return struct.pack("<cIf", b"f", 1, value)
    if isinstance(value, list):
        return _TYPE_AND_COUNT.pack(b"q", len(value)) + array("q", value).tobytes()
    if isinstance(value, np.ndarray):
        return _TYPE_AND_COUNT.pack(value.dtype.char.encode(), value.size) + value.tobytes()
    return struct.pack("<cIq", b"q", 1, value)
