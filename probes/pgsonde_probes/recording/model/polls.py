"""What SQL told about the server at each poll."""

from collections.abc import Mapping
from dataclasses import dataclass

from .readings import (
    Archiver,
    Connections,
    Consumer,
    Replay,
    Replica,
    StatementUse,
    SyncWaits,
    TableUse,
    Totals,
    Wraparound,
)

LONG_QUEUE_PAGES = 16
"""From this length, the NOTIFY queue counts as backed up."""
IDLE_TRANSACTION_SECONDS = 3
"""A poll lists the sessions that have been idle in a transaction for this long."""
MAX_BUSY, MAX_STATEMENTS = 100, 10


@dataclass(frozen=True)
class Override:
    """A setting's value for a role, a database, or both. None stands for all of them."""

    role: str | None
    database: str | None
    value: str
    """As it was written, with any unit."""


@dataclass(frozen=True)
class Setting:
    """As pgsonde's own session has it."""

    value: str
    source: str
    pending_restart: bool
    file: str | None = None
    overrides: tuple[Override, ...] = ()
    shown: str | None = None
    """With its unit, as SHOW gives it."""
    is_default: bool = False
    """Whether the value equals PostgreSQL's built-in default."""


@dataclass(frozen=True)
class SlruStat:
    """One row of pg_stat_slru."""

    zeroed: int
    hits: int
    reads: int
    writes: int


@dataclass(frozen=True)
class Transaction:
    """A session's or a prepared transaction. Ages are in XIDs."""

    pid: int | None
    gid: str | None
    xid_age: int | None
    xmin_age: int | None
    seconds: float | None
    state: str | None
    database: str | None
    role: str | None
    application: str | None
    backend_type: str | None
    xid: int | None = None
    query: str | None = None
    """Its current or last statement."""
    backend_start: str | None = None
    xact_start: str | None = None
    query_start: str | None = None
    state_change: str | None = None
    """These four are pg_stat_activity's, in ISO 8601. They tell a session, and what it was doing,
    from whatever has its PID later."""
    wait_event: str | None = None
    """As Class:Name."""
    leader_pid: int | None = None


@dataclass(frozen=True)
class Holder:
    """Of a lock that conflicts with a waiter's. A prepared transaction has an XID and no PID."""

    pid: int | None
    xid: int | None
    mode: str


@dataclass(frozen=True)
class Standby:
    """One row of pg_stat_replication."""

    name: str | None
    state: str | None
    lag_seconds: float | None = None
    """How long it last took to replay what it was sent."""


@dataclass(frozen=True)
class Blocked:
    """A session that waits for a heavyweight lock."""

    pid: int
    blockers: tuple[int, ...]
    """0 stands for a prepared transaction."""
    lock_type: str
    mode: str
    database: int | None
    relation: int | None
    """For a row lock, the row's table."""
    xid: int | None
    seconds: float | None
    advisory_key: tuple[int, ...] = ()
    """The one or two arguments that an advisory lock was asked for with."""
    holders: tuple[Holder, ...] = ()
    """Prepared transactions, an advisory lock's holders, and those whom WAL replay waits for."""


@dataclass(frozen=True)
class Slot:
    """A logical replication slot, with its row of pg_stat_replication_slots."""

    name: str
    plugin: str | None
    database: str | None
    pid: int | None
    lag_bytes: int | None
    """The WAL that the slot's consumer has not confirmed. None while the slot is being created, or
    if the server refuses to give its position in the WAL."""
    retained_bytes: int | None
    spill_bytes: int | None
    stream_bytes: int | None
    total_bytes: int | None
    has_confirmed: bool = False

    @property
    def is_being_created(self) -> bool:
        return self.lag_bytes is None and not self.has_confirmed


@dataclass(frozen=True)
class IdleTransactions:
    """Sessions of one application, role and database that have sat idle in a transaction."""

    count: int
    connections: int
    """How many connections that application has there with that role, in any state."""
    idle_seconds: float
    """The time since the last statement of the session that has been idle the longest."""
    sessions: tuple[Transaction, ...]
    """Up to ten of them, starting with that one."""


@dataclass(frozen=True)
class Poll:
    """What SQL knew at one moment."""

    time_ns: int
    in_recovery: bool
    next_xid: int
    """With its epoch, so it never wraps."""
    next_multixact: int
    checkpoint_member_offset: int | None
    active_sessions: int
    slrus: Mapping[str, SlruStat]
    oldest: tuple[Transaction, ...]
    settings: Mapping[str, Setting]
    snapshot_xmin: int | None = None
    """The oldest running XID, without its epoch. On a standby it is one of the primary's."""
    blocked: tuple[Blocked, ...] = ()
    involved: tuple[Transaction, ...] = ()
    """The sessions that `blocked` names."""
    slots: tuple[Slot, ...] = ()
    standbys: tuple[Standby, ...] | None = None
    """Those that are connected. None unless a commit waits for one."""
    notify_queue_pages: int | None = None
    """What some listener has yet to read."""
    longest_open: tuple[Transaction, ...] = ()
    """Clients' transactions, the oldest first. Only while the NOTIFY queue is backed up."""
    busy: tuple[tuple[int, float], ...] | None = None
    """The PID and seconds of the MAX_BUSY sessions that have gone longest without being idle, if
    that is over a second. None if it is not known."""
    totals: Totals | None = None
    clients: int | None = None
    """How many are connected, with pgsonde."""
    consumers: tuple[Consumer, ...] = ()
    replay: Replay | None = None
    sync_waits: SyncWaits | None = None
    connections: Connections | None = None
    """Only near a limit, or while many log in. This and the next stand until another look."""
    tables: tuple[TableUse, ...] = ()
    """The few that stand out, while many rows or pages are read or a snapshot is old."""
    temp_bytes: int | None = None
    """The most that one process has in temporary files."""
    wal_free_bytes: int | None = None
    """On the WAL's file system, while a slot or archiving is behind or checkpoints are forced."""
    archiver: Archiver | None = None
    subscription_errors: tuple[tuple[str, int, int], ...] = ()
    """Of those that have had any: the name, the errors in applying, and those in a first copy."""
    statements: tuple[StatementUse, ...] = ()
    """The costliest few, in some polls. This and the next are only in --mode sql."""
    keeper: str | None = None
    """If the role is no superuser, who keeps the settings: rds, cloudsql, azure, neon or other."""
    wraparound: tuple[Wraparound, ...] | None = None
    replicas: tuple[Replica, ...] | None = None
    idle_transactions: tuple[IdleTransactions, ...] | None = None
    """Each of these three is empty if all is well, and None if it could not be checked."""
    refused: tuple[str, ...] = ()
    """The functions and views that the server refused, and the parts of the poll that failed."""
