"""Whether a listener keeps the NOTIFY queue from being emptied, and which one."""

from collections.abc import Sequence
from dataclasses import dataclass

from pgsonde_probes.recording.model import (
    LONG_QUEUE_PAGES,
    Kind,
    Poll,
    Recording,
    Transaction,
    version,
)

__all__ = ["Backlog", "backlog"]

_MIN_SAMPLES = 3
_MIN_SAMPLES_WITH_NO_LISTENER = 5
_FIXED_LIMIT_PAGES = 1048575  # before 17


@dataclass(frozen=True)
class Backlog:
    """A stretch in which the NOTIFY queue was long and did not shrink."""

    pages: int
    limit_pages: int
    pages_per_second: float
    seconds: float
    drained: bool
    """Whether the queue shrank again before the window ended."""
    listener: Transaction | None
    """Of the transactions that were open all that time, the only one that was woken as a listener
    is, or that was seen to be furthest behind. Heavy DDL wakes every idle session, so where
    several were, none is named."""
    was_seen_behind: bool
    suspects: tuple[Transaction, ...]
    """The other such transactions, unless they were seen not to listen. The oldest first."""


def _pages(sample: Poll) -> int:
    return sample.notify_queue_pages or 0


def _stretches(samples: Sequence[Poll]) -> list[list[Poll]]:
    """Those in which the queue was long and never shrank."""
    found: list[list[Poll]] = [[]]
    for sample in samples:
        if found[-1] and _pages(sample) < _pages(found[-1][-1]):
            found.append([])
        if _pages(sample) >= LONG_QUEUE_PAGES:
            found[-1].append(sample)
    return [stretch for stretch in found if len(stretch) >= _MIN_SAMPLES]


def _is_woken(recording: Recording, stretch: list[Poll], session: Transaction) -> bool | None:
    """SQL doesn't show who listens. But before 19 each NOTIFY signals the listeners that are
    behind, so they use a little CPU time while they are idle, and other idle sessions use none."""
    state = (session.pid, session.state_change)
    idle = [s for s in stretch if any((t.pid, t.state_change) == state for t in s.longest_open)]
    unchanged = _pages(idle[0]) == _pages(idle[-1])
    if session.state == "active" or unchanged or not recording.header.tells_cpu:
        return None
    # CPU time shows up in the interval in which it was used, so only whole ones count.
    start_ns, end_ns = idle[0].time_ns, idle[-1].time_ns
    traced = [
        interval
        for interval in recording.intervals
        if start_ns <= interval.start_ns and interval.end_ns <= end_ns
        if "waits" in recording.header.features and "waits" not in interval.shed
    ][-10:]
    woken = sum(
        any(row.kind == Kind.CPU and row.pid == session.pid for row in recording.store.rows(each))
        for each in traced
    )
    if traced and 2 * woken > len(traced):
        return True
    return False if traced and not woken and len(traced) >= len(idle) - 2 else None


def _last_listeners(recording: Recording, stretch: list[Poll]) -> set[int]:
    """Those that were furthest behind whenever it was seen in that stretch."""
    seen = [
        set(interval.counters.last_listeners)
        for interval in recording.intervals
        if stretch[0].time_ns <= interval.end_ns <= stretch[-1].time_ns
        if interval.counters.last_listeners
    ]
    return set.intersection(*seen) if seen else set()


def _backlog(recording: Recording, stretch: list[Poll]) -> Backlog | None:
    first, last = stretch[0], stretch[-1]
    seconds = max(1, last.time_ns - first.time_ns) / 1e9
    lasting = [t for t in last.longest_open if (t.seconds or 0) >= seconds]
    behind = _last_listeners(recording, stretch)
    if version(recording.header.major_version).wakes_listeners_once:
        listens = [(t, t.pid in behind if behind else None) for t in lasting]
    else:
        listens = [(t, _is_woken(recording, stretch, t)) for t in lasting]
    woken = [t for t, seen in listens if seen]
    listener = woken[0] if len(woken) == 1 else None
    if not woken and len(stretch) < min(_MIN_SAMPLES_WITH_NO_LISTENER, len(recording.polls)):
        return None
    limit = last.settings.get("max_notify_queue_pages")
    return Backlog(
        pages=_pages(last),
        limit_pages=int(limit.value) if limit else _FIXED_LIMIT_PAGES,
        pages_per_second=(_pages(last) - _pages(first)) / seconds,
        seconds=seconds,
        drained=last is not recording.polls[-1],
        listener=listener,
        was_seen_behind=bool(behind),
        suspects=tuple(t for t, seen in listens if seen is not False and t is not listener),
    )


def backlog(recording: Recording) -> Backlog | None:
    """The one that lasts to the end of the window, or else the largest."""
    stretches = sorted(
        _stretches(recording.polls),
        key=lambda stretch: (stretch[-1] is not recording.polls[-1], -_pages(stretch[-1])),
    )
    return next(filter(None, (_backlog(recording, stretch) for stretch in stretches)), None)
