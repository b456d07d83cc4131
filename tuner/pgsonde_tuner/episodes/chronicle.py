"""Keeps the findings on a live server's episodes up to date, in bounded time and memory.

A stretch is described a chapter at a time, from seconds that are read back. A finding that goes on
into the next chapter is joined with that one's: costs add up, and one chapter gives the words.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from pgsonde_probes.recording.model import Recording, RecordingError

from ..advice import CacheAdvice, Finding
from ..buffer_advice import Buffers
from ..findings import EXACT_KINDS
from ..policy import worst
from ..sizing.budget import MemoryBudget
from ..sizing.demands import within_budget
from .describer import Describer
from .tracker import GAP_NS, CandidateEpisode, Tracker

__all__ = ["CHAPTER_NS", "Change", "Chronicle"]

CHAPTER_NS = 300 * 10**9
_FIRST_LOOK_NS = 3 * 10**9
_CONTEXT_NS = 10 * 10**9  # read before a chapter, so that even its first look is of a whole window
_NEAR_SECONDS = 2.5

Change = tuple[str, Finding, bool]
"""A key, its finding, and whether that stands. If not, a later look has withdrawn it."""


@dataclass
class _Story:
    """One stretch's findings so far."""

    chapter_ns: int
    due_ns: int
    began: float | None
    """In the first chapter, if the first sign reached back further than a chapter can."""
    earlier: list[Finding] = field(default_factory=list)
    """From finished chapters, as far as they may go on."""
    found: list[Finding] = field(default_factory=list)
    """With this chapter's, as of the last look."""
    looked_ns: int = 0
    looked_until: float = 0.0
    """When that look was, and when the signs that it saw ended."""
    looked_at_load: float = 0.0
    told: dict[str, Finding] = field(default_factory=dict)

    def go_on(self, end: float) -> None:
        """In place of a look that has nothing to go by."""
        self.found, self.looked_until = self.until(end), end

    def until(self, end: float) -> list[Finding]:
        """Between looks, a finding that reached the end of the last goes on while the signs do."""
        edge = self.looked_until - _NEAR_SECONDS if end > self.looked_until else math.inf
        return [_extended(f, end=end) if edge <= f.end < end else f for f in self.found]


def _key(finding: Finding) -> str:
    return f"{finding.start:.3f} {finding.kind} {finding.subject}"


def _join(first: Finding, second: Finding) -> Finding:
    """The later words stand, unless they are of a much milder or shorter time."""
    assert first.peak and second.peak
    milder = 2 * second.peak.load < first.peak.load or second.end - second.start < GAP_NS / 1e9
    words = first if milder else second
    errors = [each.error_seconds for each in (first, second) if each.error_seconds is not None]
    return replace(
        words,
        seconds=first.seconds + second.seconds,
        cpu_seconds=first.cpu_seconds + second.cpu_seconds,
        failures=first.failures + second.failures,
        severity=worst(first.severity, second.severity),
        error_seconds=math.hypot(*errors) if errors else None,
        start=first.start,
        end=second.end,
        peak=max(first.peak, second.peak, key=lambda peak: peak.load),
        measured=words.measured or (words.start, words.end),
    )


def _joined(earlier: list[Finding], later: list[Finding]) -> list[Finding]:
    result = list(earlier)
    for finding in later:
        for at, known in enumerate(result[: len(earlier)]):
            if known.subject == finding.subject and finding.start - known.end <= GAP_NS / 1e9:
                result[at] = _join(known, finding)
                break
        else:
            result.append(finding)
    return result


def _extended(finding: Finding, **edge: Any) -> Finding:
    return replace(finding, **edge, measured=finding.measured or (finding.start, finding.end))


class Chronicle:
    """For one run. `read` gives the seconds between two of its times, with the same clock."""

    def __init__(
        self, tracker: Tracker, read: Callable[[int, int], AbstractContextManager[Recording | None]]
    ) -> None:
        self._tracker, self._read = tracker, read
        self.buffers = Buffers()
        """The newest advice on them, for the findings' actions."""
        self._stories: dict[CandidateEpisode, _Story] = {}
        self._closed_ns = self._floor_ns = self._exact_ns = -1

    def update(
        self, window: Recording, slrus: Mapping[str, CacheAdvice], last: bool = False
    ) -> Iterator[Change]:
        """Call it each second, after the tracker has had the window. `last` ends every episode."""
        now_ns = window.intervals[-1].end_ns
        self._exact_ns = self._exact_ns if window.intervals[-1].sampled else now_ns
        for stretch in self._tracker.stretches:
            if stretch.end_ns <= self._closed_ns and stretch not in self._stories:
                continue
            if not (story := self._stories.get(stretch)):
                start_ns = max(stretch.start_ns, self._floor_ns)
                since_ns = max(start_ns, now_ns - CHAPTER_NS // 2)
                began = window.time(start_ns) if start_ns < since_ns else None
                story = self._stories[stretch] = _Story(since_ns, now_ns + _FIRST_LOOK_NS, began)
            over = last or now_ns - stretch.end_ns > GAP_NS
            full = now_ns - story.chapter_ns >= CHAPTER_NS
            load = stretch.loads[-1].processes if stretch.loads else 0.0
            worse = story.looked_until and load > max(1.0, 4 * story.looked_at_load)
            if over or full or worse or now_ns >= story.due_ns:
                self._look(story, stretch, window, slrus)
                story.looked_at_load = max(load, story.looked_at_load)
            yield from self._tell(story, window.time(min(stretch.end_ns, now_ns)))
            if over:
                del self._stories[stretch]
            elif full:
                self._turn_page(story, window)
        self._floor_ns = now_ns if last else self._floor_ns
        self._closed_ns = max(self._floor_ns + 1, now_ns - GAP_NS - 1)

    def _look(
        self,
        story: _Story,
        stretch: CandidateEpisode,
        window: Recording,
        slrus: Mapping[str, CacheAdvice],
    ) -> None:
        now_ns = window.intervals[-1].end_ns
        story.due_ns = now_ns + max(_FIRST_LOOK_NS, now_ns - story.chapter_ns)
        until = window.time(min(stretch.end_ns, now_ns))
        if stretch.kind in EXACT_KINDS and self._exact_ns <= story.chapter_ns:
            story.go_on(until)
            return
        try:
            with self._read(story.chapter_ns - _CONTEXT_NS, now_ns) as recording:
                if not recording:
                    raise RecordingError("nothing could be stored")
                if story.looked_ns and recording.span[0] > window.time(
                    story.chapter_ns + _CONTEXT_NS
                ):
                    # The chapter's first seconds have gone, so what was found in them has to stand.
                    story.earlier, story.began = story.until(recording.span[0]), None
                    story.chapter_ns = story.looked_ns
                describer = Describer(recording, slrus, buffers=self.buffers)
                left = (
                    MemoryBudget.of(recording, None).after_slrus(slrus).after_buffers(self.buffers)
                )
                found = within_budget(describer.describe(stretch, story.chapter_ns), left)
        except RecordingError:
            story.go_on(until)
            return
        first = window.time(story.chapter_ns)
        if story.began:
            found = [
                _extended(each, start=story.began) if each.start <= first else each
                for each in found
            ]
        story.found = _joined(story.earlier, found)
        # A chapter with no exact seconds, or with few seconds at all, can't say that it has ended.
        blind = stretch.kind in EXACT_KINDS and recording.sampled_seconds
        if not found and (blind or until - first < GAP_NS / 1e9):
            story.found = [
                _extended(each, end=until) if each.end >= first - _NEAR_SECONDS else each
                for each in story.found
            ]
        story.looked_until, story.looked_ns = until, now_ns

    @staticmethod
    def _tell(story: _Story, until: float) -> Iterator[Change]:
        now = {_key(each): each for each in story.until(until)}
        yield from ((key, each, False) for key, each in story.told.items() if key not in now)
        yield from ((key, each, True) for key, each in now.items() if story.told.get(key) != each)
        story.told = now

    @staticmethod
    def _turn_page(story: _Story, window: Recording) -> None:
        now_ns = window.intervals[-1].end_ns
        recent = window.time(now_ns - GAP_NS)
        story.earlier = story.found = [each for each in story.found if each.end >= recent]
        story.told = {_key(each): story.told[_key(each)] for each in story.found}
        story.chapter_ns, story.due_ns, story.began = now_ns, now_ns + CHAPTER_NS // 10, None
