"""Serves the metrics over HTTP, with a bound on the threads, descriptors and time of clients."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.registry import Collector
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.server import TcpWSGIServer

from pgsonde_probes.errors import PgsondeError

__all__ = ["CLIENT_SECONDS", "MAX_CLIENTS", "endpoint"]

MAX_CLIENTS = 128
CLIENT_SECONDS = 10
_THREADS = 2
_REQUEST_BYTES = 32 << 10


class _OneRequest(HTTPChannel):
    def service(self) -> None:
        """Answer and close, so that a connection's age is that of its only request."""
        self.requests[0].headers["CONNECTION"] = "close"  # type: ignore[index]
        super().service()


class _Server(TcpWSGIServer):
    """A waitress server that drops old clients to make room for new ones.

    By itself, waitress stops accepting when it is full, and times only a client's silence. Silent
    clients would then lock the scraper out, and slow ones would stay for good.
    """

    channel_class = _OneRequest
    active_channels: dict[int, HTTPChannel]  # type: ignore[assignment]

    def handle_accept(self) -> None:
        super().handle_accept()
        if len(self.active_channels) > MAX_CLIENTS:
            *earlier, _ = self.active_channels.values()
            # Drop the oldest client that has sent no request, or else the oldest one answered.
            if idle := [client for client in earlier if not client.requests]:
                min(idle, key=lambda client: client.close_when_flushed).handle_close()

    def maintenance(self, now: float) -> None:
        for client in self.active_channels.values():
            if now - client.creation_time > CLIENT_SECONDS and client.socket:
                # The loop is about to poll this descriptor, and will close it.
                with suppress(OSError):
                    client.socket.shutdown(socket.SHUT_RDWR)


def _bind(host: str, port: int) -> socket.socket:
    """Return a listening socket. The system's default decides whether [::] accepts IPv4 too."""
    family, kind, _, _, address = socket.getaddrinfo(
        host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )[0]
    listener = socket.socket(family, kind)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


@contextmanager
def endpoint(values: Collector, host: str, port: int) -> Iterator[str]:
    """Serve the metrics during the block, and yield their URL."""
    registry = CollectorRegistry()
    registry.register(values)
    name = f"[{host}]" if ":" in host else host
    try:
        listener = _bind(host, port)
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "that is not a host name"
        raise PgsondeError(f"cannot listen on {name}:{port}: {reason}; change --listen") from None
    logging.getLogger("waitress").setLevel(logging.ERROR)  # or clients could fill the log
    sockets: dict[int, Any] = {}
    server = _Server(
        make_wsgi_app(registry),
        sockets,
        _sock=listener,
        bind_socket=False,
        sockinfo=(listener.family, listener.type, listener.proto, listener.getsockname()),
        threads=_THREADS,
        connection_limit=MAX_CLIENTS + 4,  # it counts its own two descriptors
        cleanup_interval=1,
        max_request_header_size=_REQUEST_BYTES,
        max_request_body_size=_REQUEST_BYTES,
        asyncore_use_poll=True,
        log_socket_errors=False,
    )
    thread = threading.Thread(target=server.run, name="pgsonde-http", daemon=True)
    thread.start()
    try:
        yield f"http://{name}:{listener.getsockname()[1]}/metrics"
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: wasyncore.close_all(sockets))  # type: ignore[attr-defined]
        thread.join()
