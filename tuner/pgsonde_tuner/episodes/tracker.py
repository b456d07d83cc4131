"""Looks at each second for every kind's signs, and joins those that are close into stretches."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pgsonde_probes.recording.model import Interval, Poll, Recording

from .. import findings
from ..activity.summary import Activity, summarise
from ..findings import EXACT_KINDS, GAP_NS, Facts, Second, Signal

__all__ = ["GAP_NS", "MEMORY_NS", "CandidateEpisode", "Load", "Tracker"]

MEMORY_NS = 600 * 10**9
_SLIVER_SECONDS = 0.5  # a shorter interval's rate would be mostly noise


class Load(NamedTuple):
    """The time lost in one interval, for each second."""

    end_ns: int
    processes: float


@dataclass(eq=False)
class CandidateEpisode:
    """A time with signs of one kind. Whether it is an episode is for that kind's find() to say."""

    kind: str
    subject: str | None
    start_ns: int
    end_ns: int
    loads: list[Load] = field(default_factory=list)


class Tracker:
    """Follows one run: all at once for a recording, or a second at a time for a live server."""

    def __init__(self) -> None:
        self.stretches: list[CandidateEpisode] = []
        self._latest: dict[tuple[str, str | None], CandidateEpisode] = {}
        self._interval: Interval | None = None
        self._poll: Poll | None = None
        self._origin_ns = 0

    def feed(self, recording: Recording, last_activity: Activity | None = None) -> None:
        """Takes the intervals that it has not had. The last one's sums can be given, if known."""
        intervals, samples = recording.intervals, recording.polls
        if not self._interval and intervals:
            self._origin_ns = intervals[0].start_ns
        seen_ns = self._interval.end_ns if self._interval else -1
        for interval in intervals[bisect_right(intervals, seen_ns, key=lambda i: i.end_ns) :]:
            is_last = interval is intervals[-1]
            polls = self._new_polls(samples, None if is_last else interval.end_ns)
            part = replace(
                recording, intervals=[interval], polls=[*filter(None, [self._poll]), *polls]
            )
            activity = last_activity if is_last and last_activity else summarise(part)
            second = Second(Facts(part, activity, {}, earlier=self._interval), polls)
            for kind, sign in findings.signs(second):
                self._add(kind, sign, interval)
            self._interval, self._poll = interval, polls[-1] if polls else self._poll

    def _new_polls(self, samples: Sequence[Poll], until_ns: int | None) -> Sequence[Poll]:
        def after(ns: int) -> int:
            return bisect_right(samples, ns, key=lambda sample: sample.time_ns)

        first = after(self._poll.time_ns) if self._poll else 0
        return samples[first : None if until_ns is None else after(until_ns)]

    def _add(self, kind: str, sign: Signal, interval: Interval) -> None:
        start_ns = interval.start_ns if sign.since_ns is None else sign.since_ns
        start_ns = max(self._origin_ns, min(start_ns, interval.start_ns))
        end_ns = sign.until_ns or interval.end_ns
        stretch = self._latest.get((kind, sign.subject))
        if not stretch or interval.start_ns - stretch.end_ns > GAP_NS:
            start_ns = max(start_ns, stretch.end_ns if stretch else 0)
            stretch = CandidateEpisode(kind, sign.subject, start_ns, end_ns)
            self._latest[kind, sign.subject] = stretch
            self.stretches.append(stretch)
        stretch.end_ns = end_ns
        seconds = max(_SLIVER_SECONDS, interval.ns / 1e9)
        stretch.loads.append(Load(interval.end_ns, sign.seconds / seconds))

    def has_signs(self, window: Recording) -> bool:
        """Whether it has any that could make a finding."""
        unseen = EXACT_KINDS if window.is_all_sampled else ()
        start_ns = window.intervals[0].start_ns
        return any(each.end_ns > start_ns and each.kind not in unseen for each in self.stretches)

    def forget(self) -> None:
        """Drops what is older than MEMORY_NS, so that a live view's memory is bounded."""
        oldest_ns = (self._interval.end_ns if self._interval else 0) - MEMORY_NS
        self.stretches = [each for each in self.stretches if each.end_ns > oldest_ns]
        self._latest = {key: s for key, s in self._latest.items() if s.end_ns > oldest_ns}
        for stretch in self.stretches:
            del stretch.loads[: bisect_right(stretch.loads, (oldest_ns,))]
