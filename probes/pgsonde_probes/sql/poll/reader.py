"""The statements that ask the server what it knows. They take no XID and hold no snapshot."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import convert

from ...recording.model import (
    ALL_CACHES,
    AURORA_SETTINGS,
    IN_USE,
    Poll,
    Setting,
    Totals,
    cache_named,
)
from ...server.layout import Session
from ..client.connect import Connection
from ..text.literals import query_text
from .locks import LOCKS
from .replicas import ReplicaWatch
from .replication import REPLICATION, archiver
from .state import state

__all__ = ["PollReader", "describe_session"]

_SETTINGS = [
    *(cache.setting for cache in ALL_CACHES.values()),
    *AURORA_SETTINGS.values(),
    "allow_alter_system",
    "autovacuum_multixact_freeze_max_age",
    "block_size",
    "checkpoint_completion_target",
    "csn_cache_size",
    "csn_summary_size",
    "debug_io_direct",
    "effective_cache_size",
    "hash_mem_multiplier",
    "hot_standby_feedback",
    "logical_decoding_work_mem",
    "max_connections",
    "max_locks_per_transaction",
    "max_notify_queue_pages",
    "max_parallel_workers",
    "max_slru_buffers",
    "max_standby_streaming_delay",
    "max_wal_size",
    "pg_stat_statements.max",
    "reserved_connections",
    "server_version",
    "shared_buffers",
    "slru_autosize",
    IN_USE,
    "superuser_reserved_connections",
    "synchronous_commit",
    "synchronous_standby_names",
    "temp_buffers",
    "track_commit_timestamp",
    "wal_buffers",
    "wal_writer_delay",
    "work_mem",
]
_LOCKS_READ_A_SECOND = 2000  # pg_locks holds up the lock manager while it is copied
_SPARING_LOCKS_A_SECOND, _LONGEST_SPARING_SECONDS = 50, 15
_OVERRIDES_PERIOD = 60.0  # there may be a row for each of many roles

# With those that the configuration sets, for a history to list their changes. Not those of the
# type string, which can hold a password.
_CONFIGURATION = f"""
SELECT json_object_agg(name, json_build_object('value', setting, 'source', source,
    'pending_restart', pending_restart, 'file', sourcefile, 'shown', current_setting(name),
    'is_default', setting IS NOT DISTINCT FROM boot_val))::text
FROM pg_settings WHERE name IN ({", ".join(f"'{name}'" for name in _SETTINGS)})
    OR vartype <> 'string' AND source IN ('configuration file', 'command line')
"""

# Of the settings that pgsonde advises on, these can differ from one session to the next.
_OVERRIDES = """
SELECT coalesce(json_object_agg(name, overrides), '{}')::text FROM (
    SELECT name, json_agg(o) AS overrides FROM (
        SELECT split_part(entry, '=', 1) AS name, split_part(entry, '=', 2) AS value,
               CASE WHEN setrole <> 0 THEN pg_get_userbyid(setrole) END AS role,
               (SELECT datname FROM pg_database WHERE oid = setdatabase) AS database
        FROM pg_db_role_setting, unnest(setconfig) AS entry
        WHERE split_part(entry, '=', 1)
            IN ('csn_cache_size', 'hash_mem_multiplier',
                'logical_decoding_work_mem', 'temp_buffers', 'work_mem')
        ORDER BY setrole, setdatabase LIMIT 200) o
    GROUP BY name) s
"""


def _settings(connection: Connection) -> dict[str, Setting]:
    overrides = connection.read_json(_OVERRIDES)
    return {
        name: convert(fields | {"overrides": overrides.get(name, ())}, Setting)
        for name, fields in connection.read_json(_CONFIGURATION).items()
    }


def describe_session(connection: Connection) -> Session:
    """Asks the server about this connection's own backend."""
    query = """SELECT to_json(s)::text FROM (
        SELECT pg_backend_pid() AS pid, coalesce(datid, 0)::int8 AS database,
               coalesce(usesysid, 0)::int8 AS role, coalesce(application_name, '') AS application,
               (mxid_age('1'::xid)::int8 + 1) & 4294967295 AS next_multixact,
               current_setting('track_activities')::bool AS tracks_activities,
               pg_has_role('pg_read_all_stats', 'usage') AS sees_all
        FROM (SELECT) one LEFT JOIN pg_stat_get_activity(pg_backend_pid()) ON true) s"""
    return convert(connection.read_json(query), Session)


class PollReader:
    """Takes samples, and keeps the costlier statements to their own, slower pace."""

    def __init__(self, keep_literals: bool = False, sparing: bool = False) -> None:
        """If `sparing`, the locks are seldom read while they are many and change hands quickly."""
        self.watched_xids: Sequence[int] = ()
        """Transactions to describe, however young they are."""
        self._keep_literals, self._sparing = keep_literals, sparing
        self._locks_due = self._brief_locks_due = self._overrides_due = 0.0
        self._settings: Mapping[str, Setting] = {}
        self._reloaded_at: str | None = None
        self._parts: frozenset[str] = frozenset()
        self._replicas, self._last_xid = ReplicaWatch(), 0

    def _state(self, connection: Connection) -> dict[str, Any]:
        """With the parts that the last poll needed; and once more, if this one needs others."""
        major, parts = connection.info.server_version // 10000, self._parts
        self._parts = frozenset()  # stands if the statement fails, as it may for one of them
        while True:
            fields: dict[str, Any] = connection.read_json(
                state(major, parts), [list(self.watched_xids)]
            )
            self._parts = frozenset(name for name, needed in fields["needs"].items() if needed)
            if self._parts <= parts:
                break
            parts |= self._parts
        fields["sees_all"] &= "pg_stat_get_activity" not in connection.refused
        for name in ("busy", "idle_transactions"):
            fields[name] = fields.get(name, ()) if fields["sees_all"] else None
        return {"checkpoint_member_offset": None} | fields

    def _locks(self, connection: Connection, stalls: bool) -> dict[str, Any]:
        began, is_brief = time.monotonic(), self._sparing and not stalls
        if began < self._locks_due or (is_brief and began < self._brief_locks_due):
            return {}
        self._locks_due = began + 60  # stands if the statement times out
        fields: dict[str, Any] = connection.read_json(LOCKS)
        self._locks_due = began + min(60, fields["locks"] / _LOCKS_READ_A_SECOND)
        rest = fields["locks"] / _SPARING_LOCKS_A_SECOND
        self._brief_locks_due = began + min(_LONGEST_SPARING_SECONDS, rest)
        return fields

    def _add_replication(self, connection: Connection, fields: dict[str, Any]) -> None:
        needed = fields.get("sync_waits") or fields.get("slot_is_behind") or fields["replay_waits"]
        if needed and connection.may_try("replication"):
            with connection.optional("replication"):
                fields |= connection.read_json(REPLICATION)
                listed = "pg_stat_get_wal_senders" not in connection.refused
                fields["standbys"] = (
                    fields["standbys"] if listed and fields.get("sync_waits") else None
                )

    def _next_xid(self, low_bits: int, snapshot_xmax: int | None) -> int:
        """The snapshot's xmax has the epoch, but lags the next XID by those still running."""
        near = snapshot_xmax or self._last_xid or low_bits
        self._last_xid = near + (low_bits - near + 2**31) % 2**32 - 2**31
        return self._last_xid

    def take(self, connection: Connection, time_ns: int) -> Poll:
        connection.refusals.retry()
        fields = self._state(connection)
        totals, began = Totals(*fields.pop("totals")), time.monotonic()
        archiving = archiver(fields.pop("archiver", None), totals.wal_bytes)
        replicas = self._replicas.take(fields, totals.wal_bytes, connection.refused, began)
        self._add_replication(connection, fields)
        if fields["long_lock_waits"]:
            with connection.optional("lock chains"):
                fields |= self._locks(connection, fields["stalls"])
        for waiter in fields.get("blocked", []):
            holding = [holder["pid"] or 0 for holder in waiter["holders"]]
            waiter["blockers"] = waiter["blockers"] or list(dict.fromkeys(holding))
        if began >= self._overrides_due or fields["reloaded_at"] != self._reloaded_at:
            self._settings, self._reloaded_at = _settings(connection), fields["reloaded_at"]
            self._overrides_due = began + _OVERRIDES_PERIOD

        fields["next_xid"] = self._next_xid(fields["next_xid"], fields["snapshot_xmax"])
        rows = (fields["slrus"] or {}).items()
        fields["slrus"] = {cache.name: row for name, row in rows if (cache := cache_named(name))}
        described = fields["oldest"] + fields.get("longest_open", []) + fields.get("involved", [])
        described += [
            each for group in fields["idle_transactions"] or () for each in group["sessions"]
        ]
        for session in described:
            if text := (session["query"] or "")[:1023]:
                session["query"] = query_text(text, self._keep_literals)
        sample = convert(fields | {"time_ns": time_ns, "settings": {}}, Poll)
        return replace(
            sample,
            settings=self._settings,
            totals=totals,
            archiver=archiving,
            replicas=replicas,
            refused=tuple(sorted(connection.refused)),
        )
