"""Runs the tracer and the SQL poller against one server, and stores what they find."""

import os
import platform
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Self

from .errors import PgsondeError
from .poller import Poller
from .recording.types import Counts, Header, Interval, Note, Sample
from .recording.writer import Writer, check_output
from .server import Server
from .sizes import cache_states, check_supported
from .tracer import RING_BYTES, SlruTracer

__all__ = ["Recorder"]

_DRAIN_SECONDS = 0.05
_INTERVAL_NS = 1_000_000_000
_SQL_PATIENCE_SECONDS = 0.6
_RESERVE_BYTES = 1 << 30
_RESERVE_SHARE = 0.05


class Recorder:
    """Tracing starts when the `with` block is entered; call run() inside it."""

    def __init__(
        self,
        server: Server,
        path: Path,
        conninfo: str = "",
        *,
        overwrite: bool = False,
        ring_bytes: int = RING_BYTES,
        on_note: Callable[[Note], None] = lambda note: None,
    ) -> None:
        self.server, self.path = server, path
        self.totals = Counts()
        self._conninfo, self._overwrite, self._ring_bytes = conninfo, overwrite, ring_bytes
        self._on_note = on_note
        self._pending: list[Sample | Note] = []
        self._origin_ns = self._flushed_ns = 0

    @property
    def seconds(self) -> float:
        """How much has been stored."""
        return (self._flushed_ns - self._origin_ns) / 1e9

    def __enter__(self) -> Self:
        server = self.server
        check_supported(server)
        check_output(self.path, self._overwrite)
        self._check_space()
        with ExitStack() as stack:
            self._poller = Poller(server, self._conninfo)
            stack.callback(self._poller.stop, _SQL_PATIENCE_SECONDS)
            self._tracer = SlruTracer(server.own_pid, server.pid_namespace, self._ring_bytes)
            stack.callback(self._tracer.close)
            self._poller.wait_for_first(_SQL_PATIENCE_SECONDS)
            if self._poller.wrong_server and self._conninfo:
                raise self._poller.wrong_server
            self._collect()

            started_at = time.time()
            self._origin_ns = self._flushed_ns = time.monotonic_ns()
            self._tracer.attach(self._origin_ns)
            # After attaching, so that no change to the list of cached pages goes unseen.
            settings = next((s.settings for s in self._pending if isinstance(s, Sample)), None)
            caches, missing = cache_states(server, settings)
            if missing:
                self._note("no_shared_memory", missing)
            header = Header(
                started_at=started_at,
                host=platform.node(),
                kernel=platform.release(),
                pgsonde_version=version("pgsonde"),
                postmaster_pid=server.own_pid,
                data_directory=server.data_directory,
                major_version=server.major_version,
                caches=caches,
            )
            self._writer = Writer(self.path, header, self._overwrite)
            self._cleanup = stack.pop_all()
        return self

    def run(self, done: Callable[[], bool], on_interval: Callable[[], None] = lambda: None) -> None:
        """Records until done() says so, or the server stops."""
        while not done():
            full = self._tracer.drain()
            if not full and time.monotonic_ns() - self._flushed_ns < _INTERVAL_NS:
                time.sleep(_DRAIN_SECONDS)
                continue
            self._flush()
            on_interval()
            self._check_space()
            if not self.server.is_unchanged():
                self._note("server_stopped", "The server stopped or crashed; the recording ends.")
                return

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        complete = False
        with self._cleanup:
            try:
                if kind is None:
                    self._finish()
                    complete = True
            finally:
                self._writer.close(complete)

    def _finish(self) -> None:
        if skipped := self._tracer.skipped_calls():
            self._note(
                "skipped_calls",
                f"The kernel did not run the probe for {skipped:,} of the host's system calls; "
                "up to that many events may be missing.",
            )
        self._tracer.detach()
        end_ns = time.monotonic_ns()
        self._poller.stop(_SQL_PATIENCE_SECONDS)
        while self._tracer.drain():
            self._flush(end_ns)
        self._flush(end_ns)

    def _note(self, kind: str, text: str) -> None:
        self._pending.append(note := Note(time.monotonic_ns(), kind, text))
        self._on_note(note)

    def _collect(self) -> None:
        for result in self._poller.take():
            self._pending.append(result)
            if isinstance(result, Note):
                self._on_note(result)

    def _flush(self, end_ns: int | None = None) -> None:
        end_ns = end_ns or time.monotonic_ns()
        origin_ns = self._origin_ns
        counts, columns = self._tracer.take(end_ns)
        self._collect()
        pending = [replace(item, time_ns=item.time_ns - origin_ns) for item in self._pending]
        self._writer.append(
            Interval(self._flushed_ns - origin_ns, end_ns - origin_ns, counts),
            columns,
            samples=[item for item in pending if isinstance(item, Sample)],
            notes=[item for item in pending if isinstance(item, Note)],
        )
        self._pending.clear()
        self._flushed_ns = end_ns
        self.totals = sum(counts.values(), self.totals)

    def _check_space(self) -> None:
        """A server whose disk fills up crashes, so leave it room if we share that disk."""
        with suppress(OSError):
            folder = self.path.parent
            devices = {os.stat(self.server.proc / "cwd" / name).st_dev for name in (".", "pg_wal")}
            disk = shutil.disk_usage(folder)
            reserve = min(_RESERVE_BYTES, disk.total * _RESERVE_SHARE)
            if folder.stat().st_dev in devices and disk.free < reserve:
                kept = f" Its first {self.seconds:.0f} s are intact." if self.seconds else ""
                raise PgsondeError(
                    f"not writing to {self.path}: the disk is nearly full, and the server needs "
                    f"the {disk.free >> 20} MB that are left. Record to another disk.{kept}"
                )
