"""Where `pgsonde top` gets its frames: a sliding window over a live server or over a file."""

import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from pgsonde_probes.recording import Recording, Window
from pgsonde_tuner import CacheAdvice, rates
from pgsonde_tuner.advisor import advise_with_sizes, size_caches

from .views.top_screen import Frame

if TYPE_CHECKING:
    from pgsonde_probes.collector import Collector

__all__ = ["WINDOW_SECONDS", "LiveWindows", "frames", "replay_windows"]

WINDOW_SECONDS = 10
# Of one CPU, beside a live server.
_SIZING_SHARE = 0.05
_FRAME_SHARE = 0.15


def replay_windows(recording: Recording) -> Iterator[Recording]:
    ends = [interval.end_ns for interval in recording.intervals]
    for at, end_ns in enumerate(ends):
        yield recording.between(ends[at - WINDOW_SECONDS] if at >= WINDOW_SECONDS else -1, end_ns)


class LiveWindows:
    """Collects in a thread, so that a slow terminal or a pause loses no events."""

    def __init__(self, collector: "Collector") -> None:
        self._collector = collector
        self._changed = threading.Condition()
        self._latest: Recording | BaseException | None = None
        self._ended = self._stopping = False
        self._thread = threading.Thread(target=self._collect, name="pgsonde-ticks")
        self._thread.start()

    def _collect(self) -> None:
        window = Window(self._collector.header, WINDOW_SECONDS)
        try:
            for tick in self._collector.ticks(lambda: self._stopping):
                window.append(tick)
                with self._changed:
                    self._latest = window.recording()
                    self._changed.notify()
        except BaseException as error:
            self._latest = error
        with self._changed:
            self._ended = True
            self._changed.notify()

    def windows(self) -> Iterator[Recording | None]:
        """Each new window; None when there has been none for a moment, so keys can be read."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._latest or self._ended, 0.05)
                latest, self._latest, ended = self._latest, None, self._ended
            if isinstance(latest, BaseException):
                raise latest
            yield latest
            if ended:
                return

    def close(self) -> None:
        self._stopping = True
        self._thread.join()


def frames(windows: Iterator[Recording | None], live: bool) -> Iterator[Frame | None]:
    sizes: Mapping[str, CacheAdvice] = {}
    due = frame_due = 0.0
    for window in windows:
        if window is None or not window.intervals or (live and time.monotonic() < frame_due):
            yield None
            continue
        if not live or time.monotonic() >= due:
            began = time.process_time()
            sizes = size_caches(window)
            due = time.monotonic() + (time.process_time() - began) / _SIZING_SHARE
        current = {
            name: replace(cache, counts=window.totals(name), hits=rates.hits(window.samples, name))
            for name, cache in sizes.items()
        }
        began = time.thread_time()
        frame = Frame(window, advise_with_sizes(window, current))
        frame_due = time.monotonic() + (time.thread_time() - began) / _FRAME_SHARE
        yield frame
