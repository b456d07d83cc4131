"""What serializable transactions hold in shared memory. SQL shows none of it."""

from dataclasses import dataclass

from ..memory import Memory

__all__ = ["ConflictPool", "find_pool"]

# As in predicate_internals.h, from 14 to 19.
_XMIN_OFFSET = 32  # PredXactListData.SxactGlobalXmin, after two list heads
_ARRAY_OFFSET = 16  # RWConflictPoolHeaderData.element, after one
_CONFLICT_BYTES = 48
_CONFLICTS_A_PROCESS = 50
_MOST_CONFLICTS = 100_000  # counting these takes 10 ms
_MOST_PADDING = 256
_TRIES = 3


@dataclass(frozen=True)
class ConflictPool:
    """The addresses of the list of serializable transactions, and of the pool and its array."""

    transactions: int
    header: int
    array: int
    size: int

    def oldest_xmin(self, memory: Memory) -> int | None:
        """Of the serializable transactions that are open."""
        return int(memory.unpack("I", self.transactions + _XMIN_OFFSET)[0]) or None

    def used(self, memory: Memory) -> int | None:
        """No lock is taken, so a count stands only if the free list leads back to its head."""
        end = self.array + self.size * _CONFLICT_BYTES
        for _ in range(_TRIES if self.size <= _MOST_CONFLICTS else 0):
            words = memoryview(memory.read(end - self.header, self.header)).cast("Q")
            link, free = words[1], 0
            while self.array <= link < end and free <= self.size:
                link, free = words[(link - self.header) // 8 + 1], free + 1
            if link == self.header:
                return self.size - free
        return None


def find_pool(memory: Memory, index: dict[str, int], processes: int) -> ConflictPool | None:
    """`processes` counts prepared transactions too. None if it is laid out in another way."""
    transactions, header = index.get("PredXactList"), index.get("RWConflictPool")
    if not (transactions and header):
        return None
    array = memory.pointer(header + _ARRAY_OFFSET)
    fits = 0 < array - header <= _MOST_PADDING
    return (
        ConflictPool(transactions, header, array, _CONFLICTS_A_PROCESS * processes)
        if fits
        else None
    )
