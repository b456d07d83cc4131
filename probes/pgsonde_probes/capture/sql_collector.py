"""Hands out ticks from SQL alone, for a server whose host pgsonde can't trace."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from typing import Self

from ..errors import PgsondeError
from ..probes import Mode, Probes
from ..recording.model import (
    WAIT_SAMPLES,
    CacheState,
    Counters,
    Header,
    Interval,
    Note,
    ObjectKey,
    Poll,
    Tick,
    sizes_in_use,
)
from ..recording.model import version as known
from ..server.remote import Remote
from ..server.sizes import states_from_settings
from ..server.verified import check_supported, doubts
from ..sql.activity import UNANSWERED_NS
from ..sql.client.connect import reach
from ..sql.poll.fallbacks import SqlFallbacks
from ..sql.poller import Poller
from .look_rows import add_up

__all__ = ["NEEDS_PG_MONITOR", "SqlCollector"]

NEEDS_PG_MONITOR = "this role can't see other roles' sessions; grant it pg_monitor"
_START_SECONDS, _STOP_SECONDS = 15.0, 1.0
_STEP_SECONDS = 0.125


class SqlCollector:
    """It is used as a Collector is. It needs no privileges, and nothing of Linux."""

    def __init__(
        self,
        server: Remote,
        conninfo: str = "",
        probes: Probes = Probes(Mode.SQL),  # noqa: B008
        on_note: Callable[[Note], None] = lambda note: None,
    ) -> None:
        self.server = server
        self._conninfo, self._probes, self._on_note = conninfo, probes, on_note
        self._stand_ins = SqlFallbacks(probes.keep_literals)
        self._pending: list[Poll | Note] = []
        self._last: Poll | None = None
        self._resized: dict[str, CacheState] = {}
        self._count = 0
        self.server_ended = False
        """Whether ticks() ended because the connection leads to another run of the server."""

    def __enter__(self) -> Self:
        check_supported(self.server, self._probes.unverified)
        if mark := doubts(self.server):
            self._note("unverified", mark)
        with ExitStack() as stack:
            self._poller = Poller(self.server, self._conninfo, self._probes, self._stand_ins)
            stack.callback(self._poller.stop, _STOP_SECONDS)
            self._poller.wait_for_first(_START_SECONDS)
            results = self._poller.take()
            if any(isinstance(each, Note) and each.kind == "sql_limited" for each in results):
                raise PgsondeError(NEEDS_PG_MONITOR)
            if not any(isinstance(each, Poll) for each in results):
                notes = (each.text for each in results if isinstance(each, Note))
                raise PgsondeError(f"cannot watch {self.server}. {' '.join(notes)}")
            self._keep(results)
            self._origin_ns = self._taken_ns = self._looked_ns = time.monotonic_ns()
            self.header = self._describe()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def successor(self) -> "SqlCollector":
        """One for whichever server the connection leads to now, not yet started."""
        return SqlCollector(reach(self._conninfo), self._conninfo, self._probes, self._on_note)

    @property
    def _sees_sessions(self) -> bool:
        return not (self._last and "pg_stat_get_activity" in self._last.refused)

    def _describe(self) -> Header:
        assert self._last
        server, settings = self.server, self._last.settings
        overflows = ["overflows"] * known(server.major_version).shows_overflows
        sampled = ["waits", "queries", "query_cpu", "locks"] * self._sees_sessions
        return Header(
            started_at=time.time(),
            host=server.host,
            kernel="",
            pgsonde_version=version("pgsonde"),
            postmaster_pid=0,
            data_directory=server.data_directory,
            major_version=server.major_version,
            caches=states_from_settings(server, settings, self._last.in_recovery),
            features=(*sampled, "running", *overflows),
            mode=Mode.SQL,
            shared_buffers=int(settings["shared_buffers"].value),
        )

    def ticks(self, done: Callable[[], bool]) -> Iterator[Tick]:
        """One an interval, until done() says so or the server is another; then what is left."""
        while not (done() or self._poller.wrong_server):
            left = self._probes.interval_seconds - (time.monotonic_ns() - self._taken_ns) / 1e9
            if left > 0:
                time.sleep(min(left, _STEP_SECONDS))
            else:
                yield self._tick(time.monotonic_ns())
        end_ns = time.monotonic_ns()
        if self._poller.wrong_server:
            self.server_ended = True
            self._note("server_stopped", "The server restarted or failed over in this window.")
        self._poller.stop(_STOP_SECONDS)
        yield self._tick(end_ns)

    def tell(self, kind: str, text: str) -> None:
        """A note for the user alone."""
        self._on_note(Note(time.monotonic_ns(), kind, text))

    def _note(self, kind: str, text: str) -> None:
        self._keep([Note(time.monotonic_ns(), kind, text)])

    def _keep(self, results: list[Poll | Note]) -> None:
        self._pending += results
        for result in results:
            if isinstance(result, Note):
                self._on_note(result)
            else:
                self._last = result

    def _counters(self, answers: bool) -> Counters:
        fresh = {
            name: replace(state, buffers=size)
            for name, size in sizes_in_use(self._last.settings if self._last else {}).items()
            if (state := self._resized.get(name, self.header.caches.get(name)))
            and size != state.buffers
        }
        self._resized = self._resized | fresh
        counters = self._stand_ins.counters if answers else Counters()
        self._poller.sampler.watched_xids = [overflow.xid for overflow in counters.overflows]
        return replace(counters, caches=self._resized, resizing=tuple(fresh))

    def _tick(self, end_ns: int) -> Tick:
        origin_ns, names = self._origin_ns, self._poller.names
        self._keep(self._poller.take())
        looks = self._stand_ins.looks.collect()
        self._looked_ns = end_ns if looks or not self._sees_sessions else self._looked_ns
        silent = self._poller.is_shut_out or end_ns - self._looked_ns > UNANSWERED_NS
        answers = bool(looks) or not silent
        sums = add_up(looks)
        for context in sums.contexts.values():
            names.want(ObjectKey("database", 0, context.database))
            names.want(ObjectKey("role", 0, context.role))
        for row in (row for row in sums.tables[WAIT_SAMPLES] if row.relation):
            is_catalog = sums.names[ObjectKey("event", 0, row.event)] == "Lock:object"
            names.want(ObjectKey("relation", 0 if is_catalog else row.lock_database, row.relation))
        self._count += 1
        interval = Interval(
            self._taken_ns - origin_ns,
            end_ns - origin_ns,
            {},
            self._counters(answers),
            number=self._count,
            shed=() if answers else ("waits",),
            sampled=True,
            tables=sums.tables,
        )
        self._taken_ns = end_ns
        pending = [replace(item, time_ns=item.time_ns - origin_ns) for item in self._pending]
        self._pending.clear()
        return Tick(
            interval,
            polls=[item for item in pending if isinstance(item, Poll)],
            notes=[item for item in pending if isinstance(item, Note)],
            contexts=sums.contexts,
            names=names.take() | sums.names,
        )
