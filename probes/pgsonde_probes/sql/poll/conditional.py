"""Adds to a poll the closer looks that it calls for. Each is kept to a small share of the time."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from msgspec import convert

from ...rate_limiter import RateLimiter
from ...recording.model import ConnectionGroup, Connections, Poll
from ...server import Server
from ...server.remote import Peer
from ..client.connect import Connection
from .tables import TableWatch
from .wraparound import WraparoundWatch

__all__ = ["ConditionalQueries"]

_MANY_A_SECOND = {"rows_scanned": 500_000, "blocks_hit": 500_000, "blocks_read": 1000}
_MANY_LOGINS = 10  # a second
_OLD_SECONDS, _OLD_XIDS = 2.0, 10
_NEAR_A_LIMIT = 0.9
_LIMITS_PERIOD = 60.0
_MOST_CROWDS = 10

# A superuser is held to neither. A lower limit is there to be reached.
_LIMITS = """SELECT coalesce(json_agg(l), '[]')::text FROM (
    SELECT rolconnlimit AS most, rolname AS role, NULL AS database FROM pg_roles
    WHERE rolconnlimit >= 3 AND NOT rolsuper
    UNION ALL SELECT datconnlimit, NULL, datname FROM pg_database WHERE datconnlimit >= 3
    LIMIT 1000) l"""
_CROWDS = """SELECT coalesce(json_agg(c), '[]')::text FROM (
    SELECT application_name AS application, host(client_addr) AS client, usename AS role,
           datname AS database, state, count(*),
           (array_agg(pid ORDER BY state_change))[:10] AS pids,
           count(*) FILTER (WHERE backend_start > clock_timestamp() - interval '1s') AS new,
           round(extract(epoch FROM min(least(query_start, state_change) - backend_start) FILTER (
               WHERE backend_start > clock_timestamp() - interval '1s' AND state <> 'starting')), 4)
               AS login_seconds
    FROM pg_stat_activity WHERE pid <> pg_backend_pid()
        AND coalesce(backend_type = 'client backend', datid <> 0 AND usesysid <> 0)
    GROUP BY 1, 2, 3, 4, 5 ORDER BY count(*) DESC LIMIT 1000) c"""
_MAY_LIST_FILES = "SELECT has_function_privilege('pg_ls_tmpdir()', 'execute')"
# A file's name starts with pgsql_tmp and its owner's PID.
_TEMP_BYTES = """SELECT max(bytes)::int8 FROM (
    SELECT sum(size) AS bytes FROM pg_ls_tmpdir() GROUP BY split_part(name, '.', 1)) f"""


def _rate(before: Poll | None, sample: Poll, total: str) -> float:
    then, now = (getattr(each and each.totals, total, None) for each in (before, sample))
    if before is None or then is None or now is None:
        return 0.0
    return int(now - then) * 1e9 / max(1, sample.time_ns - before.time_ns)


def _server_limit(sample: Poll) -> int:
    most, *reserved = (
        int(setting.value) if (setting := sample.settings.get(f"{name}_connections")) else 0
        for name in ("max", "superuser_reserved", "reserved")
    )
    return most - sum(reserved)


def _table_reasons(before: Poll | None, sample: Poll) -> Iterator[tuple[str, float]]:
    for total, least in _MANY_A_SECOND.items():
        if (rate := _rate(before, sample, total)) >= least:
            yield total, rate
    ages = [consumer.xmin_age or 0 for consumer in sample.consumers]
    ages += [
        max(each.xmin_age or 0, each.xid_age or 0)
        for each in sample.oldest
        if each.seconds is None or each.seconds >= _OLD_SECONDS
    ]
    if max(ages, default=0) >= _OLD_XIDS and (not before or sample.next_xid > before.next_xid):
        yield "an old snapshot", 1.0


class ConditionalQueries:
    """For one server's polls, in their order."""

    def __init__(self, server: Peer, conninfo: str) -> None:
        self._server, self._tables = server, TableWatch(server, conninfo)
        self._wraparound = WraparoundWatch(server, conninfo)
        self._crowds_pace, self._temp_pace = RateLimiter(), RateLimiter()
        self._limits: list[Connections] = []
        self._limits_at = -math.inf
        self._may_list_files = False
        self._connections: Connections | None = None

    def add(self, connection: Connection, sample: Poll, before: Poll | None) -> Poll:
        """Return the sample with what else it calls for. Each addition may fail by itself."""
        with connection.optional("database ages"):
            sample = replace(sample, wraparound=self._wraparound.take(connection))
        with connection.optional("connection limits"):
            self._read_limits(connection)
            crowds = self._crowds(connection, sample, _rate(before, sample, "logins"))
            sample = replace(sample, connections=crowds)
        with connection.optional("table statistics"):
            reasons = dict(_table_reasons(before, sample))
            sample = replace(sample, tables=self._tables.take(connection, reasons))
        if sample.busy or _rate(before, sample, "temp_bytes") > 0:
            with connection.optional("temporary files"):
                sample = replace(sample, temp_bytes=self._temp_bytes(connection))
        forced = _rate(before, sample, "checkpoints_requested") > 0
        keeps_wal = sample.consumers or sample.archiver or forced
        return replace(sample, wal_free_bytes=self._wal_free_bytes() if keeps_wal else None)

    def _read_limits(self, connection: Connection) -> None:
        if time.monotonic() - self._limits_at >= _LIMITS_PERIOD:
            self._limits_at = time.monotonic()
            self._may_list_files = connection.read(_MAY_LIST_FILES) == [(True,)]
            self._limits = [
                convert(row | {"used": 0, "limit": row["most"], "crowds": ()}, Connections)
                for row in connection.read_json(_LIMITS)
            ]

    def _crowds(self, connection: Connection, sample: Poll, logins: float) -> Connections | None:
        clients, limit = sample.clients or 0, _server_limit(sample)
        smallest = min([limit, *(each.limit for each in self._limits)])
        if clients < _NEAR_A_LIMIT * smallest and logins < _MANY_LOGINS:
            self._connections = None
        elif self._crowds_pace.is_due:
            with self._crowds_pace.turn(round_trip=connection.round_trip):
                crowds = [convert(row, ConnectionGroup) for row in connection.read_json(_CROWDS)]
            own = (_counted(each, crowds) for each in self._limits)
            near = [each for each in own if each.used >= _NEAR_A_LIMIT * each.limit]
            whole = Connections(clients, limit, tuple(crowds))
            worst = min([whole, *near], key=lambda each: each.limit - each.used)
            ranked = sorted(worst.crowds, key=lambda crowd: -crowd.new)[:3]
            listed = dict.fromkeys([*worst.crowds[:_MOST_CROWDS], *ranked])
            telling = worst.used >= _NEAR_A_LIMIT * worst.limit or logins >= _MANY_LOGINS
            self._connections = replace(worst, crowds=tuple(listed)) if telling else None
        return self._connections

    def _temp_bytes(self, connection: Connection) -> int | None:
        if not (self._may_list_files and self._temp_pace.is_due):
            return None
        with self._temp_pace.turn(round_trip=connection.round_trip):
            ((most,),) = connection.read(_TEMP_BYTES)
        return int(most) if most else None

    def _wal_free_bytes(self) -> int | None:
        if not isinstance(self._server, Server):
            return None
        with suppress(OSError):
            disk = os.statvfs(self._server.path(f"{self._server.data_directory}/pg_wal"))
            return disk.f_bavail * disk.f_frsize >> 20 << 20
        return None


def _counted(limit: Connections, crowds: list[ConnectionGroup]) -> Connections:
    """A role's or a database's limit, with those who count against it."""
    own = [
        crowd
        for crowd in crowds
        if (crowd.role == limit.role if limit.role else crowd.database == limit.database)
    ]
    return replace(limit, used=sum(crowd.count for crowd in own), crowds=tuple(own))
