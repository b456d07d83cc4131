"""Active sessions over time: in which state they were, in which statement, and for which client."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from pgsonde_probes.recording.model import (
    CPU_SAMPLES,
    CPU_TIME,
    PROCESS_CPU,
    QUEUE_SAMPLES,
    SLRU_READS,
    WAIT_SAMPLES,
    WAITS,
    Interval,
    Recording,
    client_name,
)

from ..activity.summary import StatementKey, identify, is_idle
from .timeline import steps

__all__ = [
    "CPU",
    "OTHER",
    "QUEUED",
    "READS",
    "RUNNING",
    "Key",
    "Sessions",
    "Slice",
    "Splitter",
    "sessions",
]

CPU, QUEUED, RUNNING = "CPU", "Queued for a CPU", "Running"
READS = "SLRU reads"
"""No state: a count that comes along, with a million nanoseconds for each."""
OTHER = "(other)"
_MOST_QUERIES, _MOST_APPLICATIONS, _MOST_CLIENTS = 1000, 100, 100
_MOST_CELLS = 1_500_000


class Key(NamedTuple):
    """What some time was spent on."""

    state: str
    """CPU, QUEUED or a wait event. Where SQL was all that there was, RUNNING is the first two."""
    who: StatementKey
    client: str | None
    sampled: bool


class Splitter:
    """Splits the intervals of one recording. Idle waits are left out."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._by_query = recording.coverage(CPU_SAMPLES).is_available
        self._key = cache(self._find_key)
        self._who = cache(lambda context: identify(recording, context)[0])

    def _find_key(self, state: str | int, context: int, client: int, sampled: bool) -> Key | None:
        """Return the key for a state or a wait event's number, or None if that is an idle wait."""
        who, recording = self._who(context), self._recording
        state = state if isinstance(state, str) else recording.header.wait_name(state)
        if state in (CPU, QUEUED) and not recording.coverage(CPU_TIME).is_available:
            state = RUNNING
        if is_idle(state, who):
            return None
        return Key(state, who, client_name(client, recording.names), sampled)

    def split(self, interval: Interval) -> dict[Key, list[float]]:
        """Return the nanoseconds that each key has in an interval, and their variance."""
        sums: defaultdict[Key, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for wait in interval.rows(WAITS):
            if wait.ns and (key := self._key(wait.event, wait.context, wait.client, False)):
                sums[key][0] += wait.ns
        for process in () if self._by_query else interval.rows(PROCESS_CPU):
            who = self._who(process.context)._replace(text=None)
            sums[Key(CPU, who, None, False)][0] += process.ns
            sums[Key(QUEUED, who, None, False)][0] += process.queued_ns
        for read in interval.rows(SLRU_READS):
            if read.ns and (key := self._key(READS, read.context, read.client, False)):
                sums[key][0] += read.times * 10**6
        for table, state in ((CPU_SAMPLES, CPU), (QUEUE_SAMPLES, QUEUED), (WAIT_SAMPLES, None)):
            rows: Sequence[Any] = interval.rows(table)
            for row in rows:
                if row.ns and (key := self._key(state or row.event, row.context, row.client, True)):
                    known = sums[key]
                    known[0] += row.ns
                    known[1] += row.ns * row.ns / (row.samples or 1)
        return sums


@dataclass
class Slice:
    """One step of time. A gap has no seconds."""

    start: float
    end: float
    seconds: float
    """For how long waits were watched."""
    sample_seconds: float
    """The time that one sample stands for, on average."""
    keys: Sequence[int]
    ns: Sequence[float]


@dataclass(frozen=True)
class Sessions:
    """Past a limit, the smallest queries, applications and clients are each one, OTHER."""

    keys: Sequence[Key]
    slices: Sequence[Slice]


def _slice(start: float, end: float, seconds: float, sample: float, ns: Counter[int]) -> Slice:
    order = sorted(ns)
    return Slice(
        start, end, seconds, sample, array("I", order), array("d", map(ns.__getitem__, order))
    )


def sessions(recording: Recording, most_steps: int) -> Sessions:
    """With fewer steps, if they would otherwise have too many figures for a page."""
    splitter, numbers, slices = Splitter(recording), dict[Key, int](), []
    for step in steps(recording, most_steps):
        watched = [interval for interval in step.intervals if "waits" not in interval.shed]
        ns: Counter[int] = Counter()
        sampled_ns = variance = 0.0
        for interval in watched:
            for key, (amount, own_variance) in splitter.split(interval).items():
                ns[numbers.setdefault(key, len(numbers))] += round(amount)
                sampled_ns, variance = sampled_ns + amount * key.sampled, variance + own_variance
        span = recording.time(step.start_ns), recording.time(step.end_ns)
        seconds = sum(interval.ns for interval in watched) / 1e9
        slices.append(_slice(*span, seconds, variance / (sampled_ns or 1) / 1e9, ns))
    keys, renumbered = _folded(list(numbers), slices)
    if len(keys) < len(numbers):
        slices = [_joined([each], renumbered) for each in slices]
    while sum(len(each.keys) for each in slices) > _MOST_CELLS and len(slices) > 1:
        slices = [_joined(slices[at : at + 2], range(len(keys))) for at in range(0, len(slices), 2)]
    return Sessions(keys, slices)


def _joined(slices: Sequence[Slice], numbers: Sequence[int]) -> Slice:
    ns: Counter[int] = Counter()
    for each in slices:
        for key, amount in zip(each.keys, each.ns, strict=True):
            ns[numbers[key]] += round(amount)
    seconds, sample = sum(each.seconds for each in slices), max(s.sample_seconds for s in slices)
    return _slice(slices[0].start, slices[-1].end, seconds, sample, ns)


def _folded(keys: Sequence[Key], slices: Sequence[Slice]) -> tuple[list[Key], list[int]]:
    """The keys that are left, and each old one's number among them."""
    totals = [0.0] * len(keys)
    for each in slices:
        for key, amount in zip(each.keys, each.ns, strict=True):
            totals[key] += amount

    def largest(values: Sequence[object], most: int) -> set[object]:
        sums: Counter[object] = Counter()
        for value, total in zip(values, totals, strict=True):
            sums[value] += round(total)
        return {value for value, _ in sums.most_common(most)}

    queries = largest([key.who._replace(application=None) for key in keys], _MOST_QUERIES)
    applications = largest([key.who.application for key in keys], _MOST_APPLICATIONS)
    clients = largest([key.client for key in keys], _MOST_CLIENTS)
    numbers: dict[Key, int] = {}
    renumbered = []
    for state, who, client, sampled in keys:
        application = who.application if who.application in applications else OTHER
        who = who if who._replace(application=None) in queries else StatementKey(OTHER)
        client = client if client in clients else OTHER
        kept = Key(state, who._replace(application=application), client, sampled)
        renumbered.append(numbers.setdefault(kept, len(numbers)))
    return list(numbers), renumbered
