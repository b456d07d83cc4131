"""The source that runs the BPF programs, and takes the rows and events that they produce."""

import platform
import time
from dataclasses import replace

from ...recording.model import DECODER_TIME, TABLES, Header, Tick
from ...server import Server
from ...server.layout import Session
from ...server.resources.cpus import find_cpu_limit
from ..programs import Setup
from ..programs.causes import MULTIXACTS
from ..programs.lookups import HITS
from ..tracing import loading
from ..tracing.cutoff import until
from ..tracing.sampler import ProcessSampler
from ..tracing.tiers import Tiers
from ..tracing.usdt import Usdt
from ..tracing.valve import Valve
from .base import Capture, Source, TickBuilder

__all__ = ["TracingSource"]

_DRAIN_SECONDS, _QUIET_DRAIN_SECONDS = 0.05, 0.125


class TracingSource(Source):
    """Collects data from the BPF programs, and ends collection when the server stops or crashes.

    `period` and `budget` limit only the sampling of all processes. Probes.max_cpu limits the
    tracing of the scheduler and system calls, and each group of USDT probes has its own CPU limit.
    """

    tables = tuple(t for t in TABLES.values() if t.kernel and t is not DECODER_TIME)
    period, budget = 0.05, 0.005

    def __init__(self, server: Server, capture: Capture, session: Session | None) -> None:
        """Find the server's memory layout, and load the BPF programs that the layout allows.

        Struct offsets are checked against `session`, which is pgsonde's own SQL session.
        """
        self._server, self._capture, probes = server, capture, capture.probes
        self.layout, self.phases = loading.inspect(server, session, probes)
        for feature, problem in self.layout.problems.items():
            capture.note(f"no_{feature}", problem)
        self._setup = Setup(probes, self.layout, server.has_csnlog)
        self.tracer, budgets = loading.load(server, self._setup, capture.note)
        capture.cleanup.callback(self.tracer.close)
        self._cpu_limit, may_pause = find_cpu_limit(server), probes.max_cpu is not None
        self._usdt = Usdt(
            self.tracer, server, budgets, capture.note, may_pause, self._cpu_limit.cpus
        )
        self._usdt.note_costs()
        self._tiers = Tiers(self.tracer, self._usdt, probes.mode, capture.tell)
        self._sampler = ProcessSampler(self.tracer, self.period, self.budget)
        self._valve: Valve | None = None
        self._held = self._alive_ns = 0
        self._is_stopping = self._is_detached = self._has_crashed = False

    def start(self, header: Header) -> Header:
        self.tracer.begin(self._capture.origin_ns, loading.hooks(self._setup))
        loading.attach_timers(self.tracer, self._setup, self._capture.note)
        self._tiers.start()
        return replace(
            header,
            host=platform.node(),
            kernel=platform.release(),
            postmaster_pid=self._server.own_pid,
            features=(*loading.features(self._setup), *self._usdt.features, *self._usdt.paused),
            wait_events={f"{event:x}": name for event, name in self.layout.wait_events.items()},
            samples_per_second=self._capture.probes.samples_per_second,
            cpus=self._cpu_limit.whole_cpus,
            cpu_quota=self._cpu_limit.quota,
            shared_buffers=self.layout.shared_buffers,
        )

    def ready(self, header: Header) -> None:
        self.tracer.set_slots(header.caches)
        if (limit := self._capture.probes.max_cpu) is not None:
            cpus = self._cpu_limit.cpus
            self._valve = Valve(self.tracer, self._usdt, limit, cpus, self._capture.tell)

    def sample_multixacts(self) -> None:
        """Sample who creates multixacts in this interval, unless a USDT probe counts them."""
        if MULTIXACTS not in self._usdt and not (self._valve and self._valve.shed):
            self.tracer.sample_multixacts()

    def work(self, is_due: bool) -> float:
        probes, until_sample = self._capture.probes, self._sampler.sample_if_due()
        self._usdt.enforce_budgets()
        self.is_full, now_ns = self.tracer.drain(), time.monotonic_ns()
        is_busy, self._held = self.tracer.held > self._held, self.tracer.held
        if (is_busy or is_due or self.is_full) and not self._server.is_unchanged():
            self.is_finished = True
        else:
            self._alive_ns = now_ns - self._capture.origin_ns
            self.is_finished = probes.hits and HITS not in self._usdt
        is_quiet = self._tiers.sampling or (probes.frugal and not is_busy)
        return min(until_sample, _QUIET_DRAIN_SECONDS if is_quiet else _DRAIN_SECONDS)

    def flush(self) -> None:
        if not self._is_detached:
            self.tracer.sweep()

    def fill(self, tick: TickBuilder) -> None:
        sampled, end_ns = self._tiers.sampling, tick.interval.end_ns
        if self._is_stopping:
            self._detach(end_ns)
            self.is_full = self.tracer.drain()
            tick.is_last = not self.is_full
        shed = tuple(sorted(self._valve.shed)) if self._valve and not sampled else ()
        if not self._is_stopping:
            self._tiers.close_if_due(end_ns / 1e9)
        self.batch, self._held = self.tracer.take(self._capture.origin_ns + end_ns), 0
        tick.tables |= self.batch.tables
        tick.interval = replace(
            tick.interval,
            counts=self.batch.counts,
            lost_rows=self.batch.lost_rows,
            lookups=self.batch.lookups,
            shed=shed,
            sampled=sampled,
            blobs=self.batch.blobs,
        )
        if tick.traces_syscalls:
            tick.counters = replace(tick.counters, data_cache=self.batch.data_cache)
        else:
            self.batch.blobs.pop("pages", None)

    def finish(self, header: Header, tick: Tick) -> Tick:
        if self._is_stopping:
            # After a crash the postmaster has new children, which use new caches.
            return until(tick, self._alive_ns) if self._has_crashed else tick
        if valve := self._valve:
            costs = valve.stand_by() if self._tiers.sampling else valve.adjust()
            tick = replace(tick, cost_seconds=costs)
        self._tiers.open_if_needed(header, tick)
        return tick

    def stop(self) -> None:
        self._is_stopping, note = True, self._capture.note
        if not self._server.is_unchanged():
            self._capture.server_ended = True
            note("server_stopped", "The server stopped or crashed at the end of this window.")
        if skipped := self.tracer.skipped_calls():
            text = f"The kernel skipped a probe {skipped:,} times; as many events may be missing."
            note("skipped_calls", text)

    def _detach(self, end_ns: int) -> None:
        if not self._is_detached:
            self.tracer.detach()
            self._usdt.note_total_cost(end_ns / 1e9)
            self._is_detached, self._has_crashed = True, self._server.has_crashed()
