"""Checks traced reads and writes against pg_stat_slru, which counts the same ones, but late.

A session reports its counts when it next goes idle, or up to 10 s after that. The checkpointer, the
startup process and walsenders report only when they exit. So the view may lag by any amount, and
may leap ahead of the trace when work from before the window is reported.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from pgsonde_probes.recording.model import (
    ALL_CACHES,
    CACHES,
    MAX_BUSY,
    Kind,
    Poll,
    Recording,
    version,
)

__all__ = ["Disagreement", "disagreements"]

_TOLERANCE = 0.2
_LEAST_GAP = 50
_STEPS_AHEAD = 3
_REPORTED_WITHIN_NS = 12 * 10**9
_KINDS = {"reads": Kind.SLRU_READ, "writes": Kind.SLRU_WRITE}


@dataclass(frozen=True)
class Disagreement:
    """A count on which the trace and pg_stat_slru differ. As a string, it is the note."""

    cache: str
    what: str
    """reads or writes."""
    traced: int
    counted: int
    """By pg_stat_slru."""

    def __str__(self) -> str:
        return (
            f"Don't trust the figures for {self.cache}: pgsonde traced {self.traced:,} {self.what} "
            f"where pg_stat_slru counted {self.counted:,}, which that view's lag does not explain."
        )


def disagreements(recording: Recording) -> dict[str, Disagreement]:
    """By cache. pg_csnlog has no row of its own in the view, and is not checked."""
    recording = recording.unbroken("slru_io")
    found: dict[str, Disagreement] = {}
    for cache in CACHES if recording.intervals else ():
        for what in _KINDS:
            for samples in _between_resets(recording, cache, what):
                if result := _missed(recording, samples, cache, what) or _invented(
                    recording, samples, cache, what
                ):
                    found.setdefault(cache, result)
    return found


def _count(sample: Poll, cache: str, what: str) -> int:
    return int(getattr(sample.slrus[cache], what))


def _is_far_above(larger: int, smaller: int) -> bool:
    return larger - smaller >= max(_LEAST_GAP, _TOLERANCE * larger)


def _between_resets(recording: Recording, cache: str, what: str) -> Iterator[list[Poll]]:
    """A promotion counts as one, because the startup process then reports all that it did."""
    part: list[Poll] = []
    for sample in recording.polls:
        if cache not in sample.slrus or sample.time_ns > recording.intervals[-1].end_ns:
            continue
        if part and (
            _count(sample, cache, what) < _count(part[-1], cache, what)
            or sample.in_recovery != part[-1].in_recovery
        ):
            yield part
            part = []
        part.append(sample)
    if part:
        yield part


def _busy_since(sample: Poll, time_ns: int) -> set[int | None] | None:
    """The processes that have had no chance to report since then. None if too many to list."""
    seconds = (sample.time_ns - time_ns) / 1e9
    if sample.busy is None:
        return {each.pid for each in sample.oldest if (each.seconds or 0) >= seconds}
    pids: set[int | None] = {pid for pid, age in sample.busy if age >= seconds}
    return pids if len(pids) < MAX_BUSY else None


def _missed(
    recording: Recording, samples: Sequence[Poll], cache: str, what: str
) -> Disagreement | None:
    """The view keeps pulling ahead, in steps in which no work from before the window ended."""
    if _count(samples[-1], cache, what) - _count(samples[0], cache, what) < _LEAST_GAP:
        return None
    intervals = recording.intervals
    began_ns, ends = intervals[0].start_ns, [interval.end_ns for interval in intervals]
    each = (i.counts.get(cache) for i in intervals)
    traced = list(accumulate(getattr(c, what) + c.lost if c else 0 for c in each))
    counted = widest = steps = 0
    ended_before = False
    result = None
    for before, after in pairwise(samples):
        earlier, later = _busy_since(before, began_ns), _busy_since(after, began_ns)
        ended = earlier is None or later is None or not earlier <= later
        # On 14 a report takes up to half a second to show.
        skip, ended_before = ended or ended_before or before.time_ns < began_ns, ended
        if skip:
            continue
        counted += _count(after, cache, what) - _count(before, cache, what)
        seen = traced[bisect_left(ends, after.time_ns)]
        if counted - seen > widest:
            widest, steps = counted - seen, steps + 1
            if steps >= _STEPS_AHEAD and _is_far_above(counted, seen):
                result = Disagreement(cache, what, seen, counted)
    return result


def _invented(
    recording: Recording, samples: Sequence[Poll], cache: str, what: str
) -> Disagreement | None:
    """Clients that have been idle since were traced doing more than the whole server counted."""
    first, last = samples[0], samples[-1]
    if version(recording.header.major_version).has_stats_collector or last.busy is None:
        return None
    due_ns = last.time_ns - _REPORTED_WITHIN_NS
    due = [i for i in recording.intervals if first.time_ns <= i.start_ns and i.end_ns <= due_ns]
    counted = _count(last, cache, what) - _count(first, cache, what)
    at_most = sum(getattr(i.counts[cache], what) for i in due if cache in i.counts)
    if not _is_far_above(at_most, counted):
        return None
    silent: set[int | None] = set()
    for sample in samples:
        if sample.time_ns >= due_ns:
            if (busy := _busy_since(sample, due_ns)) is None:
                return None
            silent |= busy
    wanted = _KINDS[what], list(ALL_CACHES).index(cache)
    traced = sum(
        row.times
        for interval in due
        for row in recording.store.rows(interval)
        if (row.kind, row.event) == wanted
        and row.pid not in silent
        and (context := recording.store.context(row.context))
        and context.backend_type == "client backend"
    )
    return Disagreement(cache, what, traced, counted) if _is_far_above(traced, counted) else None
