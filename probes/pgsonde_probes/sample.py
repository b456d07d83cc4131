"""The one statement that asks the server what it knows. It takes no XID and holds no snapshot."""

import json

from .connect import Connection
from .recording.caches import CACHES, cache_named
from .recording.codec import decode
from .recording.types import Sample

__all__ = ["sees_all_sessions", "take_sample"]

_SETTINGS = [
    *(cache.setting for cache in CACHES.values()),
    "autovacuum_multixact_freeze_max_age",
    "block_size",
    "hot_standby_feedback",
    "max_connections",
    "server_version",
    "shared_buffers",
    "track_commit_timestamp",
]

# age() and mxid_age() read the next XID and multixact without using one up.
_QUERY = f"""
WITH sessions AS MATERIALIZED (
    SELECT pid, NULL AS gid, age(backend_xid) AS xid_age, age(backend_xmin) AS xmin_age,
           extract(epoch FROM clock_timestamp() - xact_start)::float8 AS seconds, state,
           datname AS database, usename AS role, application_name AS application, backend_type
    FROM pg_stat_activity WHERE pid <> pg_backend_pid()
    UNION ALL
    SELECT NULL, gid, age(transaction), NULL,
           extract(epoch FROM clock_timestamp() - prepared)::float8, 'prepared',
           database, owner, NULL, NULL
    FROM pg_prepared_xacts
)
SELECT json_build_object(
    'in_recovery', pg_is_in_recovery(),
    'snapshot_xmax', pg_snapshot_xmax(pg_current_snapshot())::text::int8,
    'next_xid', age('3'::xid)::int8 + 3,
    'next_multixact', (mxid_age('1'::xid)::int8 + 1) & 4294967295,
    'checkpoint_member_offset',
        CASE WHEN has_function_privilege('pg_control_checkpoint()', 'execute')
        THEN (SELECT next_multi_offset::text::int8 FROM pg_control_checkpoint()) END,
    'active_sessions', (SELECT count(*) FROM sessions WHERE xmin_age IS NOT NULL),
    'slrus', (SELECT json_object_agg(name, json_build_object('zeroed', blks_zeroed,
        'hits', blks_hit, 'reads', blks_read, 'writes', blks_written)) FROM pg_stat_slru),
    'oldest', (SELECT coalesce(json_agg(t ORDER BY xid_age DESC NULLS LAST, xmin_age DESC), '[]')
        FROM ((SELECT * FROM sessions WHERE xid_age IS NOT NULL ORDER BY xid_age DESC LIMIT 5)
              UNION
              (SELECT * FROM sessions WHERE xmin_age IS NOT NULL ORDER BY xmin_age DESC LIMIT 3)
        ) t),
    'settings', (SELECT json_object_agg(name, json_build_object('value', setting,
        'source', source, 'pending_restart', pending_restart))
        FROM pg_settings WHERE name IN ({", ".join(f"'{name}'" for name in _SETTINGS)}))
)::text
"""


def take_sample(connection: Connection, time_ns: int) -> Sample:
    ((text,),) = connection.execute(_QUERY).fetchall()
    fields = json.loads(text.decode(errors="replace"))
    # The snapshot's xmax has the epoch, but lags the next XID by those still running.
    xmax = fields["snapshot_xmax"]
    fields["next_xid"] = xmax + (fields["next_xid"] - xmax + 2**31) % 2**32 - 2**31
    fields["slrus"] = {
        cache.name: row for name, row in fields["slrus"].items() if (cache := cache_named(name))
    }
    return decode(Sample, fields | {"time_ns": time_ns})


def sees_all_sessions(connection: Connection) -> bool:
    """Whether pg_stat_activity shows this role the details of other roles' sessions."""
    ((allowed,),) = connection.execute(
        "SELECT pg_has_role('pg_read_all_stats', 'usage')"
    ).fetchall()
    return bool(allowed)
