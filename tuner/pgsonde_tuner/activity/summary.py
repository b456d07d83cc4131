"""Adds up a recording's rows: by wait event, by query and by process."""

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pgsonde_probes.recording import (
    ALL_CACHES,
    CONTEXT_OVER_BUDGET,
    HISTOGRAM_BUCKETS,
    Interval,
    Kind,
    Recording,
    Row,
)

from .decoder import Decoder

__all__ = [
    "Activity",
    "Tally",
    "Usage",
    "Who",
    "by_dimension",
    "identify",
    "is_idle",
    "ranked_queries",
    "summarise",
]

_CACHE_NAMES = list(ALL_CACHES)
_HISTOGRAM = struct.Struct(f"<{HISTOGRAM_BUCKETS}I")
_BUSY_TIMEOUTS = ("timeout:spindelay", "timeout:registersyncrequest", "timeout:vacuumtruncate")
_IDLE = ("client:walsenderwaitforwal", "client:libpqwalreceiverreceive", "ipc:walreceiverwaitstart")


class Who(NamedTuple):
    """None is unknown, or doesn't apply."""

    text: str | None = None
    database: str | None = None
    role: str | None = None
    application: str | None = None
    backend_type: str | None = None


@dataclass
class Tally:
    """A count of events, their time, and a histogram of their lengths."""

    count: int = 0
    ns: int = 0
    histogram: list[int] = field(default_factory=lambda: [0] * HISTOGRAM_BUCKETS)

    @property
    def seconds(self) -> float:
        return self.ns / 1e9

    def quantile_seconds(self, share: float) -> float | None:
        """The upper edge of the bucket that holds this quantile of the finished events."""
        left = share * sum(self.histogram)
        for bucket, count in enumerate(self.histogram):
            if count and (left := left - count) <= 0:
                return (2 << bucket) / 1e6
        return None


@dataclass
class Usage:
    """What one query or process did. The counters' keys are wait events, or caches."""

    who: Who
    query_ids: set[int] = field(default_factory=set)
    waits: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    reads: Counter[str] = field(default_factory=Counter)
    io_ns: Counter[str] = field(default_factory=Counter)
    """In SLRU reads and writes."""
    cpu_ns: int = 0
    queued_ns: int = 0
    """These two are known for processes only."""
    slow_locks: int = 0
    """The most relation locks held off the fast path, while waiting for the lock manager."""
    slow_lock_waits: int = 0
    """How many of those waits had any."""
    multixact_samples: int = 0
    multixacts_seen: int = 0
    multixacts_expected: float = 0.0
    """What the server as a whole makes, on average, in the time that the samples took."""
    multixacts_created: int = 0
    members_created: int = 0
    overflows: int = 0
    csn_lookups: int = 0
    csn_evictions: Counter[int] = field(default_factory=Counter)
    """By the limit in kB that caused them, or 0. These five come from a patched server's probes."""

    @property
    def wait_seconds(self) -> float:
        return sum(tally.ns for tally in self.waits.values()) / 1e9

    @property
    def io_seconds(self) -> float:
        """In SLRU reads and writes."""
        return self.io_ns.total() / 1e9

    def seconds_in(self, events: Iterable[str] = (), caches: Iterable[str] = ()) -> float:
        """The time in those wait events, plus that in those caches' I/O."""
        waited = sum(self.waits[event].ns for event in events if event in self.waits)
        return (waited + sum(self.io_ns[cache] for cache in caches)) / 1e9


@dataclass
class Activity:
    """All of a recording's rows, added up."""

    total: Usage = field(default_factory=lambda: Usage(Who()))
    idle: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    read_latency: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    queries: dict[Who, Usage] = field(default_factory=dict)
    backends: dict[int, Usage] = field(default_factory=dict)
    holds: defaultdict[tuple[str, int, Who], Tally] = field(
        default_factory=lambda: defaultdict(Tally)
    )
    decoders: defaultdict[int, Decoder] = field(default_factory=lambda: defaultdict(Decoder))
    """By the slot's ID."""
    widest_csn_snapshot: int = 0
    """In XIDs, of those that had to read pg_csnlog."""
    lock_rows: list[tuple[Interval, Who, Row]] = field(default_factory=list)
    """In place of its histogram, each row has the number of waits that ended as `extra`."""

    def costliest(self, cost: Callable[[Usage], float], limit: int = 5) -> list[tuple[str, float]]:
        """The query texts with the highest cost, down to a twentieth of all of it."""
        costs: defaultdict[str, float] = defaultdict(float)
        for who, usage in self.queries.items():
            if who.text:
                costs[who.text] += cost(usage)
        least = sum(costs.values()) / 20
        ranked = sorted(costs.items(), key=lambda item: -item[1])[:limit]
        return [(text, value) for text, value in ranked if value > 0 and value >= least]


def is_idle(event: str, who: Who) -> bool:
    """A nap, or a wait for work. The kernel has already left out Activity and ClientRead."""
    name = event.lower()
    if name.startswith("timeout:"):
        return name not in _BUSY_TIMEOUTS
    return name in _IDLE or (name.startswith("extension:") and not who.text)


def identify(recording: Recording, number: int) -> tuple[Who, int | None]:
    """Who a context is, and its query ID."""
    if number == CONTEXT_OVER_BUDGET:
        return Who("(other statements: too many distinct ones to keep)"), None
    if (context := recording.store.context(number)) is None:
        return Who(), None
    database, role = (
        recording.name("database", context.database),
        recording.name("role", context.role),
    )
    application = context.application or None
    return Who(
        context.query or None, database, role, application, context.backend_type
    ), context.query_id


def _add(tally: Tally, row: Row, histogram: Iterable[tuple[int, int]]) -> None:
    tally.count += row.times
    tally.ns += row.ns
    for bucket, count in histogram:
        tally.histogram[bucket] += count


def _account(activity: Activity, event: str, query: Usage, backend: Usage, row: Row) -> None:
    histogram = [pair for pair in enumerate(_HISTOGRAM.unpack(row.histogram)) if pair[1]]
    if row.kind == Kind.HOLD:
        _add(activity.holds[event, row.pid, query.who], row, histogram)
    elif row.kind == Kind.WAIT and is_idle(event, query.who):
        _add(activity.idle[event], row, histogram)
    elif row.kind == Kind.WAIT:
        for usage in (activity.total, query, backend):
            _add(usage.waits[event], row, histogram)
            if row.object and event == "LWLock:LockManager":
                usage.slow_locks = max(usage.slow_locks, row.object)
                usage.slow_lock_waits += row.times
    elif row.kind in (Kind.SLRU_READ, Kind.SLRU_WRITE) and row.event < len(_CACHE_NAMES):
        cache, reads = _CACHE_NAMES[row.event], row.kind == Kind.SLRU_READ
        for usage in (activity.total, query, backend):
            usage.io_ns[cache] += row.ns
            if reads:
                usage.reads[cache] += row.times
        if reads:
            _add(activity.read_latency[cache], row, histogram)


def _multixacts_per_ns(before: Interval | None, interval: Interval) -> float | None:
    first = before.counters.next_multixact if before else None
    last = interval.counters.next_multixact
    if first is None or last is None:
        return None
    return (last - first) % 2**32 / max(1, interval.end_ns - interval.start_ns)


def summarise(recording: Recording) -> Activity:
    """Reads every row once. Rows of a kind that it doesn't know add nothing."""
    activity = Activity()
    by_context: dict[int, Usage] = {}
    names: dict[int, str] = {}
    before = None
    for interval in recording.intervals:
        multixact_rate = _multixacts_per_ns(before, interval)
        before = interval
        for row in recording.store.rows(interval):
            if Kind.SPILL <= row.kind <= Kind.SNAPSHOTS:
                activity.decoders[row.database].add(row)
                continue
            if (query := by_context.get(row.context)) is None:
                who, query_id = identify(recording, row.context)
                query = by_context[row.context] = activity.queries.setdefault(who, Usage(who))
                query.query_ids |= {query_id} if query_id else set()
            if (backend := activity.backends.get(row.pid)) is None:
                backend = activity.backends[row.pid] = Usage(Who())
            if query.who.backend_type and (row.kind == Kind.CPU or not backend.who.database):
                backend.who = query.who._replace(text=None)

            if row.kind == Kind.CPU:
                for usage in (activity.total, backend):
                    usage.cpu_ns += row.ns
                    usage.queued_ns += row.extra
            elif row.kind == Kind.OVERFLOW:
                for usage in (activity.total, query, backend):
                    usage.overflows += row.times
            elif row.kind == Kind.MULTIXACTS_CREATED:
                query.multixacts_created += row.times
                query.members_created += row.extra
            elif row.kind in (Kind.CSN_LOOKUPS, Kind.CSN_EVICTIONS):
                activity.widest_csn_snapshot = max(activity.widest_csn_snapshot, row.extra)
                for usage in (activity.total, query):
                    if row.kind == Kind.CSN_LOOKUPS:
                        usage.csn_lookups += row.times
                    else:
                        usage.csn_evictions[row.object] += row.times
            elif row.kind == Kind.MULTIXACTS:
                if multixact_rate is not None:
                    query.multixact_samples += row.times
                    query.multixacts_seen += row.extra
                    query.multixacts_expected += multixact_rate * row.ns
            else:
                if (event := names.get(row.event)) is None:
                    event = names[row.event] = recording.header.wait_name(row.event)
                _account(activity, event, query, backend, row)
                if row.kind == Kind.WAIT and event.startswith("Lock:"):
                    brief = row._replace(histogram=b"", extra=sum(_HISTOGRAM.unpack(row.histogram)))
                    activity.lock_rows.append((interval, query.who, brief))
    return activity


def by_dimension(activity: Activity, dimension: str) -> dict[str | None, Usage]:
    """SLRU reads and waits by one of Who's fields."""
    groups: dict[str | None, Usage] = {}
    for who, usage in activity.queries.items():
        if usage.waits or usage.io_ns:
            group = groups.setdefault(getattr(who, dimension), Usage(Who()))
            group.reads += usage.reads
            group.io_ns += usage.io_ns
            for event, tally in usage.waits.items():
                group.waits[event].count += tally.count
                group.waits[event].ns += tally.ns
    return groups


def ranked_queries(activity: Activity) -> list[Usage]:
    """Those that waited or did SLRU I/O, the costliest first."""
    paid = (usage for usage in activity.queries.values() if usage.waits or usage.io_ns)
    return sorted(paid, key=lambda usage: -usage.wait_seconds - usage.io_seconds)
