"""The last minutes of ticks, compressed in memory."""

import pickle
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import zstandard

from ...recording.model import Header, Recording, Tick
from ...recording.store.writer import compressor

__all__ = ["History", "Moment"]

_MAX_BYTES = 16 << 20
_JSON_BYTES = 8192  # a file holds a tick's sample uncompressed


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
    """The newest of its run, which knows the contexts, names and notes that came before."""


class History:
    """The recent moments, compressed, within a limit of time and of memory."""

    def __init__(self, seconds: float, file_bytes: int) -> None:
        """It keeps no more than would take about that much of a file."""
        self._seconds, self._file_bytes = seconds, file_bytes
        self._entries: deque[tuple[float, _Run, bytes]] = deque()
        self._bytes = 0
        self._compressor = compressor()

    def append(self, moment: Moment) -> None:
        same_run = self._entries and self._entries[-1][1].header is moment.header
        run = self._entries[-1][1] if same_run else _Run(moment.header, moment.window)
        run.window = moment.window
        blob = bytes(memoryview(self._compressor.compress(pickle.dumps(moment.tick))))
        self._entries.append((now := time.monotonic(), run, blob))
        self._bytes += len(blob)
        while len(self._entries) > 1 and (
            self._bytes > min(_MAX_BYTES, self._file_bytes - _JSON_BYTES * len(self._entries))
            or now - self._entries[0][0] > self._seconds
        ):
            self._bytes -= len(self._entries.popleft()[2])

    def __iter__(self) -> Iterator[Moment]:
        for _, run, blob in self._entries:
            yield Moment(run.header, pickle.loads(zstandard.decompress(blob)), run.window)
