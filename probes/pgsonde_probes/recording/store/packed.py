"""One cache's columns, compressed as a file has them, for keeping in memory."""

import struct
from collections.abc import Iterator, Mapping

import zstandard

from ..model import COLUMNS
from .shuffle import shuffle_bytes, unshuffle_bytes

__all__ = ["PackedColumns"]


class PackedColumns(Mapping[str, bytes]):
    """Gives each column back as it was, decompressing it each time."""

    def __init__(self, columns: Mapping[str, bytes], compressor: zstandard.ZstdCompressor) -> None:
        self.blobs = {
            # The copy gives back the room that the compressor had set aside.
            name: bytes(
                memoryview(compressor.compress(shuffle_bytes(columns[name], struct.calcsize(code))))
            )
            for name, code in COLUMNS.items()
        }

    @classmethod
    def of(cls, blobs: Mapping[str, bytes]) -> "PackedColumns":
        """From columns that are compressed already."""
        columns = cls.__new__(cls)
        columns.blobs = dict(blobs)
        return columns

    def __getitem__(self, name: str) -> bytes:
        return unshuffle_bytes(
            zstandard.decompress(self.blobs[name]), struct.calcsize(COLUMNS[name])
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.blobs)

    def __len__(self) -> int:
        return len(self.blobs)
