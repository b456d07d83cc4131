"""Our SQL session: it gives way at once, keeps out of the log, and leaves nothing in a pool."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self, TypeVar, cast

import psycopg
from psycopg.abc import PQGen

from ...errors import PgsondeError
from ...recording.model import version
from ...server import Server
from ...server.remote import Peer, Remote
from .encodings import DatabaseEncodings, codec_of, decode_text
from .refusals import Refusals

__all__ = ["Connection", "NoAnswerError", "WrongServerError"]

_Row = tuple[Any, ...]
_T = TypeVar("_T")
_PATIENCE_SECONDS = 15
_REST_SECONDS = 60.0
# These say that the server is busy, and not that it refuses what was asked. A standby gives the
# last two for a conflict with replay.
_PASSING = (
    psycopg.errors.QueryCanceled,
    psycopg.errors.LockNotAvailable,
    psycopg.errors.SerializationFailure,
    psycopg.errors.DeadlockDetected,
)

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

    @cached_property
    def encodings(self) -> DatabaseEncodings:
        """The encodings of the server's databases. The poller puts its own here."""
        return DatabaseEncodings()

    @cached_property
    def _codec(self) -> str:
        return codec_of(self.info.parameter_status("server_encoding") or "SQL_ASCII")

    def text(self, data: bytes) -> str:
        """Decode a name from this connection's database, or from a catalog that all share."""
        return decode_text(data, self._codec)

    @cached_property
    def refusals(self) -> Refusals:
        """The functions and views that read() does without."""
        return Refusals(self._refusal)

    @cached_property
    def _failed_parts(self) -> dict[str, float]:
        """When each part of a poll that has failed may be tried again."""
        return {}

    @property
    def refused(self) -> set[str]:
        """The functions and views that the server refuses, and the parts that have failed."""
        failed = (part for part, due in self._failed_parts.items() if time.monotonic() < due)
        return {*self.refusals.reasons, *failed}

    def survives(self, error: Exception) -> bool:
        """Return whether the server answered a statement with this error, and is still there."""
        return isinstance(error, psycopg.Error) and bool(error.sqlstate) and not self.closed

    def _is_refusal(self, error: psycopg.Error) -> bool:
        return self.survives(error) and not isinstance(error, _PASSING)

    def _refusal(self, statement: str) -> str | None:
        try:
            self.execute(statement)
        except psycopg.Error as error:
            if not self._is_refusal(error):
                raise
            return error.diag.message_primary or error.sqlstate
        return None

    def read(self, query: str, values: Sequence[object] | None = None) -> list[_Row]:
        """Return a query's rows. A function or view that the server refuses gives NULL or no rows.

        This is for polls. Use execute() where a missing row would be taken for a fact.
        """
        while True:
            try:
                return self.execute(self.refusals.rewrite(query), values).fetchall()
            except psycopg.Error as error:
                if not (self._is_refusal(error) and self.refusals.find(query)):
                    raise

    def read_json(self, query: str, values: Sequence[object] | None = None) -> Any:
        """Parse the one JSON text that a query returns through read(), or return None for none."""
        rows = self.read(query, values)
        return self.encodings.parse_json(rows[0][0], self._codec) if rows and rows[0][0] else None

    def may_try(self, part: str) -> bool:
        """Return False for a minute after that part of a poll has failed."""
        return time.monotonic() >= self._failed_parts.get(part, 0.0)

    @contextmanager
    def optional(self, part: str) -> Iterator[None]:
        """Let the poll go on without that part if a statement in the block fails or times out."""
        try:
            yield
        except psycopg.Error as error:
            if not self.survives(error):
                raise
            self._failed_parts[part] = time.monotonic() + _REST_SECONDS

    def wait(self, gen: PQGen[_T], *more: Any, **options: Any) -> _T:
        """Where SQL is all that there is, a frozen server must not hide its successor."""
        limited = gen if isinstance(self._server, Server) else _with_deadline(gen)
        return super().wait(limited, *more, **options)

    def check_start(self, started: _Row | None) -> None:
        """A pooler that balances load may send each statement to another server."""
        self.started = self.started or started
        if started != self.started:
            raise WrongServerError(self._server)
