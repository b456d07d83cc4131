"""Looks up the names of the databases, roles and relations that tracing has met."""

import time
from collections import deque
from contextlib import suppress

import psycopg

from ..errors import PgsondeError
from ..recording.model import ObjectKey
from ..server.remote import Peer
from .client.connect import Connection, connect

__all__ = ["NameFinder"]

_MAX_ASKED = 10_000
_TRIES = 8  # over two minutes; then only when it is wanted again
_QUERIES = {
    "database": "SELECT oid, datname::text FROM pg_database WHERE oid = ANY (%s::oid[])",
    "role": "SELECT oid, rolname::text FROM pg_roles WHERE oid = ANY (%s::oid[])",
    # A pooler may give a database's name to another.
    "relation": """SELECT oid, oid::regclass::text FROM pg_class WHERE oid = ANY (%s::oid[])
        AND {} IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))""",
    # The function takes no lock on the relation.
    "file": """SELECT DISTINCT ON (file) file, relation::text
        FROM unnest(%s::oid[]) file, pg_tablespace t, pg_filenode_relation(t.oid, file) relation
        WHERE relation IS NOT NULL AND (t.spcname = 'pg_global') = ({0} = 0)
        AND {0} IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))""",
}
# A visit would keep CREATE DATABASE from using a template.
_VISITABLE = """SELECT datname::text, datname = current_database() FROM pg_database
    WHERE oid = %s::oid AND datallowconn AND (NOT datistemplate OR datname = current_database())"""


class NameFinder:
    """Any thread may want and take names; the poller's looks them up."""

    def __init__(self, server: Peer, conninfo: str) -> None:
        self._server, self._conninfo = server, conninfo
        self._visit_due = 0.0
        self._asked: set[ObjectKey] = set()
        self._wanted: deque[ObjectKey] = deque(maxlen=_MAX_ASKED)
        self._missing: dict[ObjectKey, tuple[float, int]] = {}
        """When each is next looked up, and how often it has been."""
        self._found: deque[tuple[ObjectKey, str]] = deque()

    def want(self, key: ObjectKey) -> None:
        """Asks for the object's name, which a later take() gives."""
        if key.oid and key not in self._asked:
            if len(self._asked) >= _MAX_ASKED:
                self._asked.clear()
            self._asked.add(key)
            self._wanted.append(key)

    def take(self) -> dict[ObjectKey, str]:
        """The names that were found since the last call."""
        return dict(self._found.popleft() for _ in range(len(self._found)))

    def look_up(self, connection: Connection) -> None:
        """A lookup can fail, or come before the commit that creates the object."""
        for _ in range(min(len(self._wanted), _MAX_ASKED - len(self._missing))):
            self._missing.setdefault(self._wanted.popleft(), (0.0, 0))
        now = time.monotonic()
        groups: dict[tuple[str, int], list[ObjectKey]] = {}
        for key, (due, tries) in list(self._missing.items()):
            if due <= now and tries == _TRIES:
                del self._missing[key]
                self._asked.discard(key)
            elif due <= now:
                groups.setdefault(key[:2], []).append(key)
        for (_, database), keys in groups.items():
            places = connection.read(_VISITABLE, [database]) if database else [(b"", True)]
            place = next(iter(places), None)
            if place and not place[1] and now < self._visit_due:
                continue  # at most one more connection a second
            for key in keys:
                tries = self._missing[key][1]
                self._missing[key] = now + 2**tries / 2, tries + 1
            if place and place[1]:
                self._fetch(connection, keys)
            elif place:
                self._visit_due = time.monotonic() + 1
                with (
                    suppress(PgsondeError, psycopg.Error, UnicodeError),
                    connect(self._server, self._conninfo, place[0].decode()) as other,
                ):
                    self._fetch(other, keys)

    def _fetch(self, connection: Connection, keys: list[ObjectKey]) -> None:
        """They are all of one kind and database."""
        query = _QUERIES[keys[0].kind].format(keys[0].database)
        for oid, name in connection.read(query, [[key.oid for key in keys]]):
            del self._missing[key := keys[0]._replace(oid=oid)]
            self._found.append((key, connection.text(name)))
