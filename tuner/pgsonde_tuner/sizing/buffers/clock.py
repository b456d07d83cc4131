"""Predicts the reads of a larger shared_buffers, by replaying a sample of pages through clock.c."""

import ctypes
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pgsonde_probes.recording.model import PAGE_EVENT, Recording, RecordingError, version

from .. import bindings
from ..library import library

__all__ = ["Estimate", "PageCurve", "Size"]

_MARKS = 60
_SIZES_A_PASS = 32
_MOST_ROOM = bindings.CLOCK_NODES // 2 - 1  # the other half is for pages that the real cache holds
_RELATIONS = 1 << 16
_RING = 32
_RING_SETTINGS = {"max_connections": 100, "io_combine_limit": 16, "effective_io_concurrency": 16}
_OTHER_PROCESSES = 74  # that the server has room for, by default
_LEAST_READS = 200  # of the sample, in the part of the window that is judged by
_LAST_PART = 0.25
_MODEL_ERROR = 0.025  # at its largest, where half of the reads are avoided
_TOLERANCE = 0.06
"""The share of the reads that may be first reads of a page, in a cache that is not yet full."""


class Size(NamedTuple):
    """A cache to predict for."""

    buffers: int
    has_rings: bool = True
    """The kernel's page cache has none."""


@dataclass(frozen=True)
class Estimate:
    """Shares of the recorded reads that a size would have had."""

    likely: float | None
    """None if the window is too short to tell."""
    low: float
    high: float
    filled: bool = False
    """Whether the window had more pages than it holds."""
    dropped: float = 0.0
    """The part that goes through rings."""
    seconds_needed: float | None = None
    """How long a window would tell, if this one doesn't."""


class _Counts(NamedTuple):
    """As struct clock_counts."""

    reads: int = 0
    misses: int = 0
    ring_reads: int = 0
    ring_misses: int = 0
    dropped: int = 0
    evictions: int = 0
    kept: int = 0
    once: int = 0

    def since(self, earlier: "_Counts") -> "_Counts":
        return _Counts(*(a - b for a, b in zip(self, earlier, strict=True)))


def _shares(whole: _Counts, part: _Counts) -> tuple[float, float]:
    """The misses, and those in rings, had all of the window been like that part of it.

    Rings count apart from the rest, so that it doesn't matter when a scan ran.
    """
    rings = part if 20 * part.ring_reads >= whole.ring_reads else whole
    others = whole.reads - whole.ring_reads
    rest = part if 20 * (part.reads - part.ring_reads) >= others else whole
    missed = (rest.misses - rest.ring_misses) / max(1, rest.reads - rest.ring_reads)
    weight = whole.ring_reads / max(1, rings.ring_reads)
    misses = weight * rings.ring_misses + others * min(1.0, max(0.0, missed))
    reads = max(1, whole.reads)
    return min(1.0, misses / reads), min(1.0, weight * rings.dropped / reads)


class PageCurve:
    """For a stretch of a recording in which every interval has traced reads."""

    def __init__(self, recording: Recording, scan_limits: Mapping[int, int]) -> None:
        """`scan_limits` has, by a file's number, the size at which its scans leave the ring."""
        self._recording = recording
        traces = [each for i in recording.intervals if (each := i.counters.data_cache)]
        self.current = traces[-1].buffers
        self.shift = max(each.shift for each in traces)
        self._events = sum(each.events for each in traces)
        self._limits = array("I", bytes(4 * _RELATIONS))
        for file, limit in scan_limits.items():
            self._limits[file % _RELATIONS] = max(limit, self._limits[file % _RELATIONS])
        self._known: dict[Size, Estimate] = {}

    def __getitem__(self, size: Size) -> Estimate:
        if size.buffers <= self.current:
            return Estimate(1.0, 1.0, 1.0, filled=True)
        self.prepare([size])
        return self._known[size]

    def prepare(self, sizes: Iterable[Size]) -> None:
        """Many sizes at once take one pass over the events."""
        new = [s for s in set(sizes) if s not in self._known and s.buffers > self.current]
        for at in range(0, len(new), _SIZES_A_PASS):
            batch = new[at : at + _SIZES_A_PASS]
            replays = self._replay([(size, *self._scale(size)) for size in batch])
            for size, marks in zip(batch, replays, strict=True):
                self._known[size] = self._estimate(size, marks)

    def _scale(self, size: Size) -> tuple[int, int]:
        """The room and the shift. A large size takes a smaller sample, so memory stays flat."""
        added = size.buffers - self.current
        shift = max(self.shift, min((added // _MOST_ROOM).bit_length(), self._shift_for_all))
        return round(added / 2**shift), shift

    @cached_property
    def _shift_for_all(self) -> int:
        """At this one there is room for every page of the window, so none need be larger."""
        shifts = range(self.shift, self.shift + (self._events // _MOST_ROOM).bit_length())
        replays = self._replay([(Size(0, False), _MOST_ROOM, shift) for shift in shifts])
        pairs = zip(shifts, replays, strict=True)
        return next((shift for shift, marks in pairs if not marks[-1].evictions), shifts.stop)

    def _ring(self, buffers: int) -> int:
        """The size of a scan's ring. A setting that was not polled has its default."""
        size, recording = _RING, self._recording
        if version(recording.header.major_version).grows_scan_rings:
            connections, combined, concurrent = (
                found if (found := recording.number(name)) is not None else default
                for name, default in _RING_SETTINGS.items()
            )
            pins = buffers // (connections + _OTHER_PROCESSES)
            size = max(size, min(pins, size + combined * concurrent))
        return max(1, min(size, buffers // 8))

    def _pieces(self) -> Iterator[tuple[bytes, bool]]:
        """The events, and whether each piece ends at one of the marks, which divide the reads."""
        step = due = sum(each.data_reads for each in self._recording.intervals) // _MARKS + 1
        for interval in self._recording.intervals:
            events, start = self._recording.store.page_events(interval), 0
            while due <= interval.data_reads:
                end = len(events) // PAGE_EVENT.size * due // interval.data_reads * PAGE_EVENT.size
                yield events[start:end], True
                start, due = end, due + step
            yield events[start:], False
            due -= interval.data_reads
        yield b"", True

    def _replay(self, sizes: Sequence[tuple[Size, int, int]]) -> list[list[_Counts]]:
        """Each size comes with its room and its shift."""
        native, counts = library(), bindings.ClockCounts()
        marks = [[_Counts()] for _ in sizes]
        with ExitStack() as stack:
            clocks = []
            for size, room, shift in sizes:
                limits = self._limits.buffer_info()[0] if size.has_rings else None
                ring = max(100, 100 * self._ring(size.buffers) // self._ring(self.current))
                clock = native.clock_new(size.buffers, min(room, _MOST_ROOM), shift, limits, ring)
                if not clock:
                    raise RecordingError("not enough memory to replay this recording")
                stack.callback(native.clock_free, clock)
                clocks.append(clock)
            for events, is_mark in self._pieces():
                length = len(events) // PAGE_EVENT.size
                for clock, own in zip(clocks, marks, strict=True):
                    native.clock_feed(clock, events, length, ctypes.byref(counts))
                    if is_mark:
                        own.append(_Counts(*(getattr(counts, name) for name in _Counts._fields)))
        return marks

    def _estimate(self, size: Size, marks: Sequence[_Counts]) -> Estimate:
        """From the part of the window in which that size was warm, or else from its end."""
        (room, shift), whole, end = self._scale(size), marks[-1], len(marks) - 1
        last_part = round(end * (1 - _LAST_PART))
        full_at = next((at for at, each in enumerate(marks) if each.evictions), end + 1)
        filled = full_at <= last_part
        part = whole.since(marks[min(2 * full_at, (full_at + end) // 2) if filled else last_part])
        seconds = self._recording.seconds
        if part.reads < _LEAST_READS:
            needed = seconds * _LEAST_READS / _LAST_PART / max(1, whole.reads)
            return Estimate(None, 0.0, 1.0, seconds_needed=2 * max(seconds, needed))
        late, dropped = _shares(whole, part)
        # If the load has changed, pages that were read just once before that are misses too.
        misses = min(1.0, max(late, dropped + whole.once / whole.reads))
        # Chance has a part in which reads are judged by, and in which pages are in the sample.
        spread = misses * (1 - misses) * (1 / part.reads + (1 - 2**-shift) / max(1, room))
        error = math.sqrt(spread) + 4 * _MODEL_ERROR * misses * (1 - misses)
        high = min(1.0, misses + error)
        if filled:
            return Estimate(misses, max(0.0, misses - error), high, True, dropped)
        if misses - dropped <= _TOLERANCE:
            return Estimate((misses + dropped) / 2, dropped, high, False, dropped)
        before = marks[last_part].since(marks[round(end * (1 - 2 * _LAST_PART))])
        to_fill = full_at / end if whole.evictions else room / max(1, whole.kept)
        to_settle = _windows_to_settle(misses - dropped, _shares(whole, before))
        if late - dropped <= _TOLERANCE:
            to_settle = (misses - dropped) / _TOLERANCE
        needed = seconds * 2 * min(to_fill, to_settle)
        return Estimate(None, dropped, high, False, dropped, needed)


def _windows_to_settle(first_reads: float, before: tuple[float, float]) -> float:
    """If the share of first reads goes on falling as it has in the last half of this window."""
    fall = math.log(max(first_reads, before[0] - before[1]) / first_reads) / _LAST_PART
    return 1 + math.log(first_reads / _TOLERANCE) / fall if fall else math.inf
