"""Follows a server through restarts, crashes and upgrades, with a new collector for each run."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Self

from ..errors import PgsondeError
from ..recording.types import Header, Tick
from ..server import Server, list_servers
from .collector import Collector

__all__ = ["Follower"]

_LOOK_SECONDS = 0.1
_LOOK_SHARE = 0.005  # of one CPU, since a look lists every process
_ATTEMPTS = 3
_RETRY_SECONDS = 1.0


def _directory_id(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None


class Follower:
    """Tracing starts when the `with` block is entered; iterate over stream() inside it."""

    def __init__(self, collector: Collector, follows: bool = True) -> None:
        self._collector, self._follows = collector, follows
        self._running = ExitStack()
        self._directory: tuple[int, int] | None = None
        self._reachable = True

    def __enter__(self) -> Self:
        self._adopt(self._running.enter_context(self._collector))
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    @property
    def server(self) -> Server:
        return self._collector.server

    @property
    def header(self) -> Header:
        return self._collector.header

    def _adopt(self, collector: Collector) -> None:
        self._collector = collector
        if directory := _directory_id(f"{self.server.proc}/cwd"):
            self._directory = directory
            self._reachable = directory == _directory_id(self.server.data_directory)

    def stream(self, done: Callable[[], bool]) -> Iterator[Tick | Header]:
        """Ticks and, before those of each later run, its header."""
        while True:
            yield from self._collector.ticks(done)
            if done() or not (self._follows and self._collector.server_ended):
                return
            self._running.close()
            self._collector.tell("waiting", "Waiting for the server to come back.")
            if not self._attach_again(done):
                return
            self._collector.tell("attached", f"Tracing {self.server}.")
            yield self.header

    def _is_successor(self, server: Server) -> bool:
        """In the same directory or, after a new base backup, in the one that took its place."""
        if server.data_directory != self.server.data_directory:
            return False
        in_place = _directory_id(server.data_directory) if self._reachable else self._directory
        return in_place is not None and _directory_id(f"{server.proc}/cwd") == in_place

    def _wait(self, done: Callable[[], bool]) -> Server | None:
        """A postmaster has made its shared memory by the time that it has two children."""
        while not done():
            began = time.thread_time()
            for server in filter(self._is_successor, list_servers(self.server.process_name)[0]):
                started = (
                    server.incarnation != self.server.incarnation or server.pid != self.server.pid
                )
                if started and not server.is_stopping() and len(list(server.children())) >= 2:
                    return server
            _sleep(min(1.0, max(_LOOK_SECONDS, (time.thread_time() - began) / _LOOK_SHARE)), done)
        return None

    def _attach_again(self, done: Callable[[], bool]) -> bool:
        """A server that is still starting may fail checks which it passes a moment later."""
        expected, left = set(self.header.features), _ATTEMPTS
        while server := self._wait(done):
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
        time.sleep(min(left, _LOOK_SECONDS))
