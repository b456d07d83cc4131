"""Looks up the names of the databases, roles and relations that tracing has met."""

import time
from collections import deque
from contextlib import suppress

import psycopg

from .connect import Connection, connect
from .errors import PgsondeError
from .recording.types import ObjectKey
from .server import Server

__all__ = ["NameFinder"]

_MAX_ASKED = 10_000
_QUERIES = {
    "database": "SELECT oid, datname::text FROM pg_database WHERE oid = ANY (%s::oid[])",
    "role": "SELECT oid, rolname::text FROM pg_roles WHERE oid = ANY (%s::oid[])",
    "relation": "SELECT oid, oid::regclass::text FROM pg_class WHERE oid = ANY (%s::oid[])",
}
# A visit would keep CREATE DATABASE from using a template.
_VISITABLE = """SELECT datname::text, datname = current_database() FROM pg_database
    WHERE oid = %s::oid AND datallowconn AND (NOT datistemplate OR datname = current_database())"""


class NameFinder:
    """Any thread may want and take names; the poller's looks them up."""

    def __init__(self, server: Server, conninfo: str) -> None:
        self._server, self._conninfo = server, conninfo
        self._visit_due = 0.0
        self._asked: set[ObjectKey] = set()
        self._wanted: deque[ObjectKey] = deque(maxlen=_MAX_ASKED)
        self._found: deque[tuple[ObjectKey, str]] = deque()

    def want(self, key: ObjectKey) -> None:
        if key.oid and key not in self._asked:
            if len(self._asked) >= _MAX_ASKED:
                self._asked.clear()
            self._asked.add(key)
            self._wanted.append(key)

    def take(self) -> dict[ObjectKey, str]:
        return dict(self._found.popleft() for _ in range(len(self._found)))

    def look_up(self, connection: Connection) -> None:
        groups: dict[tuple[str, int], list[int]] = {}
        for _ in range(len(self._wanted)):
            kind, database, oid = self._wanted.popleft()
            groups.setdefault((kind, database), []).append(oid)
        for (kind, database), oids in groups.items():
            place = (
                connection.execute(_VISITABLE, [database]).fetchone() if database else (b"", True)
            )
            if place and place[1]:
                self._fetch(connection, kind, database, oids)
            elif (
                place and time.monotonic() < self._visit_due
            ):  # at most one more connection a second
                self._wanted.extend(ObjectKey(kind, database, oid) for oid in oids)
            elif place:
                self._visit_due = time.monotonic() + 1
                with (
                    suppress(PgsondeError, psycopg.Error, UnicodeError),
                    connect(self._server, self._conninfo, place[0].decode()) as other,
                ):
                    self._fetch(other, kind, database, oids)

    def _fetch(self, connection: Connection, kind: str, database: int, oids: list[int]) -> None:
        for oid, name in connection.execute(_QUERIES[kind], [oids]):
            self._found.append(
                (ObjectKey(kind, database, oid), name.decode(errors="backslashreplace"))
            )
