"""Which relations' pages were read, and for whom, from the kernel's samples of those reads."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from pgsonde_probes.recording.model import Kind, Row

from .usage import StatementKey

__all__ = ["PageReads", "Reads", "TempUse", "is_vacuum"]

IO_WORKER = "io worker"
_VACUUM = re.compile(r"\s*(VACUUM|ANALY[SZ]E)\b", re.IGNORECASE)


def is_vacuum(who: StatementKey) -> bool:
    """Its ring stays, however large the cache is."""
    return who.backend_type == "autovacuum worker" or bool(_VACUUM.match(who.text or ""))


@dataclass
class Reads:
    """An estimate of a number of pages."""

    pages: int = 0
    variance: int = 0

    def add(self, row: Row) -> None:
        self.pages += row.times << row.event
        self.variance += (row.times << row.event) * ((1 << row.event) - 1)

    @property
    def error(self) -> int:
        """Two standard deviations."""
        return round(2 * float(self.variance**0.5))


@dataclass
class Relation(Reads):
    size_pages: int = 0
    """Up to the end of the last of its files that was read."""
    by_vacuum: int = 0
    by_workers: int = 0
    """An I/O worker's reads don't say for whom they are."""


@dataclass
class TempUse(Reads):
    size_pages: int = 0
    """The most that one session read or wrote at a time."""
    buffers: int = 0
    pids: set[int] = field(default_factory=set)


@dataclass
class PageReads:
    """The sums of the rows of Kind.DATA_READS and Kind.TEMP_READS."""

    relations: defaultdict[tuple[int, int], Relation] = field(
        default_factory=lambda: defaultdict(Relation)
    )
    """By database and file number."""
    readers: defaultdict[StatementKey, Reads] = field(default_factory=lambda: defaultdict(Reads))
    temporary: defaultdict[StatementKey, TempUse] = field(
        default_factory=lambda: defaultdict(TempUse)
    )

    def add(self, who: StatementKey, row: Row) -> None:
        if row.kind == Kind.TEMP_READS:
            use = self.temporary[who]
            use.add(row)
            use.size_pages, use.buffers = max(use.size_pages, row.extra), row.object or use.buffers
            use.pids.add(row.pid)
            return
        self.readers[who].add(row)
        (relation := self.relations[row.database, row.object]).add(row)
        relation.size_pages = max(relation.size_pages, row.extra)
        relation.by_vacuum += is_vacuum(who) * (row.times << row.event)
        relation.by_workers += (who.backend_type == IO_WORKER) * (row.times << row.event)
