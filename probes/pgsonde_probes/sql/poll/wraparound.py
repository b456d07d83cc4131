"""Finds the databases whose XIDs or multixacts are close to wraparound, and what keeps them so."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psycopg
from msgspec import convert

from ...errors import PgsondeError
from ...recording.model import OldTable, Wraparound
from ...server.remote import Peer
from ..client.connect import Connection, connect

__all__ = ["WraparoundWatch"]

_HEALTHY_PERIOD, _OVERDUE_PERIOD = 30.0, 2.0
_TABLE_PERIOD = 60.0
_AFTER_A_REFUSAL = 3600.0  # each refused login leaves a line in the server's log
_LISTED = 5

# Autovacuum starts to freeze at its max_age, so a healthy database gets somewhat older than that.
# 1.6 billion is the default vacuum_failsafe_age. The server itself ignores a database whose DROP
# was interrupted (datconnlimit = -2). A visit would keep CREATE DATABASE from using a template.
_OVERDUE = f"""WITH ages AS (
    SELECT counter, age, datname, d.oid, datallowconn, datistemplate,
           least(1600000000, greatest(400000000, 2 * current_setting(setting)::int8)) AS overdue_age
    FROM pg_database d, LATERAL (VALUES
        ('XID', age(datfrozenxid), 'autovacuum_freeze_max_age'),
        ('multixact', mxid_age(datminmxid), 'autovacuum_multixact_freeze_max_age')
    ) c(counter, age, setting) WHERE datconnlimit <> -2
) SELECT coalesce(json_agg(o), '[]')::text FROM (
    SELECT DISTINCT ON (counter) counter, age, overdue_age, oid, datname AS database,
           count(*) OVER same AS database_count,
           (array_agg(datname) OVER same)[2:{_LISTED + 1}] AS other_databases,
           datallowconn AS allows_connections, datname = current_database() AS is_current,
           datallowconn AND NOT datistemplate AND has_database_privilege(oid, 'connect')
               AS may_visit
    FROM ages WHERE age >= overdue_age
    WINDOW same AS (PARTITION BY counter ORDER BY age DESC, datallowconn DESC, datistemplate, oid
        ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
    ORDER BY counter, age DESC, datallowconn DESC, datistemplate, oid) o"""

_OBSTACLES = """SELECT json_build_object(
    'slot', (SELECT json_build_object('name', slot_name, 'is_active', active,
            'age', greatest(age(xmin), age(catalog_xmin)))
        FROM pg_get_replication_slots() WHERE coalesce(xmin, catalog_xmin) IS NOT NULL
        ORDER BY greatest(age(xmin), age(catalog_xmin)) DESC LIMIT 1),
    'vacuums', (SELECT coalesce(json_agg(v), '[]') FROM (
        SELECT pid, relid::int8 AS relation, phase, heap_blks_scanned AS scanned_blocks,
               heap_blks_total AS total_blocks, backend_type = 'autovacuum worker' AS is_automatic,
               wait_event IS NOT DISTINCT FROM 'VacuumDelay' AS is_throttled
        FROM pg_stat_progress_vacuum p JOIN pg_stat_get_activity(NULL) USING (pid)
        WHERE p.datid = %s::oid AND relid IS NOT NULL AND backend_type IS NOT NULL LIMIT 10) v)
)::text"""

# It reads pg_class alone, and so locks no table. Among equals, the largest takes the longest.
_OLDEST_TABLE = """SELECT to_json(t)::text FROM (
    SELECT oid::int8, oid::regclass::text AS name, {age} AS age,
           relpersistence = 't' AS is_temporary, count(*) OVER () AS overdue_count
    FROM pg_class WHERE relkind IN ('r', 'm', 't') AND {counter} <> '0' AND {age} >= %s
    ORDER BY 3 DESC, relpages DESC LIMIT 1) t"""
_TABLE_QUERIES = {
    "XID": _OLDEST_TABLE.format(counter="relfrozenxid", age="age(relfrozenxid)"),
    "multixact": _OLDEST_TABLE.format(counter="relminmxid", age="mxid_age(relminmxid)"),
}


class WraparoundWatch:
    """Reads the ages of all databases twice a minute, and more often while one is overdue."""

    def __init__(self, server: Peer, conninfo: str) -> None:
        self._server, self._conninfo = server, conninfo
        self._due = -math.inf
        self._last: tuple[Wraparound, ...] | None = None
        self._tables: dict[str, tuple[str, float, OldTable | None]] = {}
        """By counter: the database whose oldest table was read, when that is due again, and it."""

    def take(self, connection: Connection) -> tuple[Wraparound, ...] | None:
        """Return the last result until another is due. None means that the ages are not known."""
        if time.monotonic() >= self._due:
            self._due, self._last = time.monotonic() + _HEALTHY_PERIOD, None
            rows = connection.read_json(_OVERDUE)
            if "pg_database" not in connection.refusals.reasons:
                self._last = tuple(self._explain(connection, row) for row in rows)
            if rows:
                self._due = time.monotonic() + _OVERDUE_PERIOD
        return self._last

    def _explain(self, connection: Connection, row: dict[str, Any]) -> Wraparound:
        with suppress(psycopg.errors.QueryCanceled, psycopg.errors.LockNotAvailable):
            row |= connection.read_json(_OBSTACLES, [row["oid"]])
        database, due, table = self._tables.get(row["counter"], ("", 0.0, None))
        if database != row["database"] or time.monotonic() >= due:
            pause = _TABLE_PERIOD
            try:
                table = self._oldest_table(connection, row)
            except (PgsondeError, psycopg.Error, UnicodeError):
                table, pause = None, _TABLE_PERIOD if row["is_current"] else _AFTER_A_REFUSAL
            self._tables[row["counter"]] = row["database"], time.monotonic() + pause, table
        return replace(convert(row, Wraparound), table=table)

    def _oldest_table(self, connection: Connection, row: dict[str, Any]) -> OldTable | None:
        query, least = _TABLE_QUERIES[row["counter"]], [row["overdue_age"]]
        found = None
        if row["is_current"]:
            found = connection.read_json(query, least)
        elif row["may_visit"]:
            with connect(self._server, self._conninfo, row["database"]) as other:
                found = other.read_json(query, least)
        return convert(found, OldTable) if found else None
