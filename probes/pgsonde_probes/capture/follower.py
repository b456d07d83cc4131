"""Follows a server through restarts, crashes and upgrades, with a new collector for each run."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Self

from ..errors import PgsondeError
from ..recording.model import Header, Tick
from ..server import Server, list_servers
from ..server.remote import Peer
from .collector import Collector
from .sql_collector import SqlCollector

__all__ = ["AnyCollector", "Follower"]

AnyCollector = Collector | SqlCollector

_LOOK_SECONDS = 0.1
_LOOK_SHARE = 0.005  # of one CPU, since a look lists every process
_ATTEMPTS = 3
_RETRY_SECONDS, _RECONNECT_SECONDS = 1.0, 5.0


def _directory_id(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None


class Follower:
    """Tracing starts when the `with` block is entered; iterate over stream() inside it."""

    def __init__(self, collector: AnyCollector, follows: bool = True) -> None:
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

    def _adopt(self, collector: AnyCollector) -> None:
        self._collector = collector
        if isinstance(server := collector.server, Server) and (
            directory := _directory_id(f"{server.proc}/cwd")
        ):
            self._directory = directory
            self._reachable = directory == _directory_id(server.data_directory)

    def stream(self, done: Callable[[], bool]) -> Iterator[Tick | Header]:
        """Ticks and, before those of each later run, its header."""
        while True:
            yield from self._collector.ticks(done)
            if done() or not (self._follows and self._collector.server_ended):
                return
            self._running.close()
            self._collector.tell("waiting", "Waiting for the server to come back.")
            if isinstance(last := self._collector, Collector):
                is_back, verb = self._attach_again(last, done), "Tracing"
            else:
                is_back, verb = self._connect_again(last, done), "Watching"
            if not is_back:
                return
            self._collector.tell("attached", f"{verb} {self.server}.")
            yield self.header

    def _is_successor(self, server: Server) -> bool:
        """In the same directory or, after a new base backup, in the one that took its place."""
        if server.data_directory != self.server.data_directory:
            return False
        in_place = _directory_id(server.data_directory) if self._reachable else self._directory
        return in_place is not None and _directory_id(f"{server.proc}/cwd") == in_place

    def _wait(self, old: Server, done: Callable[[], bool]) -> Server | None:
        """A postmaster has made its shared memory by the time that it has two children."""
        while not done():
            began = time.thread_time()
            for server in filter(self._is_successor, list_servers(old.process_name)[0]):
                started = server.incarnation != old.incarnation or server.pid != old.pid
                if started and not server.is_stopping() and len(list(server.children())) >= 2:
                    return server
            _sleep(min(1.0, max(_LOOK_SECONDS, (time.thread_time() - began) / _LOOK_SHARE)), done)
        return None

    def _connect_again(self, last: SqlCollector, done: Callable[[], bool]) -> bool:
        told = None
        while not done():
            try:
                self._adopt(self._running.enter_context(last.successor()))
                return True
            except PgsondeError as error:
                if str(error) != told:
                    last.tell("waiting", f"Still waiting: {(told := str(error))}")
            _sleep(_RECONNECT_SECONDS, done)
        return False

    def _attach_again(self, last: Collector, done: Callable[[], bool]) -> bool:
        """A server that is still starting may fail checks which it passes a moment later."""
        expected, left = set(self.header.features), _ATTEMPTS
        while server := self._wait(last.server, done):
            left -= 1
            collector = last.for_server(server)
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
