"""Samples pg_stat_activity several times a second, in place of the kernel's samples."""

import random
import time
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from statistics import median_low
from typing import Any, NamedTuple

from ..rate_limiter import RateLimiter
from ..recording.model import LOCK_MODES, LONG_WAIT_NS, Context
from .client.connect import Connection
from .client.encodings import decode_text
from .text.literals import hides_query_id, query_text

__all__ = ["UNANSWERED_NS", "Active", "Lock", "Look", "Looks"]

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.1, 1.0
# Of one CPU.
_SERVER_SHARE, _OWN_SHARE, _LOCKS_SHARE = 0.003, 0.05, 0.0005
_ENOUGH_SAMPLES = 150  # a second; each active session is one
UNANSWERED_NS = 2 * 10**9
"""A look stands for the time since the last, unless that is longer than this."""
_MOST_IDS = 10_000
_LOCKS_KEPT_NS = 10 * 10**9
_MOST_REREADS, _REREAD_NS = 4, 5 * 10**8
_MODES = {name.encode(): number for number, name in enumerate(LOCK_MODES)}

# The function, unlike the view, joins no catalog. Our own row is there for its clock.
_ACTIVE = """SELECT date_part('epoch', clock_timestamp() - statement_timestamp()),
    nullif(pid, pg_backend_pid()), wait_event_type || ':' || wait_event, query_start::text,
    state = 'active' AND query_start <= statement_timestamp() - interval '1ms',
    CASE WHEN state = 'active' OR wait_event IS NULL THEN query END,
    query_id, datid, usesysid, application_name, backend_type, host(client_addr), client_port
FROM pg_stat_get_activity(NULL)
WHERE wait_event IS NULL AND backend_type IS NOT NULL
    OR wait_event_type <> 'Activity' AND wait_event <> 'ClientRead'"""
# The first in the queue for a row holds its tuple lock, which tells the table as well.
_AWAITED = """SELECT pid, 'Lock:' || locktype, coalesce(database, 0),
    coalesce(relation, CASE locktype WHEN 'object' THEN classid END, 0), mode
FROM pg_locks WHERE NOT granted OR locktype = 'tuple' LIMIT 1000"""


class Lock(NamedTuple):
    """As a Row has these fields."""

    database: int = 0
    object: int = 0
    mode: int = 0


class Active(NamedTuple):
    """One process that was not idle."""

    pid: int
    event: str | None
    """None if it was running: on a CPU, queued for one, or asleep outside any wait event."""
    context: Context
    address: str | None
    is_local: bool
    is_long: bool
    """Whether its statement had run for a millisecond, or its wait had lasted LONG_WAIT_NS."""
    lock: Lock


class Look(NamedTuple):
    ns: int
    """The time that it stands for."""
    active: list[Active]


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="backslashreplace")


@lru_cache(maxsize=1024)
def _statement(query: bytes | None, codec: str, keep_literals: bool) -> tuple[str, bool]:
    """Return the text that may be stored, and whether the query ID must be left out."""
    text = decode_text(query or b"", codec)[:4096]
    return query_text(text, keep_literals), hides_query_id(text, keep_literals)


class Looks:
    """One thread takes looks, and another may collect them."""

    def __init__(self, keep_literals: bool) -> None:
        self._keep_literals = keep_literals
        self._taken: deque[Look] = deque(maxlen=100)
        self._costs: deque[float] = deque(maxlen=15)
        self._trips: deque[float] = deque(maxlen=15)
        self._last_ns = 0
        self.due = 0.0
        """On the monotonic clock. It is drawn at random, so that no load keeps step with it."""
        self.query_ids: set[int] = set()
        """Those that were seen, and are known to be no hash of a password."""
        self._waits: Mapping[tuple[Any, ...], int] = {}
        self._locks: dict[tuple[int | None, str], Lock] = {}
        self._locks_pace, self._locks_ns = RateLimiter(forgiven=3), 0
        self._rereads = 0

    def collect(self) -> list[Look]:
        """Those since the last call."""
        return [self._taken.popleft() for _ in range(len(self._taken))]

    def take(self, connection: Connection) -> None:
        began, began_cpu = time.monotonic(), time.thread_time()
        self.due = began + _LONGEST_PERIOD
        rows = connection.read(_ACTIVE)
        if "pg_stat_get_activity" in connection.refusals.reasons:
            return
        now_ns = time.monotonic_ns()
        served = max((row[0] for row in rows), default=0.0)
        self._trips.append(max(0.0, time.monotonic() - began - served))
        connection.round_trip = min(self._trips)
        others = [row[1:] for row in rows if row[1]]
        if events := {_text(row[1]) for row in others if row[1] and row[1].startswith(b"Lock:")}:
            with connection.optional("lock chains"):
                self._read_locks(connection, events, now_ns)
        self._waits = {row[:3]: self._waits.get(row[:3], now_ns) for row in others if row[1]}
        ns = now_ns - self._last_ns if now_ns - self._last_ns <= UNANSWERED_NS else 0
        self._last_ns = now_ns
        self._taken.append(Look(ns, [self._active(connection, row, now_ns) for row in others]))

        # The server's clock runs on while our backend is queued for a CPU, hence the median.
        self._costs.append(
            max(served / _SERVER_SHARE, (time.thread_time() - began_cpu) / _OWN_SHARE)
        )
        affordable = max(median_low(self._costs), len(others) / _ENOUGH_SAMPLES)
        period = min(_LONGEST_PERIOD, max(_SHORTEST_PERIOD, affordable))
        period = _LONGEST_PERIOD if connection.logging_note else period
        self.due = began + min(_LONGEST_PERIOD, period * random.uniform(0.5, 1.5))

    def _read_locks(self, connection: Connection, events: set[str], now_ns: int) -> None:
        """Read pg_locks far less often than the sessions, since it holds up the lock manager.

        Brief waits may all be over by the time it is read, so it gets a few more tries for those.
        """
        is_due, since_ns = self._locks_pace.is_due, now_ns - self._locks_ns
        missed = any((None, event) not in self._locks for event in events)
        may_reread = self._rereads < _MOST_REREADS and connection.may_try("lock chains")
        if is_due or (missed and may_reread and since_ns >= _REREAD_NS):
            self._rereads = 0 if is_due else self._rereads + 1
            with self._locks_pace.turn(1.0, _LOCKS_SHARE, connection.round_trip):
                rows = connection.read(_AWAITED)
            self._locks, self._locks_ns = {}, now_ns
            for pid, name, database, relation, mode in rows:
                event, lock = _text(name), Lock(database, relation, _MODES.get(mode, 0))
                self._locks[pid, event] = lock
                if self._locks.setdefault((None, event), lock) != lock:
                    self._locks[None, event] = Lock()
        elif now_ns - self._locks_ns > _LOCKS_KEPT_NS:
            self._locks = {}

    def _active(self, connection: Connection, row: tuple[Any, ...], now_ns: int) -> Active:
        pid, event, _, is_costly, query, query_id, database, role, name, kind, address, port = row
        codec = connection.encodings.codec(database)
        text, has_secret = _statement(query, codec, self._keep_literals)
        if query_id := query_id if text and not has_secret else None:
            if len(self.query_ids) >= _MOST_IDS:
                self.query_ids.clear()
            self.query_ids.add(query_id)
        context = Context(
            text, query_id or None, database or 0, role or 0, _text(name), _text(kind)
        )
        is_long = now_ns - self._waits[row[:3]] >= LONG_WAIT_NS if event else bool(is_costly)
        event = _text(event) or None
        # One that pg_locks did not have is given the lock that all with its event waited for.
        lock = self._locks.get((pid, event or "")) or self._locks.get((None, event or ""), Lock())
        return Active(pid, event, context, _text(address) or None, port == -1, is_long, lock)
