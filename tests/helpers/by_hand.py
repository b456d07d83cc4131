"""Recordings built by hand, in memory: say what each second holds, and leave out the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pgsonde_probes.recording.model import (
    CACHES,
    DECODER_PHASES,
    CacheState,
    Context,
    Counters,
    Header,
    Interval,
    ObjectKey,
    Poll,
    Setting,
    SlruStat,
    Tick,
    Transaction,
    kernel_tables,
)
from pgsonde_probes.recording.store.window import Window
from tests.helpers.kernel_rows import Kind, Row, row

QUERY, QUERY_CONTEXT = "SELECT * FROM orders", 2
STARTUP_CONTEXT = 3
SLOT, SLOT_ID = "feed", 7
STARTED = "2026-01-01T00:00:00+00:00"
_NAMES = {ObjectKey("slot", 0, SLOT_ID): SLOT, ObjectKey("database", 0, 5): "shop"}
_NAMES[ObjectKey("role", 0, 10)] = "app"
_events = {}


def _number(event):
    """LWLocks have the class that PostgreSQL gives them."""
    return _events.setdefault(event, event.startswith("LWLock:") << 24 | len(_events) + 1)


def wait(event, seconds, **fields):
    """PID 50 waits, once, in QUERY."""
    number = _number(event)
    defaults = {"context": QUERY_CONTEXT, "pid": 50, "times": 1, "ns": round(seconds * 1e9)}
    return row(Kind.WAIT, event=number, **defaults | fields)


def samples(kind, seconds, event=None, count=10, **fields):
    """Of QUERY. A sleep is PID 50's."""
    number = _number(event) if event else 0
    defaults = {"context": QUERY_CONTEXT, "pid": 50 * (kind == Kind.ASLEEP), "times": count}
    return row(kind, event=number, ns=round(seconds * 1e9), **defaults | fields)


def decoder(kind, **fields):
    return row(kind, pid=70, database=SLOT_ID, **fields)


def decoder_time(**seconds_by_phase):
    return [
        decoder(Kind.DECODER_TIME, event=DECODER_PHASES.index(phase), ns=round(s * 1e9))
        for phase, s in seconds_by_phase.items()
    ]


def session(pid, kind="client backend", state="idle in transaction", **fields):
    """By default, one that has been in a transaction for a minute."""
    defaults = {"gid": None, "xid_age": None, "xmin_age": None, "seconds": 60.0}
    defaults |= {"database": "shop", "role": "app", "application": ""}
    defaults |= {"backend_start": STARTED, "xact_start": STARTED, "state_change": STARTED}
    return Transaction(pid=pid, state=state, backend_type=kind, **defaults | fields)


def statistics(**hits):
    return {name: SlruStat(0, hits.get(name, 0), 0, 0) for name in CACHES}


def settings(**values):
    return {name: Setting(str(value), "default", False) for name, value in values.items()}


@dataclass(frozen=True)
class Scene:
    """The two functions are given the number of seconds since the start."""

    every_second: Sequence[Row] = ()
    once: Sequence[Row] = ()
    sql: Callable[[int], dict] | None = lambda second: {}
    """The fields in which the poll differs from a quiet server's. None is no SQL connection."""
    counters: Callable[[int], Counters] = lambda second: Counters()
    features: tuple[str, ...] = ("waits", "queries", "locks", "multixacts", "decoding")
    seconds: int = 10
    during: Callable[[int], Sequence[Row]] = lambda second: ()
    """More rows, by the end of their second."""
    sampled: bool = False
    major: int = 17
    named: bool = True
    """Whether it knows the text of QUERY, and the names of SLOT and of the database."""
    caches: dict = field(default_factory=lambda: dict.fromkeys(CACHES, CacheState(32, True, 0, ())))

    def _sample(self, second):
        quiet = {"in_recovery": False, "next_xid": 5000, "next_multixact": 1, "oldest": ()}
        quiet |= {"checkpoint_member_offset": 0, "active_sessions": 1, "settings": {}}
        quiet |= {"slrus": statistics(subtransaction=second)}
        return Poll(time_ns=second * 10**9, **quiet | self.sql(second))

    def recording(self):
        window = Window(self.header(), self.seconds)
        for tick in self.ticks():
            window.append(tick)
        return window.recording()

    def header(self):
        events = {f"{number:x}": name for name, number in _events.items()}
        server = (1.7e9, "db1", "6.1", "0.1.0", 42, "/data", self.major)
        return Header(*server, self.caches, self.features, events)

    def ticks(self):
        contexts = {QUERY_CONTEXT: Context(QUERY, None, 5, 10, "web", "client backend")}
        contexts[STARTUP_CONTEXT] = Context("", None, 0, 0, "", "startup")
        for end in range(1, self.seconds + 1):
            polls = () if self.sql is None else (0, 1) if end == 1 else (end,)
            rows = [*self.every_second, *(self.once if end == 1 else ()), *self.during(end)]
            yield (
                Tick(
                    Interval(
                        (end - 1) * 10**9,
                        end * 10**9,
                        {},
                        self.counters(end),
                        number=end,
                        sampled=self.sampled,
                        tables=kernel_tables(rows),
                    ),
                    polls=[self._sample(second) for second in polls],
                    contexts=contexts if self.named else {},
                    names=_NAMES if self.named else {},
                )
            )
