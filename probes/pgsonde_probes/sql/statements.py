"""What pg_stat_statements has counted, if this database has that extension."""

import math
import time
from collections.abc import Collection
from dataclasses import replace

import psycopg

from ..recording.readings import StatementUse
from ..recording.samples import MAX_STATEMENTS
from ..server.pace import Pace
from .connect import Connection

__all__ = ["StatementWatch"]

_STALE_SECONDS = 70
_LEAST_PERIOD, _SHARE = 2.0, 0.001
_FIND_PERIOD = 600.0  # a failure leaves a line in the server's log

# It has that function from version 1.9, which came with PostgreSQL 14.
_SCHEMA = """SELECT extnamespace::regnamespace::text FROM pg_extension
WHERE extname = 'pg_stat_statements' AND current_setting('pg_stat_statements.max', true) <> ''
    AND CASE WHEN has_schema_privilege(extnamespace, 'usage') THEN has_function_privilege(
        to_regprocedure(extnamespace::regnamespace || '.pg_stat_statements_info()'), 'execute') END
"""
# Without the texts, which are in a file.
_COUNTS = """SELECT queryid, sum(calls)::int8, sum(total_exec_time + total_plan_time) / 1000
FROM {0}.pg_stat_statements(false) WHERE toplevel AND queryid IS NOT NULL GROUP BY 1"""
_PURGES = "SELECT dealloc FROM {0}.pg_stat_statements_info()"


class StatementWatch:
    """For one server's polls, in their order."""

    def __init__(self) -> None:
        self.schema: str | None = None
        """The extension's, quoted. None unless it can be used."""
        self.purges: int | None = None
        self._pace, self._sought_at = Pace(forgiven=3), -math.inf
        self._before: tuple[float, dict[int, tuple[int, float]]] = 0.0, {}

    def take(self, connection: Connection, known: Collection[int]) -> tuple[StatementUse, ...]:
        """The costliest since the last look at them, if another is due.

        An ID that is not known becomes 0, since a utility statement's is a hash of its password.
        """
        try:
            if time.monotonic() - self._sought_at >= _FIND_PERIOD:
                self._sought_at = time.monotonic()
                row = connection.execute(_SCHEMA).fetchone()
                self.schema = row[0].decode() if row else None
            if self.schema:
                ((self.purges,),) = connection.execute(_PURGES.format(self.schema)).fetchall()
                if self._pace.is_due:
                    with self._pace.turn(_LEAST_PERIOD, _SHARE, connection.round_trip):
                        uses = self._costliest(connection)
                    return tuple(u if u.query_id in known else replace(u, query_id=0) for u in uses)
        except (psycopg.ProgrammingError, UnicodeError):  # it was dropped, or is forbidden
            self.schema = self.purges = None
        return ()

    def _costliest(self, connection: Connection) -> tuple[StatementUse, ...]:
        counts = {row[0]: row[1:] for row in connection.execute(_COUNTS.format(self.schema))}
        (then, before), self._before = self._before, (time.monotonic(), counts)
        seconds = round(self._before[0] - then, 2)
        if seconds > _STALE_SECONDS:
            return ()
        uses = (
            StatementUse(number, seconds, calls - before[number][0], spent - before[number][1])
            for number, (calls, spent) in counts.items()
            if number in before and calls > before[number][0] and spent > before[number][1]
        )
        return tuple(sorted(uses, key=lambda use: -use.run_seconds)[:MAX_STATEMENTS])
