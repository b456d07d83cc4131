"""The server's totals, and the closer looks that are taken only when those show trouble."""

from dataclasses import dataclass

__all__ = [
    "Archiver",
    "Connections",
    "Consumer",
    "Crowd",
    "Growth",
    "Replay",
    "Sleep",
    "StatementUse",
    "SyncWaits",
    "TableUse",
    "Totals",
]


@dataclass(frozen=True)
class Totals:
    """Counters of all databases together. A process reports when it is idle, once a second."""

    commits: int = 0
    rollbacks: int = 0
    blocks_read: int = 0
    blocks_hit: int = 0
    rows_scanned: int = 0
    rows_changed: int = 0
    """Updated or deleted."""
    temp_files: int = 0
    temp_bytes: int = 0
    deadlocks: int = 0
    logins: int = 0
    wal_bytes: int = 0
    """The position in the WAL, which doesn't lag."""
    wal_buffers_full: int = 0
    wal_syncs: int = 0
    page_images: int = 0
    """Whole pages in the WAL."""
    checkpoints_requested: int = 0


@dataclass(frozen=True)
class TableUse:
    """What was done to one table in the `seconds` between two looks at its statistics."""

    name: str
    database: str
    seconds: float
    scans: int = 0
    rows_scanned: int = 0
    """These two are of sequential scans."""
    blocks_read: int = 0
    """With its indexes'."""
    rows_changed: int = 0
    live_rows: int = 0
    dead_rows: int = 0
    """These two are the server's estimates, at the second look."""


@dataclass(frozen=True)
class StatementUse:
    """What pg_stat_statements counted in the `seconds` between two looks at it."""

    query_id: int
    seconds: float
    calls: int
    run_seconds: float


@dataclass(frozen=True)
class Crowd:
    """Connections that have all of the first five in common."""

    application: str | None
    client: str | None
    role: str | None
    database: str | None
    state: str | None
    count: int
    pids: tuple[int, ...] = ()
    """Up to ten of them."""
    new: int = 0
    """How many are less than a second old."""
    login_seconds: float | None = None
    """The least time that one of those took from its start to its statement, or to being idle."""


@dataclass(frozen=True)
class Connections:
    """The limit on connections that has the least room left, and who counts against it."""

    used: int
    limit: int
    crowds: tuple[Crowd, ...]
    """The largest first."""
    role: str | None = None
    database: str | None = None
    """If the limit is not the server's, but theirs."""


@dataclass(frozen=True)
class Consumer:
    """A physical or logical replication slot that is behind, and whoever reads it."""

    slot: str
    logical: bool
    lag_bytes: int | None
    """Of WAL that has not been confirmed."""
    retained_bytes: int | None
    pid: int | None = None
    application: str | None = None
    client: str | None = None
    unsent_bytes: int | None = None
    silent_seconds: float | None = None
    """Since its last reply, by its own clock."""
    safe_bytes: int | None = None
    """How much more WAL can be written before max_slot_wal_keep_size gives the slot up."""
    xmin_age: int | None = None
    """Of a standby's feedback."""
    position: str | None = None
    """The LSN up to which it has been read."""


@dataclass(frozen=True)
class Replay:
    """A standby's startup process."""

    pid: int
    wait_event: str | None
    lag_bytes: int | None
    """Received, and not yet replayed."""
    lag_seconds: float | None
    """Since the last replayed commit was made on the primary."""


@dataclass(frozen=True)
class SyncWaits:
    """Commits that wait for a synchronous standby."""

    count: int
    seconds: float
    """Since the oldest one's statement began."""


@dataclass(frozen=True)
class Archiver:
    """WAL archiving that fails or is behind."""

    lag_bytes: int
    """From the start of the first file that has yet to be archived."""
    failing_file: str | None
    """If the last try failed."""
    idle_seconds: float | None
    """Since the last success."""


@dataclass(frozen=True)
class Growth:
    """A process whose private memory has grown for `seconds`, and has not shrunk."""

    pid: int
    private_bytes: int
    grown_bytes: int
    seconds: float
    room_bytes: int
    """What the host, or the server's cgroup, has left."""
    rises: int = 0
    """At how many looks it had grown."""


@dataclass(frozen=True)
class Sleep:
    """Where the kernel has a process that sleeps outside any wait event."""

    pid: int
    function: str
    writes_log: bool
    """Whether it is in a write to its standard error."""
