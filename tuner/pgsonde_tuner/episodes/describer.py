"""Has each stretch judged and described from its own seconds, and nothing else's."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import replace

from pgsonde_probes.recording.model import Recording

from .. import findings
from ..activity.sightings import SessionIndex
from ..activity.slots import slot_reports
from ..activity.summary import summarise
from ..activity.visibility import visibility_report
from ..advice import CacheAdvice, Finding, Peak
from ..buffer_advice import Buffers
from ..findings import EXACT_KINDS, Facts
from ..sizing.slru.untraced import with_counts
from .tracker import CandidateEpisode

__all__ = ["Describer", "facts_of"]

_UNSIZED = Buffers()


def facts_of(
    recording: Recording, slrus: Mapping[str, CacheAdvice], buffers: Buffers = _UNSIZED
) -> Facts:
    """Makes all the sums."""
    activity = summarise(recording)
    slots = slot_reports(recording, activity)
    visibility = visibility_report(recording, activity)
    return Facts(recording, activity, slrus, slots, visibility, buffers=buffers)


class Describer:
    """For the stretches of one recording."""

    def __init__(
        self,
        recording: Recording,
        slrus: Mapping[str, CacheAdvice],
        whole: Facts | None = None,
        buffers: Buffers = _UNSIZED,
    ) -> None:
        """`whole` has the facts of all of it, if they are known already."""
        self._recording, self._slrus, self._whole = recording, slrus, whole
        self._buffers = buffers
        self._last: tuple[tuple[int, int], Facts] | None = None

    def describe(self, stretch: CandidateEpisode, since_ns: int = 0) -> list[Finding]:
        """The findings on the part of the stretch that is in the recording, and after that time."""
        part = self._part(max(stretch.start_ns, since_ns), stretch.end_ns)
        seen = part.unbroken() if stretch.kind in EXACT_KINDS else part
        if not seen.intervals:
            return []
        start, end = part.span
        found = findings.find(stretch.kind, replace(self._facts(seen), subject=stretch.subject))
        first, last = (
            bisect_right(stretch.loads, ns, key=lambda load: load.end_ns)
            for ns in (part.intervals[0].start_ns, part.intervals[-1].end_ns)
        )
        worst = max(stretch.loads[first:last], key=lambda load: load.processes, default=None)
        peak = Peak(part.time(worst.end_ns), worst.processes) if worst else Peak(end, 0.0)
        return [
            replace(
                finding,
                start=finding.start or start,
                end=finding.end or end,
                peak=finding.peak or peak,
                measured=None if seen is part else seen.span,
            )
            for finding in found
            if stretch.subject in (None, finding.subject)
        ]

    def _part(self, start_ns: int, end_ns: int) -> Recording:
        """With the poll before and the poll after. That has the newest settings, for the action."""
        whole = self._recording
        first = bisect_right(whole.intervals, start_ns, key=lambda i: i.end_ns)
        last = bisect_left(whole.intervals, end_ns, key=lambda i: i.start_ns)
        if not (intervals := whole.intervals[first:last]):
            return replace(whole, intervals=[])
        before, after = (
            bisect_right(whole.polls, ns, key=lambda sample: sample.time_ns)
            for ns in (intervals[0].start_ns, intervals[-1].end_ns)
        )
        samples = list(whole.polls[max(0, before - 1) : after + 1])
        if samples:
            samples[-1] = replace(samples[-1], settings=whole.polls[-1].settings)
        return replace(whole, intervals=intervals, polls=samples)

    def _facts(self, part: Recording) -> Facts:
        whole, span = self._recording, (part.intervals[0].start_ns, part.intervals[-1].end_ns)
        if self._whole and len(part.intervals) == len(whole.intervals):
            return replace(self._whole, whole=self._whole.sightings)
        if not self._last or self._last[0] != span:
            slrus = {name: with_counts(cache, part) for name, cache in self._slrus.items()}
            facts = facts_of(part, slrus, self._buffers)
            sightings = (
                self._whole.sightings if self._whole else SessionIndex(whole, facts.activity)
            )
            at = bisect_right(whole.intervals, span[0], key=lambda i: i.end_ns)
            earlier = whole.intervals[at - 1] if at else None
            self._last = span, replace(facts, whole=sightings, earlier=earlier)
        return self._last[1]
