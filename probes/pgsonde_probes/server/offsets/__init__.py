"""The offsets of the fields that we read in PostgreSQL's structs, from scripts/offsets.py."""

import json
import platform
from dataclasses import dataclass
from pathlib import Path

from ...recording.model import NEWEST_MAJOR, OLDEST_MAJOR
from ..memory import Memory

__all__ = ["Offsets", "offsets"]


@dataclass(frozen=True)
class Offsets:
    """The struct offsets and constants of one major version on one processor architecture."""

    fields: dict[str, list[int]]
    """The offset and size of each field, by a name such as PGPROC.xid."""
    constants: dict[str, int]

    def of(self, field: str) -> int:
        """Return the offset of a field such as PGPROC.xid."""
        return self.fields[field][0]

    def read(self, memory: Memory, address: int, struct: str, *names: str) -> list[int]:
        """Return the named fields of the struct at `address`, unsigned, from a single read."""
        places = [self.fields[f"{struct}.{name}"] for name in names]
        end = max(at + size for at, size in places)
        (data,) = memory.unpack(f"{end}s", address)
        return [int.from_bytes(data[at : at + size], "little") for at, size in places]


def offsets(major: int, machine: str = platform.machine()) -> Offsets:
    """Return a major version's offsets or, if it has no file, those of the nearest version.

    inspect_server() checks them on the running server before they are used.
    """
    nearest = min(max(major, OLDEST_MAJOR), NEWEST_MAJOR)
    return Offsets(**json.loads(Path(__file__).with_name(f"{nearest}.json").read_text())[machine])
