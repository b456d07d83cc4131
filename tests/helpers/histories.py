"""Histories made without a server: from ticks built by hand, or from a seeded busy server."""

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any, cast

from pgsonde_cli.live.feed import Update
from pgsonde_cli.serving.archive import Archive
from pgsonde_cli.serving.metrics import Metrics
from pgsonde_cli.serving.watch import Watch
from pgsonde_probes.recording.history.writer import HistoryWriter, Limits
from pgsonde_probes.recording.model import (
    CACHES,
    CALL_BUCKETS,
    CALL_PERIODS,
    CALLS,
    Aggregate,
    CacheState,
    Call,
    CallPeriod,
    Context,
    Counters,
    Header,
    Interval,
    ObjectKey,
    Poll,
    Setting,
    SlruStat,
    Tables,
    Tick,
    Totals,
    Transaction,
    call_bucket_start_us,
    client_number,
    kernel_tables,
)
from pgsonde_probes.recording.store.window import Window
from tests.helpers.kernel_rows import Kind

MIDNIGHT = 1_799_107_200.0  # 2027-01-05 in UTC
EVENTS = {0x01000001: "LWLock:WALWrite", 0x0A000001: "IO:DataFileRead", 0x03000005: "Lock:tuple"}
CLIENTS = [f"10.0.0.{number}" for number in range(1, 5)]
_IDENTITY = 10**15
_SERVER: Any = SimpleNamespace(proc=Path("/nonexistent"))


def header(started_at: float = MIDNIGHT, **fields: Any) -> Header:
    caches = dict.fromkeys(CACHES, CacheState(32, True, 0))
    features = ("waits", "queries", "query_cpu", "locks")
    events = {f"{number:x}": name for number, name in EVENTS.items()}
    usual = Header(started_at, "db1", "6.1", "0.1.0", 42, "/data", 18, caches, features, events)
    return replace(replace(usual, mode="auto", cpus=16), **fields)


# The most by which each of the Totals grows in a second.
_RATES = (10**4, 9, 900, 10**6, 10**5, 10**4, 0, 0, 0, 2, 10**7, 0, 2000, 500, 0)


class BusyServer:
    """What sampling finds when that many sessions are always active, in any query alike."""

    def __init__(
        self, sessions: int = 50, queries: int = 500, seed: int = 1, calls: int = 0
    ) -> None:
        """`calls` is the number of calls per second, of any query alike."""
        self._calls = calls
        self._random = random = Random(seed)
        self._pids = [random.randrange(20_000, 24_000) for _ in range(sessions)]
        self._queries = [random.getrandbits(62) | 2 for _ in range(queries)]
        self.contexts = {
            number: Context(self._text(at), None, 5, 10, ("web", "jobs")[at % 2], "client backend")
            for at, number in enumerate(self._queries)
        }
        self.contexts |= {
            _IDENTITY + at: Context("", None, 5, 10, "web", "client backend", address)
            for at, address in enumerate(CLIENTS)
        }
        self.names = {ObjectKey("client", 0, client_number(each)): each for each in CLIENTS}
        self.names |= {ObjectKey("database", 0, 5): "shop", ObjectKey("role", 0, 10): "app"}
        self._settings = {f"setting_{n}": Setting(str(n), "default", False) for n in range(40)}

    def _text(self, number: int) -> str:
        columns = ", ".join(f"t.column_{self._random.randrange(999)}" for _ in range(12))
        return f"SELECT {columns} FROM table_{number} t WHERE t.id = $1"

    def tables(self) -> Tables:
        """Return one second: twenty samples of each session, each in another statement."""
        random, ns, times = self._random, Counter[Any](), Counter[Any]()
        states = [(Kind.ON_CPU, 0), (Kind.QUEUED, 0), *((Kind.ASLEEP, e) for e in EVENTS)]
        weights = list(accumulate((6, 3, 4, 5, 2)))
        for pid in self._pids:
            client = client_number(CLIENTS[pid % len(CLIENTS)])
            for kind, event in random.choices(states, cum_weights=weights, k=20):
                own_pid = pid * (kind == Kind.ASLEEP)
                key = (random.choice(self._queries), own_pid, event, 0, 0, client, 0, kind)
                ns[key] += random.randrange(25_000_000, 75_000_000)
                times[key] += 1
        rows = [(*key, times[key], ns[key], 0, b"") for key in ns]
        for pid in self._pids:
            cpu, queued = random.randrange(2 * 10**8, 4 * 10**8), random.randrange(3 * 10**8)
            rows.append((_IDENTITY + pid % 4, pid, 0, 0, 0, 0, 0, Kind.CPU, 0, cpu, queued, b""))
        return {**kernel_tables(rows), **self._call_tables()}

    def _call_tables(self) -> Tables:
        calls = Aggregate(CALLS)
        for query in self._random.choices(self._queries, k=self._calls):
            us = round(self._random.lognormvariate(6 + query % 5, 0.5))
            bucket = bisect(range(CALL_BUCKETS), us, key=call_bucket_start_us) - 1
            calls.add([Call(query, 1, us * 1000, 0, 0, 1, 0, 1 << 32 * bucket)])
        return {CALLS: calls.rows(), CALL_PERIODS: [CallPeriod(10**9)]} if self._calls else {}

    def ticks(self, seconds: int, distinct: int = 0) -> Iterator[Tick]:
        """After `distinct` seconds the rows come round again, which saves time."""
        random, pool = self._random, [self.tables() for _ in range(min(distinct, seconds))]
        start_ns, xid, hits = 0, 10**6, 10**9
        sums = [1000 * rate for rate in _RATES]
        for number in range(seconds):
            end_ns = (number + 1) * 10**9 + random.randrange(10**7)
            xid, hits = xid + random.randrange(4000, 6000), hits + random.randrange(10**5)
            slrus = {name: SlruStat(0, 0, 0, 0) for name in CACHES}
            slrus["transaction"] = SlruStat(xid >> 15, hits, xid >> 17, xid >> 15)
            young = (3, 9, random.random() / 9, "active", "shop", "app", "web", "client backend")
            oldest = tuple(Transaction(pid, None, *young, xid - 3) for pid in self._pids[:8])
            time_ns = start_ns + random.randrange(4 * 10**8, 5 * 10**8)
            poll = Poll(time_ns, False, xid, 1, 0, 50, slrus, oldest, self._settings, xid - 9)
            sums = [
                old + random.randrange(rate + 1) for old, rate in zip(sums, _RATES, strict=True)
            ]
            poll = replace(poll, totals=Totals(*sums), clients=120)
            tables = pool[number % len(pool)] if pool else self.tables()
            span, counters = (start_ns, end_ns), Counters((), 1, 1, 0)
            yield Tick(
                Interval(*span, {}, counters, 0, number + 1, sampled=True, tables=tables),
                polls=[poll],
                contexts={} if number else self.contexts,
                names={} if number else self.names,
            )
            start_ns = end_ns


def writer(path: Path, told: list[str] | None = None, **limits: int) -> HistoryWriter:
    """Its clock never steps. Without `told`, a failure to write fails the test."""

    def tell(text: str) -> None:
        assert told is not None, text
        told.append(text)

    return HistoryWriter(path, Limits(**limits), tell, lambda: 0.0)


def store(history: HistoryWriter, run: Header, ticks: Iterable[Tick]) -> None:
    """Without looking for episodes."""
    window = Window(run, 1)
    for tick in ticks:
        window.append(tick)
        history.append(run, tick, window.recording())


def watch(history: HistoryWriter, run: Header) -> tuple[Callable[[Tick], None], Archive]:
    """What `serve` does with each tick."""
    window, archive = Window(run, 10), Archive(history)
    watching = Watch(Metrics(0.2, None, history), None, archive)

    def update(tick: Tick) -> None:
        window.append(tick)
        watching.update(Update(cast(Any, _SERVER), run, tick, window.recording()))

    return update, archive


def write(path: Path, run: Header, ticks: Iterable[Tick], **limits: int) -> Path:
    """As one `serve` that ends in order."""
    with closing(writer(path, None, **limits)) as history:
        update, archive = watch(history, run)
        for tick in ticks:
            update(tick)
        archive.finish()
    return path
