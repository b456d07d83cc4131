"""Rounds a sampled second, so that its size doesn't grow with the load. Exact ones stay whole.

What rounding takes from a key in one second is given back the next time that the key is seen. So
over any range, each query's time in each state is off by less than one step.
"""

import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from ..model import SAMPLE_KINDS, Counters, Kind, Poll, Row, Transaction

__all__ = ["Rounder"]

_STEPS_A_SECOND = 128
_MILLISECOND = 10**6
_MOST_KEYS = 20_000
_FEW_PROCESSES = 64
_YOUNG_SECONDS = 2.0
_WARY_POLLS = 3


def _step_ns(total_ns: int) -> int:
    """A power of two of milliseconds."""
    return _MILLISECOND << (total_ns // (_STEPS_A_SECOND * _MILLISECOND)).bit_length()


class Rounder:
    """For the seconds of one run, in their order."""

    def __init__(self) -> None:
        self._phases: dict[Hashable, float] = {}
        self._random = random.Random(0)
        self._wary = 0

    def _steps(self, key: Hashable, ns: int, step_ns: int) -> int:
        steps = (self._phases.get(key) or self._random.random()) + ns / step_ns
        self._phases[key] = steps % 1
        return int(steps)

    def rows(self, rows: Sequence[Row], is_lock: Callable[[int], bool]) -> Iterator[Row]:
        """Long waits for locks keep their milliseconds, since they name the blocked processes."""
        if len(self._phases) > _MOST_KEYS:
            self._phases.clear()
        samples, processes = [], []
        for row in rows:
            if row.kind in SAMPLE_KINDS and row.extra and is_lock(row.event):
                ns, extra = (round(each, -6) for each in (row.ns, row.extra))
                yield row._replace(ns=ns, extra=extra)
            elif row.kind in SAMPLE_KINDS:
                samples.append(row)
            elif row.kind == Kind.CPU:
                processes.append(row)
            elif not Kind.SPILL <= row.kind <= Kind.SNAPSHOTS:  # a part of a decoder's second
                yield row
        yield from self._samples(samples)
        yield from self._processes(processes)

    def _samples(self, rows: Sequence[Row]) -> Iterator[Row]:
        """A row counts as no more samples than it has steps, so its error allows for this."""
        step_ns = _step_ns(sum(row.ns for row in rows))
        for row in rows:
            if steps := self._steps((row.context, row.event, row.kind), row.ns, step_ns):
                ns = steps * step_ns
                long_ns = ns if 2 * row.extra > row.ns else 0
                yield Row(*row[:8], min(row.times, steps), ns, long_ns, b"")

    def _processes(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Among few, one that hardly ran keeps its row: that is how a listener is known."""
        cpu_step = _step_ns(sum(row.ns for row in rows))
        queue_step = _step_ns(sum(row.extra for row in rows))
        for row in rows:
            cpu_ns = self._steps(row.pid, row.ns, cpu_step) * cpu_step
            queued_ns = self._steps(-row.pid, row.extra, queue_step) * queue_step
            if cpu_ns or queued_ns or len(rows) <= _FEW_PROCESSES:
                yield Row(*row[:9], cpu_ns, queued_ns, b"")

    def poll(self, sample: Poll, counters: Counters) -> Poll:
        """Without young transactions, except just after one may have been a culprit."""
        self._wary = _WARY_POLLS if sample.blocked or counters.overflows else max(0, self._wary - 1)
        oldest = (t for t in sample.oldest if self._wary or not _is_young(t))
        return replace(sample, oldest=tuple(oldest), busy=None)


def _is_young(session: Transaction) -> bool:
    return session.seconds is not None and session.seconds < _YOUNG_SECONDS
