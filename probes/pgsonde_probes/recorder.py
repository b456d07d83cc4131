"""Stores what a collector finds in a recording file."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from .collector import Collector
from .errors import PgsondeError
from .recording.types import Counts
from .recording.writer import Writer, check_output

__all__ = ["Recorder"]

_RESERVE_BYTES = 1 << 30
_RESERVE_SHARE = 0.05


class Recorder:
    """Tracing starts when the `with` block is entered; call run() inside it."""

    def __init__(self, collector: Collector, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self.totals = Counts()
        self.seconds = 0.0
        self._collector, self._overwrite = collector, overwrite

    def __enter__(self) -> Self:
        check_output(self.path, self._overwrite)
        self._check_space()
        with ExitStack() as stack:
            header = stack.enter_context(self._collector).header
            self._writer = Writer(self.path, header, self._overwrite)
            stack.callback(self._writer.close)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run(self, done: Callable[[], bool], on_interval: Callable[[], None] = lambda: None) -> None:
        """Records until done() says so, or the server stops."""
        for tick in self._collector.ticks(done):
            self._writer.append(tick)
            interval = tick.interval
            added = sum(interval.counts.values(), Counts())
            self.totals += replace(added, lost=interval.lost_events)
            self.seconds = interval.end_ns / 1e9
            on_interval()
            self._check_space()
        self._writer.mark_complete()

    def _check_space(self) -> None:
        """A server whose disk fills up crashes, so leave it room if we share that disk."""
        with suppress(OSError):
            folder, data = self.path.parent, self._collector.server.proc / "cwd"
            devices = {os.stat(data / name).st_dev for name in (".", "pg_wal")}
            disk = shutil.disk_usage(folder)
            reserve = min(_RESERVE_BYTES, disk.total * _RESERVE_SHARE)
            if folder.stat().st_dev in devices and disk.free < reserve:
                kept = f" Its first {self.seconds:.0f} s are intact." if self.seconds else ""
                raise PgsondeError(
                    f"not writing to {self.path}: the disk is nearly full, and the server needs "
                    f"the {disk.free >> 20} MB that are left. Record to another disk.{kept}"
                )
