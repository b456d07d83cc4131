"""Reads and writes a server's stored settings. Nothing else in pgsonde changes a server."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psycopg

from ..errors import PgsondeError
from ..server import Server
from ..server.owner import Owner, find_owner
from .connect import Connection, NoRoomError, connect, first_line

__all__ = ["Configuration", "Key"]

_PATIENCE_SECONDS = 30
# Unlike our polls, a change is to be logged as the server logs any other.
_FOR_WRITING = f"""RESET log_statement; SET default_transaction_read_only = off;
    SET statement_timeout = '{_PATIENCE_SECONDS}s'; SET lock_timeout = '5s'"""
_IN_AUTO_FILE = """FROM pg_file_settings WHERE lower(name) = %(name)s
    AND sourcefile LIKE '%%/postgresql.auto.conf' ORDER BY seqno DESC LIMIT 1"""
_IN_CATALOG = """SELECT substr(entry, length(%(name)s::text) + 2)
    FROM pg_db_role_setting, unnest(setconfig) AS entry
    WHERE split_part(entry, '=', 1) = %(name)s
    AND (SELECT rolname::text FROM pg_roles WHERE oid = setrole) IS NOT DISTINCT FROM %(role)s
    AND (SELECT datname::text FROM pg_database WHERE oid = setdatabase)
        IS NOT DISTINCT FROM %(database)s"""
# The server does the quoting. `%(x)s || ...` is NULL if x is.
_STATEMENT = """SELECT concat_ws(' ', 'ALTER',
    CASE WHEN %(system)s THEN 'SYSTEM'
        WHEN %(role)s::text IS NULL AND %(database)s::text IS NOT NULL
        THEN 'DATABASE ' || quote_ident(%(database)s)
        ELSE concat('ROLE ', coalesce(quote_ident(%(role)s), 'ALL'),
            ' IN DATABASE ' || quote_ident(%(database)s)) END,
    coalesce('SET ' || quote_ident(%(name)s) || ' = ' || quote_literal(%(value)s::text),
        'RESET ' || quote_ident(%(name)s)))"""
# These two errors only mean that somebody's change is waiting for a restart.
_ERRORS = """SELECT concat(sourcefile, ', line ', sourceline, ': ', error) FROM pg_file_settings
    WHERE error <> 'setting could not be applied' AND error NOT LIKE '%without restarting%'"""
_FILES = """SELECT file, extract(epoch FROM pg_conf_load_time())::float8 FROM (
    SELECT sourcefile FROM pg_file_settings WHERE sourcefile IS NOT NULL UNION
    SELECT setting FROM pg_settings WHERE name IN ('config_file', 'hba_file', 'ident_file') UNION
    SELECT current_setting('data_directory') || '/postgresql.auto.conf') files (file)"""


@dataclass(frozen=True)
class Key:
    """A setting, in one of the places where the server stores a value for it."""

    name: str
    system: bool = True
    """True for postgresql.auto.conf. Otherwise it is that of a role or a database."""
    role: str | None = None
    database: str | None = None


class Configuration:
    """Each call has a connection of its own, so none is held while the server is measured."""

    def __init__(self, server: Server, conninfo: str) -> None:
        self._server, self._conninfo = server, conninfo

    def _connect(self) -> Connection:
        """It waits for a server that is recovering from a crash, or is full."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(NoRoomError):
                return connect(self._server, self._conninfo)
            time.sleep(0.5)
        return connect(self._server, self._conninfo)

    @contextmanager
    def _session(self) -> Iterator[Connection]:
        try:
            with self._connect() as connection:
                if connection.is_pooled:
                    raise PgsondeError("tune can't go through a pooler; give -d the server itself")
                yield connection
        except psycopg.errors.InsufficientPrivilege as error:
            raise PgsondeError(f"tune needs a superuser: {first_line(error)}") from None
        except psycopg.Error as error:
            raise PgsondeError(f"the server answered: {first_line(error)}") from None

    def _rows(self, query: str, values: dict[str, Any] | None = None) -> list[tuple[Any, ...]]:
        with self._session() as session:
            rows = session.execute(query, values).fetchall()
        return [tuple(os.fsdecode(v) if isinstance(v, bytes) else v for v in row) for row in rows]

    def owner(self) -> Owner | None:
        ((config_file,),) = self._rows("SHOW config_file")
        return find_owner(self._server, config_file)

    def errors(self) -> list[str]:
        """Those in the configuration files that would make the server ignore a reload."""
        return [text for (text,) in self._rows(_ERRORS)]

    def edited_files(self) -> list[str]:
        """Those that have changed since the server read them."""
        edited = []
        for file, loaded_at in self._rows(_FILES):
            with suppress(FileNotFoundError):
                if os.stat(self._server.path(file)).st_mtime > loaded_at:
                    edited.append(file)
        return sorted(edited)

    def stored(self, key: Key) -> str | None:
        """Its value there, as it was written. None if it is not set."""
        query = f"SELECT setting {_IN_AUTO_FILE}" if key.system else _IN_CATALOG
        return next((value for (value,) in self._rows(query, vars(key))), None)

    def write(self, key: Key, value: str | None) -> None:
        """None removes it. The server makes this atomic and durable."""
        with self._session() as session:
            session.execute(_FOR_WRITING)
            ((statement,),) = session.execute(_STATEMENT, vars(key) | {"value": value}).fetchall()
            session.execute(statement)

    def reload(self) -> None:
        """Returns once new sessions have the new values."""
        ((asked_at, _),) = self._rows("SELECT clock_timestamp()::text, pg_reload_conf()")
        self._await("SELECT pg_conf_load_time() >= %(at)s", {"at": asked_at}, "reload")

    def is_in_effect(self, key: Key) -> bool:
        """False while the value that it has in postgresql.auto.conf waits for a restart."""
        query = f"SELECT error IS NULL {_IN_AUTO_FILE}"
        return not key.system or self._rows(query, vars(key)) != [(False,)]

    def await_resize(self, key: Key) -> None:
        """Until the cache is at least as large as its setting, if it is one that can be resized."""
        query = """SELECT coalesce(setting::int <= substring(current_setting(
            'slru_buffers_in_use', true) FROM '\\m' || name || '=(\\d+)')::int, true)
            FROM pg_settings WHERE name = %(name)s"""
        self._await(query, vars(key), f"resize the cache of {key.name}")

    def _await(self, query: str, values: dict[str, Any], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._rows(query, values) != [(True,)]:
            if time.monotonic() > deadline:
                raise PgsondeError(
                    f"the server did not {what} in {_PATIENCE_SECONDS} s; see its log"
                )
            time.sleep(0.1)
