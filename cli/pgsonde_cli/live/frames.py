"""Where `pgsonde top` gets its frames: a sliding window over a live server or over a file."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pgsonde_probes.recording import Recording, open_recording

from ..views.top_screen import Frame
from .advice import WINDOW_SECONDS, LiveAdvice

if TYPE_CHECKING:
    from .feed import Feed

__all__ = ["frames", "live_windows", "replay_windows"]

# Of one CPU, beside a live server.
_SIZING_SHARE = 0.05
_FRAME_SHARE = 0.15


def _slide(recording: Recording) -> Iterator[Recording]:
    ends = [interval.end_ns for interval in recording.intervals]
    for at, end_ns in enumerate(ends):
        window = recording.between(
            ends[at - WINDOW_SECONDS] if at >= WINDOW_SECONDS else -1, end_ns
        )
        yield replace(window, runs=())


def replay_windows(first_run: Recording, file: Path) -> Iterator[Recording]:
    """A file's sliding window, as it stood after each interval."""
    yield from _slide(first_run)
    for run in first_run.runs[1:]:
        with open_recording(file, run.number) as recording:
            yield from _slide(recording)


def live_windows(feed: "Feed") -> Iterator[Recording | None]:
    """None when there has been no new one for a moment, so that keys can be read."""
    while not feed.ended:
        update = feed.take(0.05)
        yield update.window if update else None


def frames(windows: Iterator[Recording | None], live: bool) -> Iterator[Frame | None]:
    """Each window with its advice, ready to draw."""
    advisor = LiveAdvice(_SIZING_SHARE, _FRAME_SHARE) if live else LiveAdvice(math.inf, math.inf)
    for window in windows:
        advice = advisor.renew(window) if window and window.intervals else None
        yield Frame(window, advice) if window and advice else None
