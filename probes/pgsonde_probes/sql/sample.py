"""The statements that ask the server what it knows. They take no XID and hold no snapshot."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..recording.caches import ALL_CACHES, cache_named
from ..recording.codec import decode
from ..recording.readings import Totals
from ..recording.resizes import IN_USE
from ..recording.samples import MAX_BUSY, Sample, Setting
from ..recording.versions import version
from ..server.layout import Session
from .connect import Connection
from .literals import query_text
from .locks import LOCKS, SESSIONS
from .replication import ARCHIVER, IS_BEHIND, REPLICATION, archiver

__all__ = ["SLRU_NAME", "Sampler", "describe_session"]

_SETTINGS = [
    *(cache.setting for cache in ALL_CACHES.values()),
    "allow_alter_system",
    "autovacuum_multixact_freeze_max_age",
    "block_size",
    "checkpoint_completion_target",
    "csn_cache_size",
    "csn_summary_size",
    "debug_io_direct",
    "effective_cache_size",
    "hot_standby_feedback",
    "logical_decoding_work_mem",
    "max_connections",
    "max_locks_per_transaction",
    "max_notify_queue_pages",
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
# pg_stat_slru has no row for pg_csnlog, and counts it with extensions' SLRUs.
SLRU_NAME = """CASE WHEN name = 'other' AND pg_is_in_recovery()
    AND current_setting('csnlog_buffers', true) IS NOT NULL THEN 'csnlog' ELSE name END"""
_LOCKS_READ_A_SECOND = 2000  # pg_locks holds up the lock manager while it is copied
_OVERRIDES_PERIOD = 60.0  # there may be a row for each of many roles

# Before 17 the NOTIFY queue has a fixed limit.
_STATE = f"""
WITH {SESSIONS}, queue AS MATERIALIZED (
    SELECT CASE WHEN NOT pg_is_in_recovery() THEN round(pg_notification_queue_usage()
        * coalesce(current_setting('max_notify_queue_pages', true)::int8, 1048575))::int8
        END AS pages
), wal AS MATERIALIZED (
    SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
        ELSE pg_current_wal_lsn() END AS newest
), slots AS MATERIALIZED (SELECT * FROM pg_replication_slots, wal)
SELECT json_build_object(
    'in_recovery', pg_is_in_recovery(),
    'snapshot_xmin', pg_snapshot_xmin(pg_current_snapshot())::text::int8 & 4294967295,
    'snapshot_xmax', pg_snapshot_xmax(pg_current_snapshot())::text::int8,
    'next_xid', age('3'::xid)::int8 + 3,
    'next_multixact', (mxid_age('1'::xid)::int8 + 1) & 4294967295,
    'checkpoint_member_offset',
        CASE WHEN has_function_privilege('pg_control_checkpoint()', 'execute')
        THEN (SELECT next_multi_offset::text::int8 FROM pg_control_checkpoint()) END,
    'active_sessions', (SELECT count(backend_xmin) FROM activity),
    'long_lock_waits', EXISTS (SELECT FROM activity WHERE wait_event_type = 'Lock'
        AND coalesce(clock_timestamp() - query_start > '100ms', true)),
    'replay_waits', EXISTS (SELECT FROM activity WHERE backend_type = 'startup'
        AND wait_event_type IN ('Lock', 'IPC', 'BufferPin', 'Buffer')),
    'slrus', (SELECT json_object_agg({SLRU_NAME}, json_build_object('zeroed', blks_zeroed,
        'hits', blks_hit, 'reads', blks_read, 'writes', blks_written)) FROM pg_stat_slru),
    'oldest', (SELECT coalesce(json_agg(t ORDER BY xid_age DESC NULLS LAST, xmin_age DESC), '[]')
        FROM ((SELECT * FROM sessions WHERE xid_age IS NOT NULL ORDER BY xid_age DESC LIMIT 5)
              UNION
              (SELECT * FROM sessions WHERE xmin_age IS NOT NULL ORDER BY xmin_age DESC LIMIT 3)
              UNION
              SELECT * FROM sessions WHERE xid = ANY (%s::int8[])
        ) t),
    'slots', (SELECT coalesce(json_agg(s), '[]') FROM (
        SELECT slot_name AS name, plugin, database, active_pid AS pid,
               (newest - confirmed_flush_lsn)::int8 AS lag_bytes,
               (newest - restart_lsn)::int8 AS retained_bytes,
               spill_bytes, stream_bytes, total_bytes
        FROM slots LEFT JOIN pg_stat_replication_slots USING (slot_name)
        WHERE slot_type = 'logical' ORDER BY lag_bytes DESC LIMIT 100) s),
    'slot_is_behind', EXISTS (SELECT FROM slots WHERE {IS_BEHIND}),
    'sync_waits', (SELECT json_build_object('count', count(*), 'seconds',
            coalesce(extract(epoch FROM clock_timestamp() - min(query_start))::float8, 0))
        FROM activity WHERE wait_event = 'SyncRep' HAVING count(*) > 0),
    'clients', (SELECT count(*) + 1 FROM activity
        WHERE coalesce(backend_type = 'client backend', datid <> 0 AND usesysid <> 0)),
    'totals', (SELECT json_build_array(sum(xact_commit), sum(xact_rollback), sum(blks_read),
            sum(blks_hit), sum(tup_returned), sum(tup_updated + tup_deleted), sum(temp_files),
            sum(temp_bytes), sum(deadlocks), sum(sessions),
            (SELECT coalesce(newest - '0/0', 0) FROM wal),
            (SELECT wal_buffers_full FROM pg_stat_wal), (WAL_SYNCS),
            (SELECT wal_fpi FROM pg_stat_wal), (CHECKPOINTS)) FROM pg_stat_database),
    'subscription_errors', (SUBSCRIPTION_ERRORS),
    'archiver', CASE WHEN current_setting('archive_mode') <> 'off' THEN ({ARCHIVER}) END,
    'notify_queue_pages', (SELECT pages FROM queue),
    'longest_open', (SELECT coalesce(json_agg(t), '[]') FROM (
        SELECT * FROM sessions
        WHERE (SELECT pages FROM queue) >= 16 AND backend_type = 'client backend' AND seconds >= 1
        ORDER BY xact_start LIMIT 20) t),
    'busy', CASE WHEN pg_has_role('pg_read_all_stats', 'usage')
            AND current_setting('track_activities')::bool THEN (
        SELECT coalesce(json_agg(json_build_array(pid, round(seconds, 2))), '[]') FROM (
            SELECT pid, extract(epoch FROM clock_timestamp()
                - least(xact_start, query_start)) AS seconds
            FROM activity WHERE state <> 'idle' AND least(xact_start, query_start)
                < clock_timestamp() - interval '1s'
            ORDER BY 2 DESC LIMIT {MAX_BUSY}) b) END,
    'reloaded_at', concat(pg_conf_load_time(), current_setting('{IN_USE}', true))
)::text
"""

_WAL_SYNCS = {
    False: "SELECT wal_sync FROM pg_stat_wal",
    True: "SELECT coalesce(sum(fsyncs), 0) FROM pg_stat_io WHERE object = 'wal'",
}

_CHECKPOINTS = {
    False: "SELECT pg_stat_get_bgwriter_requested_checkpoints()",
    True: "SELECT pg_stat_get_checkpointer_num_requested()",
}

_SUBSCRIPTION_ERRORS = {
    False: "'[]'::json",
    True: """SELECT coalesce(json_agg(errors), '[]') FROM (
        SELECT json_build_array(subname, apply_error_count, SYNC_ERRORS) AS errors
        FROM pg_stat_subscription_stats
        WHERE apply_error_count + SYNC_ERRORS > 0 LIMIT 50) s""",
}

_SYNC_ERRORS = {False: "sync_error_count", True: "sync_table_error_count + sync_seq_error_count"}

# With those that the configuration sets, for a history to list their changes. Not those of the
# type string, which can hold a password.
_CONFIGURATION = f"""
SELECT json_object_agg(name, json_build_object('value', setting, 'source', source,
    'pending_restart', pending_restart, 'file', sourcefile, 'shown', current_setting(name)))::text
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
            IN ('csn_cache_size', 'logical_decoding_work_mem', 'temp_buffers', 'work_mem')
        ORDER BY setrole, setdatabase LIMIT 200) o
    GROUP BY name) s
"""


def _fetch(connection: Connection, query: str, *values: object) -> dict[str, Any]:
    ((text,),) = connection.execute(query, values or None).fetchall()
    return dict(json.loads(text.decode(errors="replace")))


def _settings(connection: Connection) -> dict[str, Setting]:
    overrides = _fetch(connection, _OVERRIDES)
    return {
        name: decode(Setting, fields | {"overrides": overrides.get(name, ())})
        for name, fields in _fetch(connection, _CONFIGURATION).items()
    }


def describe_session(connection: Connection) -> Session:
    """Asks the server about this connection's own backend."""
    query = """SELECT to_json(s)::text FROM (
        SELECT pid, datid::int8 AS database, usesysid::int8 AS role,
               application_name AS application,
               (mxid_age('1'::xid)::int8 + 1) & 4294967295 AS next_multixact,
               current_setting('track_activities')::bool AS tracks_activities,
               pg_has_role('pg_read_all_stats', 'usage') AS sees_all
        FROM pg_stat_get_activity(pg_backend_pid())) s"""
    return decode(Session, _fetch(connection, query))


class Sampler:
    """Takes samples, and keeps the costlier statements to their own, slower pace."""

    def __init__(self, keep_literals: bool = False) -> None:
        self.watched_xids: Sequence[int] = ()
        """Transactions to describe, however young they are."""
        self._keep_literals = keep_literals
        self._locks_due = self._overrides_due = 0.0
        self._settings: Mapping[str, Setting] = {}
        self._reloaded_at: str | None = None

    def take(self, connection: Connection, time_ns: int) -> Sample:
        known = version(connection.info.server_version // 10000)
        state = _STATE.replace("WAL_SYNCS", _WAL_SYNCS[known.counts_wal_syncs_as_io])
        state = state.replace("CHECKPOINTS", _CHECKPOINTS[known.has_checkpointer_view])
        errors = _SUBSCRIPTION_ERRORS[known.counts_subscription_errors]
        errors = errors.replace("SYNC_ERRORS", _SYNC_ERRORS[known.synchronises_sequences])
        state = state.replace("SUBSCRIPTION_ERRORS", errors)
        fields = _fetch(connection, state, list(self.watched_xids))
        totals = Totals(*fields.pop("totals"))
        archiving = archiver(fields.pop("archiver"), totals.wal_bytes)
        if fields["sync_waits"] or fields["slot_is_behind"] or fields["replay_waits"]:
            fields |= _fetch(connection, REPLICATION)
            fields["standbys"] = fields["standbys"] if fields["sync_waits"] else None
        began = time.monotonic()
        if fields["long_lock_waits"] and began >= self._locks_due:
            self._locks_due = began + 60  # stands if the statement times out
            fields |= _fetch(connection, LOCKS)
            self._locks_due = began + min(60, fields["locks"] / _LOCKS_READ_A_SECOND)
        for waiter in fields.get("blocked", []):
            holding = [holder["pid"] or 0 for holder in waiter["holders"]]
            waiter["blockers"] = waiter["blockers"] or list(dict.fromkeys(holding))
        if began >= self._overrides_due or fields["reloaded_at"] != self._reloaded_at:
            self._overrides_due = began + _OVERRIDES_PERIOD
            self._settings, self._reloaded_at = _settings(connection), fields["reloaded_at"]

        # The snapshot's xmax has the epoch, but lags the next XID by those still running.
        xmax = fields["snapshot_xmax"]
        fields["next_xid"] = xmax + (fields["next_xid"] - xmax + 2**31) % 2**32 - 2**31
        rows = fields["slrus"].items()
        fields["slrus"] = {cache.name: row for name, row in rows if (cache := cache_named(name))}
        for session in fields["oldest"] + fields["longest_open"] + fields.get("involved", []):
            if text := (session["query"] or "")[:1023]:
                session["query"] = query_text(text, self._keep_literals)
        sample = decode(Sample, fields | {"time_ns": time_ns, "settings": {}})
        return replace(sample, settings=self._settings, totals=totals, archiver=archiving)
