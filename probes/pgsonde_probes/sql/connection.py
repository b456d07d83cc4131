"""Our SQL session: it gives way at once, keeps out of the log, and leaves nothing in a pool."""

import time
from typing import Any, Self, TypeVar, cast

import psycopg
from psycopg.abc import PQGen

from ..errors import PgsondeError
from ..recording.versions import version
from ..server import Server
from ..server.remote import Peer, Remote

__all__ = ["Connection", "NoAnswerError", "WrongServerError"]

_Row = tuple[Any, ...]
_T = TypeVar("_T")
_PATIENCE_SECONDS = 15

# With these we leave nothing that another session could wait for.
_MODEST = {"statement_timeout": "2s", "lock_timeout": "200ms", "search_path": "pg_catalog"}
_MODEST |= {"jit": "off"}
_FOR_A_SESSION = _MODEST | {
    "default_transaction_read_only": "on",
    "default_transaction_isolation": "read committed",
}
# Several statements in one message are one transaction, which no pooler can split.
_FOR_A_MESSAGE = (
    "SET TRANSACTION READ ONLY, ISOLATION LEVEL READ COMMITTED",
    *(f"SET LOCAL {name} = '{value}'" for name, value in _MODEST.items()),
    "SELECT extract(epoch FROM pg_postmaster_start_time())",
)
_QUIET = {
    "log_statement": "none",
    "log_duration": "off",
    "log_min_duration_statement": "-1",
    "log_min_duration_sample": "-1",
    "log_transaction_sample_rate": "0",
}
# A poll takes a few milliseconds.
_LOGGED_BY = """SELECT name || ' = ' || setting FROM pg_settings WHERE CASE name
    WHEN 'log_statement' THEN setting = 'all'
    WHEN 'log_duration' THEN setting = 'on'
    WHEN 'log_min_duration_statement' THEN setting::int BETWEEN 0 AND 5 END"""


class WrongServerError(PgsondeError):
    """The connection reached another server than the one that is traced."""

    def __init__(self, server: Peer | None) -> None:
        if isinstance(server, Server):
            super().__init__(
                f"the SQL connection reached another server than {server}; "
                "correct -d or the PG* variables, or watch that server with --mode sql"
            )
        else:
            super().__init__("the connection now leads to another server, or to a restarted one")


class NoAnswerError(PgsondeError):
    """Its backend may still be there, holding one of the server's connections."""


def _with_deadline(steps: PQGen[_T]) -> PQGen[_T]:
    """psycopg resumes these steps ten times a second, even if nothing has come."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        wanted = next(steps)
        while time.monotonic() < deadline:
            wanted = steps.send((yield wanted))
    except StopIteration as end:
        return cast(_T, end.value)
    raise NoAnswerError(f"there was no answer in {_PATIENCE_SECONDS} s")


class _SharingCursor(psycopg.ClientCursor[_Row]):
    """Behind a pooler, a setting or a prepared statement would pass to the next client."""

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        super().execute("; ".join((*_FOR_A_MESSAGE, query)), params, **options)
        for _ in _FOR_A_MESSAGE[1:]:
            self.nextset()
        assert isinstance(self.connection, Connection)
        self.connection.check_start(self.fetchone())
        self.nextset()
        return self


class Connection(psycopg.Connection[_Row]):
    """Call settle() once it is open."""

    is_pooled = True
    """Whether other clients may use its backend between two of our statements."""
    logging_note: str | None = None
    """Set if the server logs each of our statements."""
    round_trip = 0.0
    """In seconds, where it has been measured."""
    started: _Row | None = None
    """The postmaster's start time."""
    _server: Peer | None = None

    def settle(self, server: Peer | None) -> None:
        """Makes sure that this is that server, finds out about a pooler, and sets our limits."""
        self._server = server
        self.started = (server.started,) if isinstance(server, Remote) else None
        self.cursor_factory, self.prepare_threshold = _SharingCursor, None
        may_set = "current_setting('is_superuser')::bool"
        if version(self.info.server_version // 10000).has_parameter_privileges:
            may_set = "has_parameter_privilege(name, 'set')"
        ((pid, allowed),) = self.execute(
            f"SELECT pg_backend_pid(), array(SELECT name FROM unnest(%s::text[]) name "
            f"WHERE {may_set})",
            [list(_QUIET)],
        )
        if isinstance(server, Server) and not any(server.children(pid)):
            raise WrongServerError(server)
        self.is_pooled = pid != self.info.backend_pid  # a pooler makes one up
        if not self.is_pooled:
            self.cursor_factory, self.prepare_threshold = psycopg.Cursor, 1
            settings = _FOR_A_SESSION | {n: v for n, v in _QUIET.items() if n.encode() in allowed}
            self.execute("; ".join(f"SET {name} = '{value}'" for name, value in settings.items()))
        if row := self.execute(_LOGGED_BY).fetchone():
            setting = row[0].decode()
            self.logging_note = (
                f"With {setting}, the server logs each of pgsonde's polls, up to 5 kB a second. "
                "A superuser can turn that off for pgsonde's role alone."
            )

    def wait(self, gen: PQGen[_T], *more: Any, **options: Any) -> _T:
        """Where SQL is all that there is, a frozen server must not hide its successor."""
        limited = gen if isinstance(self._server, Server) else _with_deadline(gen)
        return super().wait(limited, *more, **options)

    def check_start(self, started: _Row | None) -> None:
        """A pooler that balances load may send each statement to another server."""
        self.started = self.started or started
        if started != self.started:
            raise WrongServerError(self._server)
