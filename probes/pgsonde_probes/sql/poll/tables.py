"""Which tables are scanned, read from disk or filled with dead rows. It locks none of them."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import psycopg

from ...errors import PgsondeError
from ...rate_limiter import RateLimiter
from ...recording.model import TableUse
from ...server.remote import Peer
from ..client.connect import Connection, connect

__all__ = ["TableWatch"]

_LISTED = 3
_LONGEST_PERIOD = 30.0
_AFTER_A_REFUSAL = 3600.0  # each leaves a line in the server's log
_MUCH_WORSE = 4
_MOST_DATABASES = 4

# A visit would keep CREATE DATABASE from using a template.
_BUSIEST = """SELECT d.datname::text, d.datname = current_database()
FROM pg_stat_get_activity(NULL) a JOIN pg_database d ON d.oid = a.datid
WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND datallowconn
    AND has_database_privilege(d.oid, 'connect')
    AND (NOT datistemplate OR d.datname = current_database())
    AND (state = 'active' OR state_change > clock_timestamp() - interval '1s')
GROUP BY d.datname ORDER BY count(*) FILTER (WHERE state = 'active') DESC, count(*) DESC LIMIT 1
"""

_TABLES = """SELECT coalesce(json_object_agg(oid::regclass::text, json_build_array(
    pg_stat_get_numscans(oid), pg_stat_get_tuples_returned(oid),
    (SELECT sum(pg_stat_get_blocks_fetched(part) - pg_stat_get_blocks_hit(part))
        FROM (SELECT c.oid
            UNION ALL SELECT indexrelid FROM pg_index WHERE indrelid = c.oid) p(part)),
    pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid),
    greatest(pg_stat_get_live_tuples(oid), reltuples::int8),
    pg_stat_get_dead_tuples(oid))), '{}')::text
FROM (SELECT oid, reltuples FROM pg_class WHERE relkind IN ('r', 'm') AND relpersistence <> 't'
    ORDER BY relpages DESC LIMIT 5000) c
WHERE pg_stat_get_blocks_fetched(oid) > 0
"""

_Counts = Mapping[str, list[int]]


def _counts(connection: Connection) -> _Counts:
    """Return nothing if the server refuses one of the counters."""
    tables = connection.read_json(_TABLES)
    return {name: counts for name, counts in tables.items() if None not in counts}


def _busiest(database: str, seconds: float, before: _Counts, now: _Counts) -> tuple[TableUse, ...]:
    uses = []
    for name, counts in now.items():
        if (earlier := before.get(name)) and earlier != counts:
            scans, rows, blocks, changed = (max(0, counts[n] - earlier[n]) for n in range(4))
            use = TableUse(name, database, round(seconds, 2), scans, rows, blocks, changed)
            uses.append(replace(use, live_rows=counts[4], dead_rows=counts[5]))
    listed = (
        use
        for figure in ("rows_scanned", "blocks_read", "dead_rows")
        for use in sorted(uses, key=lambda use: -getattr(use, figure))[:_LISTED]
        if getattr(use, figure)
    )
    return tuple(dict.fromkeys(listed))


class TableWatch:
    """Looks at the busiest database each second at first, and ever more seldom while that lasts."""

    def __init__(self, server: Peer, conninfo: str) -> None:
        self._server, self._conninfo = server, conninfo
        self._pace, self._looked_at = RateLimiter(), -math.inf
        self._began, self._wanted_at = 0.0, -math.inf
        self._reasons: dict[str, float] = {}
        self._before: dict[str, tuple[float, _Counts]] = {}
        self._last: tuple[TableUse, ...] = ()
        self._refused: dict[bytes, float] = {}

    def take(self, connection: Connection, reasons: Mapping[str, float]) -> tuple[TableUse, ...]:
        """`reasons` has how strong each is. A new or much stronger one begins the looks anew."""
        now = time.monotonic()
        if now - self._wanted_at > _LONGEST_PERIOD:
            self._reasons, self._before, self._last = {}, {}, ()
        if not reasons:
            return self._last
        self._wanted_at = now
        if any(level > _MUCH_WORSE * self._reasons.get(why, 0) for why, level in reasons.items()):
            self._began = now
            self._reasons |= reasons
        period = min(_LONGEST_PERIOD, (now - self._began) / 3)
        if self._pace.is_due and now - self._looked_at >= period:
            self._looked_at = now
            with self._pace.turn(1.0, 0.02 if self._last else 0.1, 2 * connection.round_trip):
                self._look(connection)
        return self._last

    def _look(self, connection: Connection) -> None:
        if not (place := next(iter(connection.read(_BUSIEST)), None)):
            return
        database = connection.text(place[0])
        counts = _counts(connection) if place[1] else self._visit(place[0])
        now, before = time.monotonic(), self._before.pop(database, None)
        if before and now - before[0] <= 2 * _LONGEST_PERIOD:
            self._last = _busiest(database, now - before[0], before[1], counts) or self._last
        self._before = dict([*self._before.items(), (database, (now, counts))][-_MOST_DATABASES:])

    def _visit(self, database: bytes) -> _Counts:
        if time.monotonic() < self._refused.get(database, 0):
            return {}
        with (
            suppress(PgsondeError, psycopg.Error, UnicodeError),
            connect(self._server, self._conninfo, database.decode()) as other,
        ):
            return _counts(other)
        recent = list(self._refused.items())[-_MOST_DATABASES:]
        self._refused = dict(recent) | {database: time.monotonic() + _AFTER_A_REFUSAL}
        return {}
