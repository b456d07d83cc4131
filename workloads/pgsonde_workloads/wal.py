"""The WAL that a server writes during a run, by record type, as its own pg_waldump reads it."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from pgsonde_probes.errors import PgsondeError

from .cluster import Cluster
from .sandbox import last_lines

__all__ = ["RecordSizes", "WalMeter", "WalUsage"]

_ALIGNMENT = 8
_RECORD = re.compile(r"rmgr: (\S+) +len \(rec/tot\): +\d+/ *(\d+),.*?, desc: ([^ :;\n]*)")
_POSITION = "SELECT pg_current_wal_insert_lsn() - '0/0'"


@dataclass(frozen=True)
class RecordSizes:
    count: int = 0
    bytes: int = 0
    aligned_bytes: int = 0

    def __add__(self, other: "RecordSizes") -> "RecordSizes":
        return RecordSizes(
            self.count + other.count,
            self.bytes + other.bytes,
            self.aligned_bytes + other.aligned_bytes,
        )


@dataclass(frozen=True)
class WalUsage:
    bytes: int
    """How far the WAL advanced, which includes alignment and page headers."""
    records: Mapping[str, RecordSizes]
    """The records' sizes by resource manager and type, such as Heap/INSERT."""


class WalMeter:
    """Measures the WAL written from its creation on, and keeps the server from recycling it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster.primary or cluster
        self._session = self._cluster.session()
        if self._session.execute("SHOW wal_level").fetchall() == [("minimal",)]:
            raise PgsondeError("WAL can't be kept for measuring at wal_level = minimal")
        self._session.execute("SELECT pg_create_physical_replication_slot('meter', true, true)")
        self._start = self._position()

    def _position(self) -> int:
        return int(self._session.execute(_POSITION).fetchall()[0][0])

    def finish(self) -> WalUsage:
        with self._session:
            end = self._position()
            if end == self._start:
                return WalUsage(0, {})
            self._session.execute("SELECT pg_switch_wal()")  # so that all of it is in the files
            return WalUsage(end - self._start, self._read(end))

    def _read(self, end: int) -> dict[str, RecordSizes]:
        cluster = self._cluster
        span = (f"{lsn >> 32:X}/{lsn % 2**32:X}" for lsn in (self._start, end))
        command = [str(cluster.bindir / "pg_waldump"), "-p", str(cluster.data_directory / "pg_wal")]
        command += [f"--{name}={lsn}" for name, lsn in zip(("start", "end"), span, strict=True)]
        records: defaultdict[str, RecordSizes] = defaultdict(RecordSizes)
        with tempfile.TemporaryFile("w+", errors="replace") as listing:
            status, other = cluster.sandbox.spawn(command, listing).wait(), ""
            listing.seek(0)
            for line in listing:
                if found := _RECORD.match(line):
                    length = int(found[2])
                    aligned = length + -length % _ALIGNMENT
                    records[f"{found[1]}/{found[3]}"] += RecordSizes(1, length, aligned)
                elif line.startswith("pg_waldump"):
                    other = line
        if status:
            raise PgsondeError(f"pg_waldump failed: {last_lines(other)}")
        return dict(records)
