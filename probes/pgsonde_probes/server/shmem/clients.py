"""Who holds the connections, from the processes' own memory: a full server lets no SQL in."""

import ipaddress
import socket
import struct
from collections import defaultdict
from contextlib import suppress

from ...rate_limiter import RateLimiter
from ...recording.model import ConnectionGroup, Connections
from ..layout import Layout
from ..memory import UNREADABLE, Memory
from ..offsets import offsets
from ..process import Server

__all__ = ["ConnectionSlots"]

_STATES = (
    *("idle", "active", "idle in transaction", "fastpath function call"),
    "idle in transaction (aborted)",
)
_PERIOD_SECONDS = 2.0
_MOST_CROWDS, _MOST_PIDS = 10, 10


def _address(sockaddr: bytes) -> str | None:
    (family,) = struct.unpack_from("<H", sockaddr)
    packed = {socket.AF_INET: sockaddr[4:8], socket.AF_INET6: sockaddr[8:24]}.get(family)
    return str(ipaddress.ip_address(packed)) if packed else None


class ConnectionSlots:
    """Keeps its last answer until another look is due."""

    def __init__(self, server: Server, layout: Layout) -> None:
        self._server, self._layout, self._pace = server, layout, RateLimiter()
        self._last: Connections | None = None

    def if_full(self) -> Connections | None:
        """None unless only the reserved connections are left, if any are."""
        if self._layout.entry_pointer and self._layout.connection_limit and self._pace.is_due:
            with self._pace.turn(_PERIOD_SECONDS, share=0.005):
                self._last = self._look()
        return self._last

    def _look(self) -> Connections | None:
        limit, children = self._layout.connection_limit, list(self._server.children())
        groups: defaultdict[tuple[str, str | None, str | None], list[int]] = defaultdict(list)
        for pid, own_pid in children if len(children) >= limit else ():
            with suppress(*UNREADABLE), Memory(pid) as memory:
                if client := self._client(memory):
                    groups[client].append(own_pid)
        if (used := sum(map(len, groups.values()))) < limit:
            return None
        largest = sorted(groups.items(), key=lambda item: -len(item[1]))[:_MOST_CROWDS]
        crowds = (
            ConnectionGroup(
                application, address, None, None, state, len(pids), tuple(pids[:_MOST_PIDS])
            )
            for (application, address, state), pids in largest
        )
        return Connections(used, limit, tuple(crowds))

    def _client(self, memory: Memory) -> tuple[str, str | None, str | None] | None:
        known, entry = (
            offsets(self._server.major_version),
            memory.pointer(self._layout.entry_pointer),
        )
        fields = "st_backendType", "st_state", "st_appname"
        kind, state, application = known.read(memory, entry, "PgBackendStatus", *fields)
        if self._layout.backend_types.get(kind) != "client backend":
            return None
        address = _address(memory.read(24, entry + known.of("PgBackendStatus.st_clientaddr")))
        names = dict(enumerate(_STATES, known.constants["STATE_IDLE"]))
        return memory.text(application), address, names.get(state)
