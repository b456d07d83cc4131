"""Reads the calls and run times in pg_stat_statements, if this database has the extension."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import psycopg

from ...rate_limiter import RateLimiter
from ...recording.model import MAX_STATEMENTS, StatementUse
from ..client.connect import first_line
from ..client.connection import Connection

__all__ = ["StatementMonitor"]

_NAME = "pg_stat_statements"
_STALE_SECONDS = 70
_MIN_PERIOD, _BUDGET = 2.0, 0.001
_SEARCH_PERIOD = 600.0  # a failure leaves a line in the server's log

# pg_stat_statements_info() is there from version 1.9, which came with PostgreSQL 14.
_EXTENSION = """SELECT json_build_object(
    'is_loaded', EXISTS (SELECT FROM pg_settings WHERE name = 'pg_stat_statements.max'),
    'role', quote_ident(current_user), 'schema', extnamespace::regnamespace::text,
    'version', extversion, 'may_use_schema', has_schema_privilege(extnamespace, 'usage'),
    'may_call', CASE WHEN has_schema_privilege(extnamespace, 'usage') THEN has_function_privilege(
        to_regprocedure(extnamespace::regnamespace || '.pg_stat_statements_info()'), 'execute')
        AND has_function_privilege(to_regprocedure(
            extnamespace::regnamespace || '.pg_stat_statements(bool)'), 'execute') IS NOT false END
)::text FROM (SELECT) one LEFT JOIN pg_extension ON extname = 'pg_stat_statements'"""
# The argument leaves out the query texts, which the server would have to read from a file.
_COUNTS = """SELECT queryid, sum(calls)::int8, sum(total_exec_time + total_plan_time) / 1000
FROM {0}.pg_stat_statements(false) WHERE toplevel AND queryid IS NOT NULL GROUP BY 1"""
_PURGES = "SELECT dealloc FROM {0}.pg_stat_statements_info()"


def _obstacle(found: Mapping[str, Any]) -> str | None:
    """Return why the extension can't be used and how to fix that, or None if it can be used."""
    schema, role = found["schema"], found["role"]
    load = "add it to shared_preload_libraries and restart the server"
    if not schema:
        first = "" if found["is_loaded"] else f"{load}, then "
        return f"this database has no pg_stat_statements; {first}run CREATE EXTENSION {_NAME}"
    if not found["is_loaded"]:
        return f"the server has not loaded pg_stat_statements; {load}"
    if not found["may_use_schema"]:
        return (
            f"this role may not use the schema of pg_stat_statements; "
            f"run GRANT USAGE ON SCHEMA {schema} TO {role}"
        )
    if found["may_call"] is None:
        return (
            f"pg_stat_statements is at version {found['version']}, and 1.9 or later is needed; "
            f"run ALTER EXTENSION {_NAME} UPDATE"
        )
    if not found["may_call"]:
        return (
            "this role may not call the functions of pg_stat_statements; run GRANT EXECUTE ON "
            f"FUNCTION {schema}.{_NAME}, {schema}.{_NAME}_info TO {role}"
        )
    return None


class StatementMonitor:
    """Finds the costliest statements between two readings of pg_stat_statements."""

    def __init__(self) -> None:
        self.schema: str | None = None
        """The extension's schema, quoted for SQL, or None if the extension can't be used."""
        self.obstacle: str | None = None
        """Why the extension can't be used, and how to fix that."""
        self.purges: int | None = None
        """How often the extension has dropped its least used entries."""
        self._limiter = RateLimiter(_MIN_PERIOD, _BUDGET, outliers=3)
        self._search_limiter = RateLimiter(_SEARCH_PERIOD)
        self._previous: tuple[float, dict[int, tuple[int, float]]] = 0.0, {}

    def take(self, connection: Connection, known: Collection[int]) -> tuple[StatementUse, ...]:
        """Return the costliest statements since the last reading, or () if none is due.

        A query ID that is not in `known` becomes 0, since that of a utility statement is a hash of
        its text, which may hold a password.
        """
        try:
            if self._search_limiter.acquire():
                found = connection.read_json(_EXTENSION)
                self.obstacle = _obstacle(found)
                self.schema = None if self.obstacle else found["schema"]
            if self.schema:
                ((self.purges,),) = connection.execute(_PURGES.format(self.schema)).fetchall()
                if self._limiter.is_due:
                    with self._limiter.timed(connection.round_trip):
                        uses = self._costliest(connection)
                    return tuple(u if u.query_id in known else replace(u, query_id=0) for u in uses)
        except (psycopg.ProgrammingError, UnicodeError) as error:  # it was dropped, or is forbidden
            self.schema = self.purges = None
            self.obstacle = f"pg_stat_statements can't be read: {first_line(error)}"
        return ()

    def _costliest(self, connection: Connection) -> tuple[StatementUse, ...]:
        counts = {row[0]: row[1:] for row in connection.execute(_COUNTS.format(self.schema))}
        (then, before), self._previous = self._previous, (time.monotonic(), counts)
        seconds = round(self._previous[0] - then, 2)
        if seconds > _STALE_SECONDS:
            return ()
        uses = (
            StatementUse(number, seconds, calls - before[number][0], spent - before[number][1])
            for number, (calls, spent) in counts.items()
            if number in before and calls > before[number][0] and spent > before[number][1]
        )
        return tuple(sorted(uses, key=lambda use: -use.run_seconds)[:MAX_STATEMENTS])
