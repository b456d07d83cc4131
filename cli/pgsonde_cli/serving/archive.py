"""Gives a history each second, and the findings on its episodes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from pgsonde_probes.capture.recorder import check_space
from pgsonde_probes.recording.history.writer import HistoryWriter
from pgsonde_probes.recording.model import Header, Recording
from pgsonde_tuner import CacheAdvice, Finding
from pgsonde_tuner.buffer_advice import Buffers
from pgsonde_tuner.episodes.chronicle import Chronicle
from pgsonde_tuner.episodes.stored import shifted
from pgsonde_tuner.episodes.tracker import Tracker

from ..live.feed import Update
from .episode_log import EpisodeLog

__all__ = ["Archive"]


class Archive:
    """An episode ends when the server stops, and when the clock steps."""

    def __init__(self, writer: HistoryWriter) -> None:
        self.writer = writer
        self._log = EpisodeLog(writer.put_episode)
        self._header: Header | None = None
        self._chronicle: Chronicle | None = None
        self._last: tuple[Recording, Mapping[str, CacheAdvice]] | None = None

    def store(self, update: Update, tracker: Tracker) -> None:
        """`tracker` is that of the update's run."""
        if update.header is not self._header or self.writer.has_stepped():
            self.finish()
        if update.header is not self._header:
            self._header, self._chronicle = update.header, Chronicle(tracker, self.writer.recent)
        room = partial(check_space, server=update.server)
        self.writer.append(update.header, update.tick, update.window, room)

    def log(self, finding: Finding, is_news: bool) -> None:
        """Log a finding on the last seconds, and see to it that the history has it too."""
        assert self._header
        self._log.add_live(shifted(finding, self.writer.origin - self._header.started_at), is_news)

    def describe(
        self, window: Recording, sizes: Mapping[str, CacheAdvice], buffers: Buffers
    ) -> None:
        """Once the window's last second has been stored, and the tracker has had it."""
        header = replace(window.header, started_at=self.writer.origin)
        self._last = replace(window, header=header), sizes
        if self._chronicle:
            self._chronicle.buffers = buffers
        if window.server_stopped:
            self.finish()
        else:
            self._update(last=False)

    def _update(self, last: bool) -> None:
        if self._chronicle and self._last:
            self._log.update(self._chronicle.update(*self._last, last), self._last[0].span[1], last)

    def finish(self) -> None:
        """Ends every episode, and stores all that is left."""
        self._update(last=True)
        self._last = None
        self.writer.finish()
