"""Runs the tracer and the SQL poller against one server, and hands out what they find as ticks."""

import platform
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from typing import Self

from ..errors import PgsondeError
from ..probes import Mode, Probes
from ..recording.model import (
    DATA_READS,
    DECODER_TIME,
    Counters,
    Frame,
    Header,
    Interval,
    Note,
    ObjectKey,
    OverflowEvent,
    Poll,
    Setting,
    StackKind,
    Tick,
    WaitEvent,
)
from ..server import Server
from ..server.layout import Layout, inspect_server
from ..server.memory import Image
from ..server.resources.cpus import find_cpu_limit
from ..server.resources.growth import MemoryWatch
from ..server.resources.headroom import MemoryLimits
from ..server.resources.sleeps import SleepWatch
from ..server.shmem.clients import ConnectionSlots
from ..server.shmem.counters import read_counters, with_use
from ..server.shmem.resizing import ResizeWatch
from ..server.sizes import cache_states
from ..server.verified import check_supported, doubts
from ..sql.poller import Poller
from ..stacks.code_table import CodeTable
from ..stacks.decoder_time import Phases
from ..stacks.stack_namer import StackNamer
from . import loading
from .cutoff import until
from .looks import Looks
from .messages import Pieces, decode_messages
from .sources import Setup, Timer, Tracepoints, of_kind
from .sources.causes import MULTIXACTS
from .sources.lookups import HITS
from .tiers import Tiers
from .usdt import Usdt
from .valve import Valve

__all__ = ["Collector", "Probes"]

_DRAIN_SECONDS = 0.05
_QUIET_DRAIN_SECONDS = 0.125
_SQL_PATIENCE_SECONDS = 0.6
_MULTIXACTS_WORTH_SAMPLING = 20  # in one interval
_OVERFLOWS_KEPT = 10
_INTERVALS_A_ROOM = 8
_READS_WORTH_NAMING, _RELATIONS_NAMED = 100, 10


class Collector:
    """Tracing starts when the `with` block is entered; iterate over ticks() inside it."""

    def __init__(
        self,
        server: Server,
        conninfo: str = "",
        probes: Probes = Probes(),  # noqa: B008
        on_note: Callable[[Note], None] = lambda note: None,
    ) -> None:
        self.server = server
        self._conninfo, self._probes, self._on_note = conninfo, probes, on_note
        self._pending: list[Poll | Note] = []
        self._counters = Counters()
        self._settings: Mapping[str, Setting] = {}
        self._limits = MemoryLimits(server)
        self._memory, self._sleepers = MemoryWatch(server, self._limits), SleepWatch(server)
        self._count = self._shared_buffers = 0
        self._unfinished: Pieces = {}
        self._valve: Valve | None = None
        self._phases: Phases | None = None
        self.server_ended = False
        """Whether ticks() ended because the server stopped or crashed."""

    def __enter__(self) -> Self:
        server, probes = self.server, self._probes
        check_supported(server, probes.unverified)
        if mark := doubts(server):
            self._note("unverified", mark)
        with ExitStack() as stack:
            self._poller = Poller(server, self._conninfo, probes)
            stack.callback(self._poller.stop, _SQL_PATIENCE_SECONDS)
            self._poller.wait_for_first(_SQL_PATIENCE_SECONDS)
            if self._poller.wrong_server and self._conninfo:
                raise self._poller.wrong_server
            self._collect()
            self._layout = layout = self._inspect()
            for feature, problem in layout.problems.items():
                self._note(f"no_{feature}", problem)
            self._doorway = ConnectionSlots(server, layout)
            self._setup = setup = Setup(probes, layout, server.has_csnlog)
            self._tracer, budgets = loading.load(server, setup, self._note)
            stack.callback(self._tracer.close)
            self._cpu_limit = find_cpu_limit(server)
            cpus, rests = self._cpu_limit.cpus, probes.max_cpu is not None
            self._usdt = Usdt(self._tracer, server, budgets, self._note, rests, cpus)
            self._usdt.state_costs()
            if probes.stacks:
                addresses = self._tracer.unwinder_addresses
                self._code = CodeTable(server, addresses, probes.debug_folders, self._note)
                sampled = StackKind.CPU in probes.stacks
                self._namer = StackNamer(self._code, layout.backend_types, with_kernel=sampled)
                if text := self._namer.kernel_note:
                    self._note("no_kernel_names", text)

            started_at = time.time()
            self._origin_ns = self._taken_ns = time.monotonic_ns()
            self._tracer.begin(self._origin_ns, loading.hooks(setup))
            loading.attach_timers(self._tracer, setup, self._note)
            self._tiers = Tiers(self._tracer, self._usdt, probes.mode, self.tell)
            self._tiers.start()
            self._resizes = ResizeWatch(server)
            self.header = self._describe(started_at)
            self._tracer.set_slots(self.header.caches)
            self._steer(read_counters(server, layout))
            if probes.max_cpu is not None:
                self._valve = Valve(self._tracer, self._usdt, probes.max_cpu, cpus, self.tell)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def for_server(self, server: Server) -> "Collector":
        """Another like this one, not yet started."""
        return Collector(server, self._conninfo, self._probes, self._on_note)

    def _inspect(self) -> Layout:
        """With no address for what is not to be traced."""
        probes = self._probes
        if not (probes.waits or probes.stacks):
            return Layout()
        layout = inspect_server(self.server, self._poller.session)
        self._shared_buffers = layout.pool.count if layout.pool else 0
        if probes.mode is not Mode.EXACT and not layout.wait_event_pointer:
            why = " ".join(layout.problems.values())
            raise PgsondeError(f"this server can't be sampled. {why} Use --mode exact")
        if not probes.waits:
            layout.wait_event_pointer = layout.proc_pointer = layout.multixact_state = 0
        if not (probes.waits and probes.slru and probes.data_reads) or probes.mode is Mode.SAMPLE:
            layout.pool = None
        if not (probes.waits and probes.decoding) or probes.mode is Mode.SAMPLE:
            layout.slot_pointer = 0
        if layout.slot_pointer:
            with (
                layout.trying("decoding", "Logical decoding is not traced"),
                Image(self.server.pid) as image,
            ):
                self._phases = Phases(self.server, image, layout.wait_events)
            if self._phases is None:
                layout.slot_pointer = 0
        return layout

    def _describe(self, started_at: float) -> Header:
        """Called after attaching, so that no change to the list of cached pages goes unseen."""
        caches, missing = cache_states(self.server, self._settings)
        if missing:
            self._note("no_shared_memory", missing)
        layout = self._layout
        addresses = {
            "waits": layout.wait_event_pointer,
            "queries": layout.entry_pointer,
            "locks": layout.proc_pointer,
            "multixacts": layout.multixact_state,
            "decoding": layout.slot_pointer,
            "data_reads": layout.pool,
        }
        unbudgeted = (*of_kind(Tracepoints, self._setup), *of_kind(Timer, self._setup))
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
                *(source.feature for source in unbudgeted if source.feature),
                *self._usdt.features,
                *self._usdt.resting,
                *(
                    kind.feature
                    for kind in sorted(self._probes.stacks)
                    if kind is not StackKind.OFFCPU or layout.wait_event_pointer
                ),
            ),
            wait_events={f"{event:x}": name for event, name in layout.wait_events.items()},
            samples_a_second=self._probes.samples_a_second,
            mode=self._probes.mode,
            cpus=self._cpu_limit.whole_cpus,
            cpu_quota=self._cpu_limit.quota,
            shared_buffers=self._shared_buffers,
        )

    def ticks(self, done: Callable[[], bool]) -> Iterator[Tick]:
        """One an interval, until done() says so or the server stops; then what is left."""
        unchanged_ns, held = self._origin_ns, 0
        looks = Looks(self._tracer)
        while not done():
            until_look = looks.take_if_due()
            self._usdt.enforce_budgets()
            if self._probes.hits and HITS not in self._usdt:
                break
            if self._probes.stacks:
                self._code.add_new_files()
            full, now_ns = self._tracer.drain(), time.monotonic_ns()
            left = self._probes.interval_seconds - (now_ns - self._taken_ns) / 1e9
            busy, due = self._tracer.held > held, full or left <= 0
            if (busy or due) and not self.server.is_unchanged():
                break
            unchanged_ns, held = now_ns, self._tracer.held
            if not due:
                quiet = self._tiers.sampling or (self._probes.frugal and not busy)
                time.sleep(min(left, until_look, _QUIET_DRAIN_SECONDS if quiet else _DRAIN_SECONDS))
                continue
            yield self._end_interval()
            held = 0

        if not self.server.is_unchanged():
            self.server_ended = True
            self._note("server_stopped", "The server stopped or crashed at the end of this window.")

        if skipped := self._tracer.skipped_calls():
            text = f"The kernel skipped a probe {skipped:,} times; as many events may be missing."
            self._note("skipped_calls", text)
        self._tracer.sweep()
        end_ns = time.monotonic_ns()
        self._tracer.detach()
        self._usdt.state_total((end_ns - self._origin_ns) / 1e9)
        # After a crash the postmaster has new children, which use new caches.
        crashed, last = self.server.has_crashed(), False
        while not last:
            last = not self._tracer.drain()
            tick = self._tick(end_ns, self._tiers.sampling, self._shed(), last)
            yield until(tick, unchanged_ns - self._origin_ns) if crashed else tick

    def _end_interval(self) -> Tick:
        tiers, valve, sampled = self._tiers, self._valve, self._tiers.sampling
        self._tracer.sweep()
        end_ns = time.monotonic_ns()
        shed = self._shed()
        tiers.close_if_due((end_ns - self._origin_ns) / 1e9)
        tick = self._tick(end_ns, sampled, shed)
        if valve:
            tick = replace(
                tick, cost_seconds=valve.stand_by() if tiers.sampling else valve.adjust()
            )
        tiers.open_if_needed(self.header, tick)
        return tick

    def _shed(self) -> tuple[str, ...]:
        return tuple(sorted(self._valve.shed)) if self._valve and not self._tiers.sampling else ()

    def tell(self, kind: str, text: str) -> None:
        """A note for the user alone, on what the recording marks in another way."""
        self._on_note(Note(time.monotonic_ns(), kind, text))

    def _note(self, kind: str, text: str) -> None:
        self._pending.append(note := Note(time.monotonic_ns(), kind, text))
        self._on_note(note)

    def _collect(self) -> None:
        for result in self._poller.take():
            self._pending.append(result)
            if isinstance(result, Note):
                self._on_note(result)
            else:
                self._settings = result.settings

    def _steer(self, counters: Counters) -> None:
        """Points the costlier sampling at what the counters show."""
        self._poller.sampler.watched_xids = [overflow.xid for overflow in counters.overflows]
        before, now = self._counters.next_multixact, counters.next_multixact
        if (
            now is not None
            and MULTIXACTS not in self._usdt
            and not (self._valve and self._valve.shed)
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
        if tick.interval.data_reads >= _READS_WORTH_NAMING:
            reads: Counter[tuple[int, int]] = Counter()
            for read in tick.interval.rows(DATA_READS):
                reads[read.file_database, read.file] += read.samples << read.sample_shift
            for (database, file), _ in reads.most_common(_RELATIONS_NAMED):
                names.want(ObjectKey("database", 0, database))
                names.want(ObjectKey("file", database, file))
        waits = tick.interval.waits()
        locks = {(row.event, row.lock_database, row.relation) for row in waits if row.relation}
        for event, database, oid in locks:
            if (name := self.header.wait_name(event)).startswith("Lock:"):
                names.want(ObjectKey("relation", 0 if name == "Lock:object" else database, oid))

    def _overflow_events(self, overflows: Sequence[WaitEvent]) -> tuple[OverflowEvent, ...]:
        still_open = {overflow.xid for overflow in self._counters.overflows}
        return tuple(
            OverflowEvent(event.time_ns, event.row.pid, event.xid, event.row.context)
            for number, event in enumerate(overflows)
            if number < _OVERFLOWS_KEPT or event.xid in still_open
        )

    def _tick(self, end_ns: int, sampled: bool, shed: tuple[str, ...], last: bool = False) -> Tick:
        origin_ns = self._origin_ns
        self._resizes.before_end()
        batch = self._tracer.take(end_ns)
        self._collect()
        caches, resizing = self._resizes.after_end(self.header.caches, self._settings)
        if resizing:
            self._tracer.set_slots(caches)
        self._steer(read_counters(self.server, self._layout, self._counters))
        messages = decode_messages(
            batch.messages,
            self._layout.backend_types,
            origin_ns,
            self._probes.keep_literals,
            self._unfinished,
            self._poller.encodings,
        )
        self._count += 1
        span = self._taken_ns - origin_ns, end_ns - origin_ns
        traced = not sampled and "slru_io" not in shed
        counters = replace(
            self._counters,
            data_cache=with_use(batch.data_cache, self.server, self._layout) if traced else None,
            room=self._limits.room() if traced or self._count % _INTERVALS_A_ROOM == 1 else None,
            overflow_events=self._overflow_events(messages.overflows),
            connections=self._doorway.if_full() if self._poller.is_shut_out else None,
            growths=self._memory.growths(),
            sleeps=self._sleepers.sleeps(batch.tables, span[1] - span[0]),
            caches=caches,
            resizing=resizing,
        )
        tables, frames = dict(batch.tables), dict[int, Frame]()
        if self._phases:
            tables[DECODER_TIME] = self._phases.rows(messages.stacks)
        if self._probes.stacks:
            frames, stacks = self._namer.take(messages.frames, batch.stack_keys, batch.stack_sums)
            tables |= stacks
        interval = Interval(
            *span,
            batch.counts,
            counters,
            batch.lost_rows,
            self._count,
            batch.lookups,
            shed,
            sampled,
            tables=tables,
            blobs={name: blob for name, blob in batch.blobs.items() if traced or name != "pages"},
        )
        self._taken_ns = end_ns
        tick = Tick(interval, contexts=messages.contexts, frames=frames, wait_events=messages.waits)
        self._follow_up(tick)
        if last:
            self._poller.stop(_SQL_PATIENCE_SECONDS)
        self._collect()
        pending = [replace(item, time_ns=item.time_ns - origin_ns) for item in self._pending]
        self._pending.clear()
        return replace(
            tick,
            polls=[item for item in pending if isinstance(item, Poll)],
            notes=[item for item in pending if isinstance(item, Note)],
            names=self._poller.names.take() | messages.names,
        )
