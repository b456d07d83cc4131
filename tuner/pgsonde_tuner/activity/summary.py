"""Adds up a recording's rows: by wait event, by query and by process."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache

from pgsonde_probes.recording.model import (
    ALL_CACHES,
    CONTEXT_OVER_BUDGET,
    HISTOGRAM_BUCKETS,
    Interval,
    Kind,
    Recording,
    Row,
)

from .decoder import Decoder
from .page_reads import PageReads
from .usage import StatementKey, Tally, Usage, variance

__all__ = [
    "Activity",
    "StatementKey",
    "Tally",
    "Usage",
    "by_dimension",
    "identify",
    "is_idle",
    "ranked_queries",
    "summarise",
]

_CACHE_NAMES = list(ALL_CACHES)
_HISTOGRAM = struct.Struct(f"<{HISTOGRAM_BUCKETS}I")
# Looking up a member of an enum takes a large part of the time that a row does.
_WAIT, _CPU, _ON_CPU, _QUEUED, _ASLEEP = Kind.WAIT, Kind.CPU, Kind.ON_CPU, Kind.QUEUED, Kind.ASLEEP
_OF_DECODERS = range(Kind.SPILL, Kind.SNAPSHOTS + 1)
_OF_PAGES = (Kind.DATA_READS, Kind.TEMP_READS)
_BUSY_TIMEOUTS = ("timeout:spindelay", "timeout:registersyncrequest", "timeout:vacuumtruncate")
_IDLE = ("client:walsenderwaitforwal", "client:libpqwalreceiverreceive", "ipc:walreceiverwaitstart")


@dataclass
class Activity:
    """All of a recording's rows, added up."""

    total: Usage = field(default_factory=lambda: Usage(StatementKey()))
    idle: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    read_latency: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    queries: dict[StatementKey, Usage] = field(default_factory=dict)
    backends: dict[int, Usage] = field(default_factory=dict)
    holds: defaultdict[tuple[str, int, StatementKey], Tally] = field(
        default_factory=lambda: defaultdict(Tally)
    )
    decoders: defaultdict[int, Decoder] = field(default_factory=lambda: defaultdict(Decoder))
    """By the slot's ID."""
    page_reads: PageReads = field(default_factory=PageReads)
    widest_csn_snapshot: int = 0
    """In XIDs, of those that had to read pg_csnlog."""
    lock_rows: list[tuple[Interval, StatementKey, Row]] = field(default_factory=list)
    """In place of its histogram, each row has the number of waits that ended as `extra`.
    Rows of samples are as they were."""
    sampled_seconds: float = 0.0
    """For how long only samples were taken. If at all, no number of waits is whole."""
    exact_seconds: float = 0.0

    def count(self, waits: int) -> int | None:
        """That number of waits, if they were counted throughout."""
        return None if self.sampled_seconds else waits

    @property
    def is_all_sampled(self) -> bool:
        return bool(self.sampled_seconds and not self.exact_seconds)

    def costliest(self, cost: Callable[[Usage], float], limit: int = 5) -> list[tuple[str, float]]:
        """The query texts with the highest cost, down to a twentieth of all of it."""
        costs: defaultdict[str, float] = defaultdict(float)
        for who, usage in self.queries.items():
            if who.text:
                costs[who.text] += cost(usage)
        least = sum(costs.values()) / 20
        ranked = sorted(costs.items(), key=lambda item: -item[1])[:limit]
        return [(text, value) for text, value in ranked if value > 0 and value >= least]


def is_idle(event: str, who: StatementKey) -> bool:
    """A nap, or a wait for work. The kernel has already left out Activity and ClientRead."""
    return _is_idle(event, bool(who.text))


@cache
def _is_idle(event: str, in_statement: bool) -> bool:
    name = event.lower()
    if name.startswith("timeout:"):
        return name not in _BUSY_TIMEOUTS
    return name in _IDLE or (name.startswith("extension:") and not in_statement)


def identify(recording: Recording, number: int) -> tuple[StatementKey, int | None]:
    """Who a context is, and its query ID."""
    if number == CONTEXT_OVER_BUDGET:
        return StatementKey("(other statements: too many distinct ones to keep)"), None
    if (context := recording.store.context(number)) is None:
        return StatementKey(), None
    database, role = (
        recording.name("database", context.database),
        recording.name("role", context.role),
    )
    application = context.application or None
    return StatementKey(
        context.query or None, database, role, application, context.backend_type
    ), context.query_id


def _add(tally: Tally, row: Row, histogram: Iterable[tuple[int, int]]) -> None:
    tally.ns += row.ns
    tally.count += row.times
    for bucket, count in histogram:
        tally.histogram[bucket] += count


def _add_samples(row: Row, *tallies: Tally) -> None:
    ns, spread = row.ns, variance(row)
    for tally in tallies:
        tally.ns += ns
        tally.variance += spread


def _account(activity: Activity, event: str, query: Usage, backend: Usage, row: Row) -> None:
    histogram = [pair for pair in enumerate(_HISTOGRAM.unpack(row.histogram)) if pair[1]]
    if row.kind == _WAIT and is_idle(event, query.who):
        _add(activity.idle[event], row, histogram)
    elif row.kind == _WAIT:
        for usage in (activity.total, query, backend):
            _add(usage.waits[event], row, histogram)
            if row.object and event == "LWLock:LockManager":
                usage.slow_locks = max(usage.slow_locks, row.object)
                usage.slow_lock_waits += row.times
    elif row.kind == Kind.HOLD:
        _add(activity.holds[event, row.pid, query.who], row, histogram)
    elif row.kind in (Kind.SLRU_READ, Kind.SLRU_WRITE) and row.event < len(_CACHE_NAMES):
        name, reads = _CACHE_NAMES[row.event], row.kind == Kind.SLRU_READ
        for usage in (activity.total, query, backend):
            usage.io_ns[name] += row.ns
            if reads:
                usage.reads[name] += row.times
        if reads:
            _add(activity.read_latency[name], row, histogram)


def _add_running(activity: Activity, event: str | None, query: Usage, row: Row) -> None:
    if row.kind == _QUEUED:
        query.queued_ns += row.ns
        query.queued_variance += variance(row)
        return
    query.cpu_ns += row.ns
    query.costly_cpu_ns += row.extra
    activity.total.costly_cpu_ns += row.extra
    query.cpu_variance += variance(row)
    if event and not is_idle(event, query.who):
        _add_samples(row, activity.total.busy[event], query.busy[event])


def _multixacts_per_ns(before: Interval | None, interval: Interval) -> float | None:
    first = before.counters.next_multixact if before else None
    last = interval.counters.next_multixact
    if first is None or last is None or interval.summed:
        return None
    return (last - first) % 2**32 / max(1, interval.end_ns - interval.start_ns)


def summarise(recording: Recording) -> Activity:
    """Reads every row once. Rows of a kind that it doesn't know add nothing."""
    activity = Activity(sampled_seconds=recording.sampled_seconds)
    activity.exact_seconds = (
        sum(i.end_ns - i.start_ns for i in recording.intervals if not i.sampled) / 1e9
    )
    # What samples found beyond the sweeps, which miss the last moments of each process.
    more_cpu_ns = more_queued_ns = 0
    by_context: dict[int, Usage] = {}
    event_name = cache(recording.header.wait_name)
    addresses: dict[int, str | None] = {}
    before, total, tells_cpu = None, activity.total, recording.header.tells_cpu
    for interval in recording.intervals:
        multixact_rate = _multixacts_per_ns(before, interval)
        before = interval
        for row in recording.store.rows(interval):
            if (kind := row.kind) in _OF_DECODERS:
                if not interval.sampled:
                    activity.decoders[row.database].add(row)
                continue
            if (query := by_context.get(row.context)) is None:
                who, query_id = identify(recording, row.context)
                query = by_context[row.context] = activity.queries.setdefault(who, Usage(who))
                query.query_ids |= {query_id} if query_id else set()
                if not who.text and (context := recording.store.context(row.context)):
                    addresses[row.context] = context.client_address
            if kind in (_ON_CPU, _QUEUED):
                if "waits" not in interval.shed:
                    _add_running(activity, event_name(row.event) if row.event else None, query, row)
                if interval.sampled and kind == _ON_CPU:
                    more_cpu_ns += row.ns
                    activity.total.cpu_variance += variance(row)
                elif interval.sampled:
                    more_queued_ns += row.ns
                continue
            if kind in _OF_PAGES:
                activity.page_reads.add(query.who, row)
                continue
            if (backend := activity.backends.get(row.pid)) is None:
                backend = activity.backends[row.pid] = Usage(StatementKey())
            if query.who.backend_type and (kind == _CPU or not backend.who.database):
                backend.who = StatementKey(None, *query.who[1:])

            if kind == _ASLEEP:
                if is_idle(event := event_name(row.event), query.who):
                    _add_samples(row, activity.idle[event])
                    continue
                _add_samples(row, total.waits[event], query.waits[event], backend.waits[event])
                if event.startswith("Lock:"):
                    activity.lock_rows.append((interval, query.who, row))
            elif kind == _CPU:
                backend.client_address = addresses.get(row.context) or backend.client_address
                backend.cpu_variance += 0 if tells_cpu else variance(row)
                more_cpu_ns -= row.ns * interval.sampled
                more_queued_ns -= row.extra * interval.sampled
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
                event = event_name(row.event)
                _account(activity, event, query, backend, row)
                if row.kind == Kind.WAIT and event.startswith("Lock:"):
                    brief = row._replace(histogram=b"", extra=sum(_HISTOGRAM.unpack(row.histogram)))
                    activity.lock_rows.append((interval, query.who, brief))
    if recording.is_summed:
        activity.backends.clear()
    activity.total.cpu_ns += max(0, more_cpu_ns)
    activity.total.queued_ns += max(0, more_queued_ns)
    return activity


def by_dimension(activity: Activity, dimension: str) -> dict[str | None, Usage]:
    """SLRU reads and waits by one of Who's fields."""
    groups: dict[str | None, Usage] = {}
    for who, usage in activity.queries.items():
        if usage.waits or usage.io_ns:
            group = groups.setdefault(getattr(who, dimension), Usage(StatementKey()))
            group.reads += usage.reads
            group.io_ns += usage.io_ns
            for event, tally in usage.waits.items():
                group.waits[event].count += tally.count
                group.waits[event].ns += tally.ns
                group.waits[event].variance += tally.variance
    return groups


def ranked_queries(activity: Activity) -> list[Usage]:
    """Those that took any time, the costliest first."""
    paid = (u for u in activity.queries.values() if u.waits or u.io_ns or u.cpu_ns or u.queued_ns)
    return sorted(paid, key=lambda usage: -usage.seconds)
