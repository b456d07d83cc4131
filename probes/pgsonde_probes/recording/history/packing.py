"""Packs rows column by column, and JSON, into checksummed zstd frames."""

import json
import math
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, repeat
from operator import itemgetter, sub
from typing import Any

import zstandard

from ..model import HISTOGRAM_BUCKETS, Kind
from ..store.shuffle import shuffle_bytes, unshuffle_bytes

__all__ = ["Line", "pack_json", "pack_lines", "unpack_json", "unpack_lines"]

Line = tuple[Any, ...]
"""A Row's fields, and then the number of its second or part. The context is a volume's number for
it, and the histogram is an integer, so that two can be added."""

_FIELDS = 13
_CONTEXT, _PID, _KIND, _HISTOGRAM = 0, 1, 7, 11
_ORDER = itemgetter(_KIND, 12, 2, _CONTEXT, _PID)
_HISTOGRAM_BYTES = 4 * HISTOGRAM_BUCKETS
_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
_LENGTH = struct.Struct("<I")
_MOST_BYTES = 256 << 20
_compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)
_decompressor = zstandard.ZstdDecompressor()


def _inflate(frame: bytes) -> bytes:
    if not 0 <= zstandard.frame_content_size(frame) <= _MOST_BYTES:
        raise ValueError("a block has the wrong length")
    return _decompressor.decompress(frame)


def pack_json(value: object) -> bytes:
    """Dataclasses become objects."""
    return _compressor.compress(json.dumps(value, separators=(",", ":"), default=vars).encode())


def unpack_json(blob: bytes) -> Any:
    return json.loads(_inflate(blob))


def _pack_column(values: Sequence[int], field: int, kind: int, frames: list[bytes]) -> object:
    """Adds a frame unless all the values are the same, and returns how to get them back."""
    if (most := max(values)) == min(values):
        return most
    modulus, factor = 0, 1
    if field == _HISTOGRAM:
        width = _HISTOGRAM_BYTES
        data = b"".join([value.to_bytes(width, "little") for value in values])
    else:
        if field == _CONTEXT or (field == _PID and kind == Kind.CPU):  # these mostly rise
            modulus = most + 1
            values = [step % modulus for step in map(sub, values, (0, *values))]
        elif (factor := math.gcd(*values)) > 1:
            values = [value // factor for value in values]
        width = next(width for width in _CODES if not most // factor >> 8 * width)
        data = array(_CODES[width], values).tobytes()
    frames.append(_compressor.compress(shuffle_bytes(data, width)))
    return [len(frames[-1]), width, factor, modulus]


def pack_lines(lines: Iterable[Line]) -> bytes:
    """Their order is not kept."""
    frames: list[bytes] = []
    kinds = []
    for kind, group in groupby(sorted(lines, key=_ORDER), itemgetter(_KIND)):
        columns = list(zip(*group, strict=True))
        packed = [_pack_column(column, at, kind, frames) for at, column in enumerate(columns)]
        kinds.append([len(columns[0]), *packed])
    index = pack_json(kinds)
    return b"".join([_LENGTH.pack(len(index)), index, *frames])


def _unpack_column(frame: bytes, width: int, factor: int, modulus: int) -> Iterable[int]:
    data = unshuffle_bytes(_inflate(frame), width)
    if width == _HISTOGRAM_BYTES:
        return [
            int.from_bytes(data[at : at + width], "little") for at in range(0, len(data), width)
        ]
    values = array(_CODES[width], data)
    if modulus:
        return map(modulus.__rmod__, accumulate(values))
    return map(factor.__mul__, values) if factor > 1 else values


def unpack_lines(blob: bytes) -> Iterator[Line]:
    at = _LENGTH.size + int.from_bytes(blob[: _LENGTH.size], "little")
    for count, *packed in unpack_json(blob[_LENGTH.size : at]):
        columns: list[Iterable[int]] = []
        for column in packed[:_FIELDS]:
            if isinstance(column, int):
                columns.append(repeat(column, count))
            else:
                columns.append(_unpack_column(blob[at : (at := at + column[0])], *column[1:]))
        yield from zip(*columns, strict=True)
