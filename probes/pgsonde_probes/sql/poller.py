"""Samples the server over SQL each second, in a thread, so a hung server never stalls tracing."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import psycopg

from ..errors import PgsondeError
from ..probes import Probes
from ..recording.model import Note, ObjectKey, Poll
from ..server import Server
from ..server.layout import Session
from ..server.remote import Peer
from .client.connect import (
    Connection,
    NoRoomError,
    WrongServerError,
    connect,
    first_line,
    is_shutting_down,
    never_reached_server,
)
from .client.connection import NoAnswerError
from .client.encodings import DATABASES, DatabaseEncodings
from .names import NameFinder
from .poll.conditional import ConditionalQueries
from .poll.fallbacks import SqlFallbacks
from .poll.reader import PollReader, describe_session

__all__ = ["MISSING_WITHOUT_SQL", "Poller"]

_PERIOD = 1.0
_IDLE_PERIOD = 3.0
_STANDSTILL_WAITERS, _STANDSTILL_SECONDS = 30, 3.0
_NAMES_PERIOD = 0.2
_ENCODINGS_PERIOD = 10.0
_SILENCE_SECONDS = 5  # past our own timeouts, which a hung server does not enforce
_MAX_RETRY_PERIOD = 60.0  # a refused login leaves a line in the server's log
_MAX_ONLY_RETRY_PERIOD = 8.0  # where SQL is all that there is
_PING_PERIOD = 60.0
_FIRST_REST, _LONGEST_REST = 15.0, 600.0  # each try at a frozen server may leave a backend behind
MISSING_WITHOUT_SQL = (
    "Hit counts, XID rates, settings, names, lock chains and the oldest transactions are missing"
)


class Poller:
    """Produces samples and notes, stamped with CLOCK_MONOTONIC."""

    def __init__(
        self, server: Peer, conninfo: str, probes: Probes, stand_ins: SqlFallbacks | None = None
    ) -> None:
        self._stand_ins, self._pinged_at = stand_ins, time.monotonic()
        self._missing = "Nothing is measured" if stand_ins else MISSING_WITHOUT_SQL
        self.sampler = PollReader(probes.keep_literals, sparing=bool(stand_ins))
        self.names = NameFinder(server, conninfo)
        self.encodings, self._encodings_due = DatabaseEncodings(), 0.0
        self._closer = ConditionalQueries(server, conninfo)
        self.session: Session | None = None
        """Ours, if it has a backend to itself."""
        self.wrong_server: WrongServerError | None = None
        self._server, self._conninfo = server, conninfo
        self._connection: Connection | None = None
        self._results: deque[Poll | Note] = deque()
        self._tried, self._stopping = threading.Event(), threading.Event()
        self._failures, self._rest, self._rest_until = 0, 0.0, 0.0
        self._backoff = 0
        """The failures in a row that reached the server. Each doubles the pause before a retry."""
        self._turned_at = time.monotonic()
        self._silent = self._faulted = self._pooled = False
        self._last: Poll | None = None
        self._reported_refusals: set[str] = set()
        self._frugal, self._idle = probes.frugal, False
        self._thread = threading.Thread(target=self._run, name="pgsonde-sql", daemon=True)
        self._thread.start()

    @property
    def is_shut_out(self) -> bool:
        """Whether the last try at a poll failed."""
        return bool(self._failures)

    def wait_for_first(self, seconds: float) -> None:
        """Waits for the first poll to succeed or fail, for at most that long."""
        if not self._tried.wait(seconds):
            self._note("sql_slow", "The server is slow to answer SQL, so samples start late.")

    def take(self) -> list[Poll | Note]:
        """The samples and notes since the last call."""
        if time.monotonic() - self._turned_at > _SILENCE_SECONDS and not self._silent:
            self._silent = True
            or_pool = ", or the pooler has no connection free" if self._pooled else ""
            self._report(f"the server seems to be hung{or_pool}")
        return [self._results.popleft() for _ in range(len(self._results))]

    def stop(self, seconds: float) -> None:
        """Waits that long for one last sample and for the connection to close."""
        if not self._stopping.is_set():
            self._stopping.set()
            self._thread.join(seconds)

    def _note(self, kind: str, text: str) -> None:
        self._results.append(Note(time.monotonic_ns(), kind, text))

    def _run(self) -> None:
        due = 0.0
        while True:
            self._turned_at = began = time.monotonic()
            if began >= (due := max(due, self._rest_until)):
                self._poll()
                self._tried.set()
                longest = _MAX_ONLY_RETRY_PERIOD if self._stand_ins else _MAX_RETRY_PERIOD
                period = min(_PERIOD * 2 ** min(self._backoff, 8), longest)
                if (self._frugal and self._idle and not self._failures) or self._is_standstill():
                    period = max(period, _IDLE_PERIOD)
                due = max(began + period, time.monotonic() + _PERIOD / 2)
            elif self._connection is not None and not self._failures:
                with self._surviving():
                    self._look_up_names(self._connection)
            pause = min(_PERIOD if self._frugal else _NAMES_PERIOD, self._look())
            if self._stopping.wait(min(pause, max(0, due - time.monotonic()))):
                break
        if self._connection is not None:
            self._poll()
        self._disconnect()

    def _is_standstill(self) -> bool:
        """Then a poll costs the most, and tells the least that is new."""
        waiters = self._last.blocked if self._stand_ins and self._last else ()
        stuck = sum((waiter.seconds or 0) >= _STANDSTILL_SECONDS for waiter in waiters)
        return stuck >= _STANDSTILL_WAITERS

    def _look(self) -> float:
        """Takes a look at the sessions if one is due. Returns the seconds until the next."""
        if not (self._stand_ins and self._connection) or self._failures:
            return _PERIOD
        looks = self._stand_ins.looks
        if time.monotonic() >= looks.due:
            with self._surviving():
                looks.take(self._connection)
        return max(0.0, looks.due - time.monotonic())

    def _is_stopping(self) -> bool:
        """A smart shutdown would wait for our session. A pooler's is not ours to end."""
        if isinstance(self._server, Server):
            return self._server.is_stopping()
        if not self.session or time.monotonic() - self._pinged_at < _PING_PERIOD:
            return False
        self._pinged_at = time.monotonic()
        return is_shutting_down(self._server, self._conninfo)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Report whatever fails. A connection that still works is kept, since a new one may hang
        where this one only timed out, as behind a lock on a catalog."""
        try:
            yield
        except Exception as error:
            if isinstance(error, WrongServerError):
                self.wrong_server = error
            if isinstance(error, NoAnswerError):
                self._rest_until = time.monotonic() + self._rest
                self._rest = min(_LONGEST_REST, 2 * self._rest + _FIRST_REST)
            if not (self._connection and self._connection.survives(error)):
                self._disconnect()
            if not isinstance(error, PgsondeError | psycopg.Error | OSError):
                if not self._faulted:  # the error's text could quote a query, literals and all
                    self._faulted = True
                    fault = f"a fault in pgsonde ({type(error).__name__})"
                    self._note("sql_lost", f"Polling met {fault}. {self._missing} meanwhile.")
            elif not (self._failures or self._silent):
                self._report(first_line(error), mendable=not isinstance(error, NoRoomError))
            self._failures += 1
            self._backoff = 0 if never_reached_server(error) else self._backoff + 1

    def _poll(self) -> None:
        with self._surviving():
            if self._is_stopping():
                raise NoRoomError("the server is shutting down")
            if isinstance(self._server, Server) and not self._server.is_unchanged():
                self._disconnect()
                return
            connection = self._connection or self._connect()
            self._read_encodings(connection)
            sample = self.sampler.take(connection, time.monotonic_ns())
            try:
                if self._stand_ins:
                    sample = self._stand_ins.add(connection, sample)
                sample = self._closer.add(connection, sample, self._last)
            finally:
                self._results.append(replace(sample, refused=tuple(sorted(connection.refused))))
            self._report_refusals(connection)
            last, self._last = self._last, sample
            self._idle = bool(
                last and last.next_xid == sample.next_xid and not sample.active_sessions
            )
            if last and last.in_recovery and not sample.in_recovery:
                self._note("promoted", "The standby was promoted during this window.")
            for waiter in sample.blocked:
                self.names.want(ObjectKey("relation", waiter.database or 0, waiter.relation or 0))
            self._look_up_names(connection)
            if self._failures or self._silent:
                self._note("sql_restored", "The SQL connection works again.")
            self._failures, self._rest, self._silent, self._faulted = 0, 0.0, False, False
            self._backoff = 0

    def _read_encodings(self, connection: Connection) -> None:
        if time.monotonic() >= self._encodings_due:
            self._encodings_due = time.monotonic() + _ENCODINGS_PERIOD
            with connection.optional("encodings"):
                rows, text = connection.read(DATABASES), connection.text
                self.encodings.update((oid, text(name), text(kind)) for oid, name, kind in rows)

    def _look_up_names(self, connection: Connection) -> None:
        if connection.may_try("names"):
            with connection.optional("names"):
                self.names.look_up(connection)

    def _report_refusals(self, connection: Connection) -> None:
        for name, reason in connection.refusals.reasons.items():
            if name not in self._reported_refusals:
                self._reported_refusals.add(name)
                text = f"The server refuses {name} ({reason}), so its figures are missing."
                self._note("sql_refused", text)

    def _connect(self) -> Connection:
        self._connection = connection = connect(self._server, self._conninfo)
        self._pooled, connection.encodings = connection.is_pooled, self.encodings
        session = describe_session(connection)
        self.session = None if connection.is_pooled else session
        if not session.sees_all:
            self._note(
                "sql_limited",
                "The SQL role can't see other roles' sessions in full; grant it pg_read_all_stats.",
            )
        if connection.logging_note:
            self._note("sql_logged", connection.logging_note)
        return connection

    def _report(self, reason: str, mendable: bool = False) -> None:
        if self._tried.is_set():
            self._note("sql_lost", f"SQL stopped answering ({reason}). {self._missing} meanwhile.")
        elif self._stand_ins:
            self._note("no_sql", f"The first poll failed: {reason}.")
        else:
            cure = "; give one with -d" if mendable else " until there is one"
            self._note("no_sql", f"No SQL connection ({reason}). {MISSING_WITHOUT_SQL}{cure}.")

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = self.session = None
