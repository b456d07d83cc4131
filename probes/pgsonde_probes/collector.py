"""Runs the tracer and the SQL poller against one server, and hands out what they find as ticks."""

import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Self

from .counters import read_counters
from .decoder_time import SAMPLE_NS
from .errors import PgsondeError
from .layout import Layout, inspect_server
from .messages import decode_messages
from .poller import Poller
from .recording.activity import ROW_KEY, Kind, WaitEvent
from .recording.types import (
    Counters,
    Header,
    Interval,
    Note,
    ObjectKey,
    OverflowEvent,
    Sample,
    Tick,
)
from .server import Server
from .sizes import cache_states, check_supported
from .tracer import RING_BYTES, Tracer
from .usdt import BUDGET_SECONDS, Group, Usdt, available_groups, programs

__all__ = ["Collector", "Probes"]

_DRAIN_SECONDS = 0.05
_SQL_PATIENCE_SECONDS = 0.6
_MULTIXACTS_WORTH_SAMPLING = 20  # in one interval
_OVERFLOWS_KEPT = 10
_CAUSES_BUDGET = 0.01
_DECODING_BUDGET = 0.05
_FEATURES = {
    Group.OVERFLOWS: "overflow_events",
    Group.MULTIXACTS: "multixact_creation",
    Group.HITS: "hits",
    Group.DECODING: "decoding_events",
}
_PAST_BUDGET = f"passed {_CAUSES_BUDGET:.0%} of the CPUs, and was detached"
_WHEN_SPENT = {
    Group.HOLDS: (
        "deep_detached",
        "Deep tracing has spent its budget, and detached. Waits are still traced.",
    ),
    Group.OVERFLOWS: ("overflow_events_detached", f"The probe on overflows {_PAST_BUDGET}."),
    Group.MULTIXACTS: (
        "multixact_creation_detached",
        f"The probe on multixact creation {_PAST_BUDGET}; its counts stop there.",
    ),
    Group.DECODING: (
        "decoding_events_detached",
        f"The probes on decoding passed {_DECODING_BUDGET:.0%} of the CPUs, and were detached; "
        "snapshots and streams are counted up to there.",
    ),
    Group.HITS: ("hits_detached", "Tracing hits has spent its budget, so the recording ends."),
}


@dataclass(frozen=True)
class Probes:
    """What to trace, beyond SLRU reads and writes."""

    waits: bool = True
    """Also covers attribution to queries."""
    keep_literals: bool = False
    stream_min_ns: int | None = None
    """Report each wait of at least this length by itself."""
    hold_budget: float | None = None
    """Trace LWLock holders, until that has cost this share of the CPUs."""
    interval_seconds: float = 1.0
    ring_bytes: int = RING_BYTES
    causes: bool = True
    """With waits, use a patched server's probes on overflow and on multixact creation."""
    decoding: bool = True
    """With waits, trace logical decoding if the server's wal_level allows for any."""
    hits: bool = False
    """Trace every use of an SLRU page. This needs a patched server, and is costly."""
    hits_budget: float | None = None
    """End the recording once hits have cost this share of the CPUs."""


class Collector:
    """Tracing starts when the `with` block is entered; iterate over ticks() inside it."""

    def __init__(
        self,
        server: Server,
        conninfo: str = "",
        probes: Probes = Probes(),
        on_note: Callable[[Note], None] = lambda note: None,
    ) -> None:
        self.server = server
        self._conninfo, self._probes, self._on_note = conninfo, probes, on_note
        self._pending: list[Sample | Note] = []
        self._counters = Counters()
        self._count = 0

    def __enter__(self) -> Self:
        server, probes = self.server, self._probes
        check_supported(server)
        with ExitStack() as stack:
            self._poller = Poller(server, self._conninfo, probes.keep_literals)
            stack.callback(self._poller.stop, _SQL_PATIENCE_SECONDS)
            self._poller.wait_for_first(_SQL_PATIENCE_SECONDS)
            if self._poller.wrong_server and self._conninfo:
                raise self._poller.wrong_server
            self._collect()
            layout = inspect_server(server, self._poller.session) if probes.waits else Layout()
            if not probes.decoding:
                layout.slot_pointer = 0
            self._layout = layout
            for feature, problem in layout.problems.items():
                self._note(f"no_{feature}", problem)
            budgets = self._choose_usdt()
            self._tracer = Tracer(
                server, layout, probes.ring_bytes, probes.stream_min_ns, programs(budgets)
            )
            stack.callback(self._tracer.close)
            self._usdt = Usdt(self._tracer, server)
            self._state_costs(budgets)

            started_at = time.time()
            self._origin_ns = self._taken_ns = time.monotonic_ns()
            self._tracer.attach(self._origin_ns)
            self._attach_usdt(budgets)
            self._attach_clocks()
            self.header = self._describe(started_at)
            self._tracer.set_slots(self.header.caches)
            self._steer(read_counters(server, layout))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _choose_usdt(self) -> dict[Group, float | None]:
        """The groups to attach, each with its budget."""
        probes, waits = self._probes, self._layout.wait_event_pointer
        available = available_groups(self.server)
        budgets: dict[Group, float | None] = {}
        if probes.causes and waits:
            budgets |= dict.fromkeys(
                available & {Group.OVERFLOWS, Group.MULTIXACTS}, _CAUSES_BUDGET
            )
        if self._layout.slot_pointer and Group.DECODING in available:
            budgets[Group.DECODING] = _DECODING_BUDGET
        if probes.hold_budget is not None:
            if not (waits and Group.HOLDS in available):
                raise PgsondeError(f"{self.server} has no USDT probes; they need --enable-dtrace")
            budgets[Group.HOLDS] = probes.hold_budget
        if probes.hits:
            if Group.HITS not in available:
                raise PgsondeError(
                    f"{self.server} has no probe on SLRU hits; --hits needs pgsonde's patched "
                    "PostgreSQL. Without it, sizes from the current one up are still predicted"
                )
            budgets[Group.HITS] = probes.hits_budget
        return budgets

    def _state_costs(self, budgets: dict[Group, float | None]) -> None:
        for group, kind, what, when in (
            (Group.HOLDS, "deep", "deep tracing", "LWLock acquisition and release"),
            (Group.HITS, "hits", "tracing hits", "SLRU lookup"),
        ):
            if group in budgets:
                share = budgets[group]
                self._note(
                    kind,
                    f"On this host, {what} costs at least {self._usdt.hit_seconds * 1e6:.1f} µs on "
                    f"every {when}, in all servers that run this binary. That can be most of a "
                    "busy server's time"
                    + (
                        "; --hits-budget sets a limit."
                        if share is None
                        else f", so it detaches past {share * 100:g}% of the CPUs over "
                        f"{BUDGET_SECONDS:.0f} s."
                    ),
                )

    def _attach_usdt(self, budgets: dict[Group, float | None]) -> None:
        for group, budget in budgets.items():
            try:
                self._usdt.attach(group, budget)
            except PgsondeError as error:
                if group in (Group.HOLDS, Group.HITS):  # these were asked for
                    raise
                self._note(f"no_{_FEATURES[group]}", f"A USDT probe was not attached: {error}.")

    def _attach_clocks(self) -> None:
        try:
            if self._layout.slot_pointer:
                self._tracer.attach_clocks(SAMPLE_NS)
        except PgsondeError as error:
            self._note("no_decoder_time", f"Decoders' time is not sampled in full: {error}.")

    def _describe(self, started_at: float) -> Header:
        """Called after attaching, so that no change to the list of cached pages goes unseen."""
        settings = next((s.settings for s in self._pending if isinstance(s, Sample)), None)
        caches, missing = cache_states(self.server, settings)
        if missing:
            self._note("no_shared_memory", missing)
        layout = self._layout
        addresses = {
            "waits": layout.wait_event_pointer,
            "queries": layout.entry_pointer,
            "locks": layout.proc_pointer,
            "multixacts": layout.multixact_state,
            "decoding": layout.slot_pointer,
        }
        return Header(
            started_at=started_at,
            host=platform.node(),
            kernel=platform.release(),
            pgsonde_version=version("pgsonde"),
            postmaster_pid=self.server.own_pid,
            data_directory=self.server.data_directory,
            major_version=self.server.major_version,
            caches=caches,
            features=(
                *(feature for feature, address in addresses.items() if address),
                *(feature for group, feature in _FEATURES.items() if group in self._usdt),
            ),
            wait_events={f"{event:x}": name for event, name in layout.wait_events.items()},
        )

    def ticks(self, done: Callable[[], bool]) -> Iterator[Tick]:
        """One an interval, until done() says so or the server stops; then what is left."""
        while not done():
            self._usdt.enforce_budgets(lambda group: self._note(*_WHEN_SPENT[group]))
            if self._probes.hits and Group.HITS not in self._usdt:
                break
            full = self._tracer.drain()
            left = self._probes.interval_seconds - (time.monotonic_ns() - self._taken_ns) / 1e9
            if not full and left > 0:
                time.sleep(min(left, _DRAIN_SECONDS))
                continue
            self._tracer.sweep()
            yield self._tick(time.monotonic_ns())
            if not self.server.is_unchanged():
                self._note("server_stopped", "The server stopped or crashed, so tracing ends.")
                break

        if skipped := self._tracer.skipped_calls():
            text = f"The kernel skipped a probe {skipped:,} times; as many events may be missing."
            self._note("skipped_calls", text)
        self._tracer.sweep()
        end_ns = time.monotonic_ns()
        self._tracer.detach()
        if self._probes.hits:
            share = self._usdt.share_of_cpus(Group.HITS, (end_ns - self._origin_ns) / 1e9)
            self._note("hits_cost", f"Tracing hits took at least {share:.1%} of the CPUs.")
        while self._tracer.drain():
            yield self._tick(end_ns)
        yield self._tick(end_ns, last=True)

    def _note(self, kind: str, text: str) -> None:
        self._pending.append(note := Note(time.monotonic_ns(), kind, text))
        self._on_note(note)

    def _collect(self) -> None:
        for result in self._poller.take():
            self._pending.append(result)
            if isinstance(result, Note):
                self._on_note(result)

    def _steer(self, counters: Counters) -> None:
        """Points the costlier sampling at what the counters show."""
        self._poller.sampler.watched_xids = [overflow.xid for overflow in counters.overflows]
        before, now = self._counters.next_multixact, counters.next_multixact
        if (
            now is not None
            and Group.MULTIXACTS not in self._usdt
            and (before is None or (now - before) % 2**32 >= _MULTIXACTS_WORTH_SAMPLING)
        ):
            self._tracer.sample_multixacts()
        self._counters = counters

    def _follow_up(self, tick: Tick) -> None:
        """Asks SQL about what the tick mentions."""
        names = self._poller.names
        for context in tick.contexts.values():
            names.want(ObjectKey("database", 0, context.database))
            names.want(ObjectKey("role", 0, context.role))
        for event, database, oid in {
            key[2:5]
            for key in ROW_KEY.iter_unpack(tick.rows.keys)
            if key[4] and key[7] == Kind.WAIT
        }:
            if (name := self.header.wait_name(event)).startswith("Lock:"):
                names.want(ObjectKey("relation", 0 if name == "Lock:object" else database, oid))

    def _overflow_events(self, overflows: Sequence[WaitEvent]) -> tuple[OverflowEvent, ...]:
        still_open = {overflow.xid for overflow in self._counters.overflows}
        return tuple(
            OverflowEvent(event.time_ns, event.row.pid, event.xid, event.row.context)
            for number, event in enumerate(overflows)
            if number < _OVERFLOWS_KEPT or event.xid in still_open
        )

    def _tick(self, end_ns: int, last: bool = False) -> Tick:
        origin_ns = self._origin_ns
        batch = self._tracer.take(end_ns)
        self._steer(read_counters(self.server, self._layout))
        messages = decode_messages(
            batch.messages, self._layout.backend_types, origin_ns, self._probes.keep_literals
        )
        self._count += 1
        span = self._taken_ns - origin_ns, end_ns - origin_ns
        counters = replace(
            self._counters, overflow_events=self._overflow_events(messages.overflows)
        )
        interval = Interval(
            *span, batch.counts, counters, batch.lost_rows, self._count, batch.lookups
        )
        self._taken_ns = end_ns
        phases = self._layout.phases
        tick = Tick(
            interval,
            batch.columns,
            rows=phases.add_rows(batch.rows, messages.stacks) if phases else batch.rows,
            contexts=messages.contexts,
            wait_events=messages.waits,
            lookups=batch.lookup_values,
        )
        self._follow_up(tick)
        if last:
            self._poller.stop(_SQL_PATIENCE_SECONDS)
        self._collect()
        pending = [replace(item, time_ns=item.time_ns - origin_ns) for item in self._pending]
        self._pending.clear()
        return replace(
            tick,
            samples=[item for item in pending if isinstance(item, Sample)],
            notes=[item for item in pending if isinstance(item, Note)],
            names=self._poller.names.take() | messages.names,
        )
