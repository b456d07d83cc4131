"""Attaches the hook on system calls for short turns, to sample what no cheaper hook shows.

That is the latency of SLRU reads and writes, and which statements create multixacts.
"""

import math
import random
import time

from ...bpf.tracer import Hook, Tracer
from .budget import hook_seconds

__all__ = ["SyscallTurns"]

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.04, 0.2
_ENOUGH_TIMINGS = 100
_BURST = 10  # so many times the usual reads end a pause
_MOST_OF_THE_TIME = 0.1
_MOST_OF_THE_CPUS = 0.004
_MANY_READS, _MANY_WRITES = 5, 20  # in one interval; a healthy server has a few


class SyscallTurns:
    """Begins a turn when there is something to sample, and then pauses for a random time.

    The pause keeps the turns to a tenth of the time, and their cost to 0.4% of the server's CPUs.
    Only a sudden burst of reads cuts it short.
    """

    def __init__(self, tracer: Tracer, cpus: float) -> None:
        self._tracer, self._cpus = tracer, cpus
        self._began: float | None = None
        self._due = self._cost_before = 0.0
        self._timings_before = self._most_reads = self._usual_reads = 0

    def work(self, wants_statements: bool) -> float:
        """Begin or end a turn if that is due, and return the seconds until the next call."""
        tracer, now = self._tracer, time.monotonic()
        reads, writes = tracer.held_slru_io
        self._most_reads = max(self._most_reads, reads)
        if self._began is not None:
            has_enough = tracer.slru_timings - self._timings_before >= _ENOUGH_TIMINGS
            length = _SHORTEST_SECONDS if has_enough and not wants_statements else _LONGEST_SECONDS
            if now < self._began + length:
                return min(_SHORTEST_SECONDS, self._began + length - now)
            self.end()
            return math.inf
        is_due = now >= self._due or reads > _BURST * max(_BURST, self._usual_reads)
        if is_due and (reads >= _MANY_READS or writes >= _MANY_WRITES or wants_statements):
            self._usual_reads, self._most_reads = self._most_reads, reads
            self._began, self._timings_before = now, tracer.slru_timings
            self._cost_before = hook_seconds(tracer, Hook.SYSCALLS)
            tracer.attach_hook(Hook.SYSCALLS)
            return _SHORTEST_SECONDS
        return math.inf

    def end(self) -> None:
        """End the current turn, if there is one."""
        if self._began is not None:
            self._tracer.detach_hook(Hook.SYSCALLS)
            now, cost = time.monotonic(), hook_seconds(self._tracer, Hook.SYSCALLS)
            period = max(
                (now - self._began) / _MOST_OF_THE_TIME,
                (cost - self._cost_before) / (_MOST_OF_THE_CPUS * self._cpus),
            )
            self._due, self._began = self._began + period * random.uniform(0.5, 1.5), None
