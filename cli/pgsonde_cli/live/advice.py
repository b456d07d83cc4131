"""Advice on a sliding window, renewed no more often than a share of one CPU allows."""

import time
from collections.abc import Mapping

from pgsonde_probes.recording.model import Recording, caches_now
from pgsonde_tuner import Advice, CacheAdvice
from pgsonde_tuner.advisor import advise_with_sizes
from pgsonde_tuner.buffer_advice import Buffers
from pgsonde_tuner.episodes.tracker import Tracker
from pgsonde_tuner.sizing.buffers import size_buffers
from pgsonde_tuner.sizing.slru.untraced import with_counts
from pgsonde_tuner.sizing.slru.verdicts import size_slrus

__all__ = ["WINDOW_SECONDS", "LiveAdvice"]

WINDOW_SECONDS = 10
_SIZES_KEPT_NS = 300 * 10**9


class LiveAdvice:
    """Remembers the last sizes and advice, and what they cost to work out."""

    def __init__(self, sizing_share: float, advice_share: float) -> None:
        self._sizing_share, self._advice_share = sizing_share, advice_share
        self.sizes: Mapping[str, CacheAdvice] = {}
        self.buffers = Buffers()
        self._tracker = Tracker()
        self._sizing_due = self._advice_due = 0.0
        self._run: float | None = None
        self._sized_up_to_ns: int | None = None

    def tracker(self, window: Recording) -> Tracker:
        """That of this window's run. Nothing is carried over from another run of the server."""
        if window.header.started_at != self._run:
            self._run, self._sizing_due, self._advice_due = window.header.started_at, 0.0, 0.0
            self._sized_up_to_ns, self._tracker, self.sizes = None, Tracker(), {}
            self.buffers = Buffers()
        return self._tracker

    def renew(self, window: Recording) -> Advice | None:
        """None if it is too soon."""
        tracker = self.tracker(window)
        if time.monotonic() < self._advice_due and not window.server_stopped:
            return None
        self._size(window)
        current = {name: with_counts(cache, window) for name, cache in self.sizes.items()}
        began = time.thread_time()
        advice = advise_with_sizes(window, current, tracker, self.buffers)
        tracker.forget()
        self._advice_due = time.monotonic() + (time.thread_time() - began) / self._advice_share
        return advice

    def _size(self, window: Recording) -> None:
        """The sizes from an exact window outlast it, for longer than it takes the next to come."""
        exact_ns = max((i.end_ns for i in window.intervals if not i.sampled), default=None)
        now = caches_now(window)
        if any(now[name].buffers != each.current_buffers for name, each in self.sizes.items()):
            self._sized_up_to_ns = None
        now_ns, sized_ns = window.intervals[-1].end_ns, self._sized_up_to_ns
        if sized_ns and (exact_ns or sized_ns) == sized_ns and now_ns - sized_ns < _SIZES_KEPT_NS:
            return
        # The start of one of auto's windows would tell less than the last one did.
        due = window.header.mode == "exact" and time.monotonic() >= self._sizing_due
        if due or exact_ns != now_ns or not sized_ns:
            began = time.process_time()  # the replay has a thread of its own
            self.sizes, self._sized_up_to_ns = size_slrus(window), exact_ns
            self.buffers = size_buffers(window, self.sizes)
            self._sizing_due = time.monotonic() + (time.process_time() - began) / self._sizing_share
