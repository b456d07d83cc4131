"""Follows a server through restarts, crashes and upgrades, with a new collector after each."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Self

from ..errors import PgsondeError
from ..recording.model import Header, Tick
from ..server import Server, list_servers
from ..server.remote import Peer
from ..sql.client.connect import reach
from .collector import Collector

__all__ = ["Follower"]

_SCAN_SECONDS = 0.1
_SCAN_BUDGET = 0.005  # of one CPU, since a scan lists every process
_ATTEMPTS = 3
_RETRY_SECONDS, _RECONNECT_SECONDS = 1.0, 5.0


def _directory_id(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None


class Follower:
    """Collects from a server across its restarts. Iterate over stream() in the `with` block."""

    def __init__(self, collector: Collector, follows: bool = True) -> None:
        self._collector, self._follows = collector, follows
        self._running = ExitStack()
        self._directory: tuple[int, int] | None = None
        self._reachable = True

    def __enter__(self) -> Self:
        self._running.enter_context(self._collector)
        self._adopt(self._collector)
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    @property
    def server(self) -> Peer:
        return self._collector.server

    @property
    def header(self) -> Header:
        return self._collector.header

    def _adopt(self, collector: Collector) -> None:
        self._collector = collector
        if isinstance(server := collector.server, Server) and (
            directory := _directory_id(f"{server.proc}/cwd")
        ):
            self._directory = directory
            self._reachable = directory == _directory_id(server.data_directory)

    def stream(self, done: Callable[[], bool]) -> Iterator[Tick | Header]:
        """Yield the server's ticks. After each restart, yield a new header before the next tick."""
        while True:
            yield from self._collector.ticks(done)
            if done() or not (self._follows and self._collector.capture.server_ended):
                return
            self._running.close()
            self._collector.capture.tell("waiting", "Waiting for the server to come back.")
            if isinstance(self.server, Server):
                is_back, verb = self._attach_again(self.server, done), "Tracing"
            else:
                is_back, verb = self._connect_again(done), "Watching"
            if not is_back:
                return
            self._collector.capture.tell("attached", f"{verb} {self.server}.")
            yield self.header

    def _is_successor(self, server: Server) -> bool:
        """Return whether a server runs in our data directory, or in one that has replaced it."""
        if server.data_directory != self.server.data_directory:
            return False
        in_place = _directory_id(server.data_directory) if self._reachable else self._directory
        return in_place is not None and _directory_id(f"{server.proc}/cwd") == in_place

    def _wait(self, old: Server, done: Callable[[], bool]) -> Server | None:
        """Wait for the local server to start again, and return it, or None if `done()` comes first.

        A postmaster counts as started once it has two children, since it has shared memory by then.
        """
        while not done():
            began = time.thread_time()
            for server in filter(self._is_successor, list_servers(old.process_name)[0]):
                started = server.incarnation != old.incarnation or server.pid != old.pid
                if started and not server.is_stopping() and len(list(server.children())) >= 2:
                    return server
            _sleep(min(1.0, max(_SCAN_SECONDS, (time.thread_time() - began) / _SCAN_BUDGET)), done)
        return None

    def _connect_again(self, done: Callable[[], bool]) -> bool:
        """Start a collector on whichever server answers next. Return False if `done()` first."""
        last, told = self._collector, None
        while not done():
            try:
                collector = last.for_server(reach(last.capture.conninfo))
                self._adopt(self._running.enter_context(collector))
                return True
            except PgsondeError as error:
                if str(error) != told:
                    last.capture.tell("waiting", f"Still waiting: {(told := str(error))}")
            _sleep(_RECONNECT_SECONDS, done)
        return False

    def _attach_again(self, old: Server, done: Callable[[], bool]) -> bool:
        """Start a collector once the local server has restarted. Return False if `done()` comes
        first.

        A server that is still starting may fail checks which it passes a moment later, so this
        tries a few times to trace all that was traced before the restart.
        """
        expected, left = set(self.header.features), _ATTEMPTS
        while server := self._wait(old, done):
            left -= 1
            collector = self._collector.for_server(server)
            try:
                with ExitStack() as stack:
                    if expected <= set(stack.enter_context(collector).header.features) or not left:
                        self._running = stack.pop_all()
                        self._adopt(collector)
                        return True
            except (PgsondeError, OSError):
                if not left and server.is_unchanged():
                    raise
            left = left or 1
            _sleep(_RETRY_SECONDS, done)
        return False


def _sleep(seconds: float, done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + seconds
    while not done() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, _SCAN_SECONDS))
