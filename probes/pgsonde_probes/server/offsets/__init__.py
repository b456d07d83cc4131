"""Where PostgreSQL's structs have the fields that we read. scripts/offsets.py writes each file."""

import json
import platform
from dataclasses import dataclass
from pathlib import Path

from ...recording.model import NEWEST_MAJOR, OLDEST_MAJOR
from ..memory import Memory

__all__ = ["Offsets", "offsets"]


@dataclass(frozen=True)
class Offsets:
    """One major version's, on one processor."""

    fields: dict[str, list[int]]
    """The offset and size of each, by a name such as PGPROC.xid."""
    constants: dict[str, int]

    def of(self, field: str) -> int:
        """The field's offset."""
        return self.fields[field][0]

    def read(self, memory: Memory, address: int, struct: str, *names: str) -> list[int]:
        """These fields of the struct at that address, unsigned, from a single read."""
        places = [self.fields[f"{struct}.{name}"] for name in names]
        end = max(at + size for at, size in places)
        (data,) = memory.unpack(f"{end}s", address)
        return [int.from_bytes(data[at : at + size], "little") for at, size in places]


def offsets(major: int, machine: str = platform.machine()) -> Offsets:
    """A version that has no file gets the nearest one's, which layout.py tries before any use."""
    nearest = min(max(major, OLDEST_MAJOR), NEWEST_MAJOR)
    return Offsets(**json.loads(Path(__file__).with_name(f"{nearest}.json").read_text())[machine])
