"""Rounds a sampled second, so that its size doesn't grow with the load. Exact ones stay whole.

What rounding takes from a key in one second is given back the next time that the key is seen. So
over any range, each query's time in each state is off by less than one step.
"""

import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ..model import (
    DECODING_TABLES,
    PROCESS_CPU,
    SAMPLE_TABLES,
    Counters,
    Header,
    Poll,
    ProcessCpu,
    Table,
    Tables,
    Transaction,
)

__all__ = ["Rounder"]

_STEPS_PER_SECOND = 128
_MILLISECOND = 10**6
_MOST_KEYS = 20_000
_FEW_PROCESSES = 64
_YOUNG_SECONDS = 2.0
_POLLS_AFTER_TROUBLE = 3


def _step_ns(total_ns: int) -> int:
    """Return the step to round to, a power of two of milliseconds, for a second's total time."""
    return _MILLISECOND << (total_ns // (_STEPS_PER_SECOND * _MILLISECOND)).bit_length()


class Rounder:
    """Rounds the sampled seconds of one run, which must come in order."""

    def __init__(self, header: Header) -> None:
        self._is_lock = cache(lambda event: header.wait_name(event).startswith("Lock:"))
        self._phases: dict[Hashable, float] = {}
        self._random = random.Random(0)
        self._whole_polls = 0

    def _steps(self, key: Hashable, ns: int, step_ns: int) -> int:
        steps = (self._phases.get(key) or self._random.random()) + ns / step_ns
        self._phases[key] = steps % 1
        return int(steps)

    def tables(self, tables: Tables) -> Tables:
        """Return a sampled second's tables, rounded, without the stray rows of a decoder."""
        if len(self._phases) > _MOST_KEYS:
            self._phases.clear()
        rounded = {table: rows for table, rows in tables.items() if table not in DECODING_TABLES}
        samples = (row for table in SAMPLE_TABLES for row in tables.get(table, ()))
        step_ns = _step_ns(sum(row.ns for row in samples if not self._is_long_lock_wait(row)))
        for table in SAMPLE_TABLES:
            rounded[table] = list(self._samples(table, tables.get(table, ()), step_ns))
        return rounded | {PROCESS_CPU: list(self._processes(tables.get(PROCESS_CPU, ())))}

    def _is_long_lock_wait(self, row: Any) -> bool:
        return bool(row.long_ns) and self._is_lock(row.event)

    def _samples(self, table: Table[Any], rows: Sequence[Any], step_ns: int) -> Iterator[Any]:
        """Round samples. Long lock waits keep their milliseconds, as they name blocked processes.

        A row counts as no more samples than it has steps, so its error allows for the rounding.
        """
        for row in rows:
            if self._is_long_lock_wait(row):
                yield row._replace(ns=round(row.ns, -6), long_ns=round(row.long_ns, -6))
            elif steps := self._steps((row.context, row.event, table), row.ns, step_ns):
                ns = steps * step_ns
                long_ns = ns if 2 * row.long_ns > row.ns else 0
                yield table.row(*row[:-3], min(row.samples, steps), ns, long_ns)

    def _processes(self, rows: Sequence[ProcessCpu]) -> Iterator[ProcessCpu]:
        """Round CPU times. Among few processes, even one that hardly ran keeps its row.

        That row is how a session that listens for NOTIFY is recognised.
        """
        cpu_step = _step_ns(sum(row.ns for row in rows))
        queue_step = _step_ns(sum(row.queued_ns for row in rows))
        for row in rows:
            cpu_ns = self._steps(row.pid, row.ns, cpu_step) * cpu_step
            queued_ns = self._steps(-row.pid, row.queued_ns, queue_step) * queue_step
            if cpu_ns or queued_ns or len(rows) <= _FEW_PROCESSES:
                yield ProcessCpu(*row[:-2], cpu_ns, queued_ns)

    def poll(self, poll: Poll, counters: Counters) -> Poll:
        """Return a poll without its young transactions, unless one may just have been a culprit."""
        is_trouble = poll.blocked or counters.overflows
        self._whole_polls = _POLLS_AFTER_TROUBLE if is_trouble else max(0, self._whole_polls - 1)
        oldest = (t for t in poll.oldest if self._whole_polls or not _is_young(t))
        return replace(poll, oldest=tuple(oldest), busy=None)


def _is_young(session: Transaction) -> bool:
    return session.seconds is not None and session.seconds < _YOUNG_SECONDS
