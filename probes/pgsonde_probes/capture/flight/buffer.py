"""The flight recorder's last minutes of ticks, as compressed segments in memory."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...recording.model import Header, Recording, Setting, Tick
from ...recording.store.compression import pack_json, unpack_json
from ...recording.store.segment import Segment

__all__ = ["FlightBuffer", "Moment"]

_MAX_BYTES = 16 << 20
_FILE_BYTES_PER_TICK = 4096  # what a file needs beyond a segment's own bytes


@dataclass
class _Run:
    header: Header
    window: Recording


@dataclass(frozen=True)
class Moment:
    """One tick, with what is needed to begin a recording at it."""

    header: Header
    tick: Tick
    window: Recording
    """The latest few ticks from the same run of the server, as a recording.

    It has the statements, object names and notes that came with earlier ticks.
    """


class _Entry(NamedTuple):
    added_at: float
    run: _Run
    settings: Mapping[str, Setting]
    summary: bytes
    frames: Mapping[str, bytes]

    @property
    def size(self) -> int:
        return len(self.summary) + sum(map(len, self.frames.values()))


class FlightBuffer:
    """Keeps the recent moments, within a limit of time and of memory."""

    def __init__(self, seconds: float, file_bytes: int) -> None:
        """Keep the last `seconds` of ticks, but only as many as fill about `file_bytes` on disk."""
        self._seconds, self._file_bytes = seconds, file_bytes
        self._entries: deque[_Entry] = deque()
        self._bytes = 0

    def append(self, moment: Moment) -> None:
        entries, polls = self._entries, moment.tick.polls
        is_same_run = entries and entries[-1].run.header is moment.header
        run = entries[-1].run if is_same_run else _Run(moment.header, moment.window)
        run.window = moment.window
        settings = entries[-1].settings if entries else {}
        if polls and polls[0].settings != settings:  # otherwise the entries share one copy
            settings = polls[0].settings
        summary, frames = Segment.of(moment.tick, settings)
        entries.append(_Entry(now := time.monotonic(), run, settings, pack_json(summary), frames))
        self._bytes += entries[-1].size
        while len(entries) > 1 and (
            self._bytes > min(_MAX_BYTES, self._file_bytes - _FILE_BYTES_PER_TICK * len(entries))
            or now - entries[0].added_at > self._seconds
        ):
            self._bytes -= entries.popleft().size

    def __iter__(self) -> Iterator[Moment]:
        for _, run, settings, summary, frames in self._entries:
            tick = Segment(unpack_json(summary), frames).tick(settings)
            yield Moment(run.header, tick, run.window)
