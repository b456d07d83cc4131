"""The query that finds who waits for whose lock, and describes those sessions."""

from .state import sessions

__all__ = ["LOCKS"]

# For each lock mode, an X under each mode that it conflicts with, in the same order.
_CONFLICTS = {
    "AccessShareLock": ".......X",
    "RowShareLock": "......XX",
    "RowExclusiveLock": "....XXXX",
    "ShareUpdateExclusiveLock": "...XXXXX",
    "ShareLock": "..XX.XXX",
    "ShareRowExclusiveLock": "..XXXXXX",
    "ExclusiveLock": ".XXXXXXX",
    "AccessExclusiveLock": "XXXXXXXX",
}
_CONFLICTING = ", ".join(
    f"('{wanted}', '{held}')"
    for wanted, marks in _CONFLICTS.items()
    for held, mark in zip(_CONFLICTS, marks, strict=True)
    if mark == "X"
)
_TAG = "(locktype, database, relation, page, tuple, transactionid, classid, objid, objsubid)::text"

# A session that waits for a row's owner holds a lock on that tuple, which gives the table.
#
# pg_blocking_pids() gives 0 for any prepared transaction, and nothing when asked about the startup
# process, so those holders come from pg_locks. There, a prepared transaction's locks have the
# virtualtransaction of its lock on its own XID.
LOCKS = f"""
WITH {sessions(prepared=True)},
locks AS MATERIALIZED (SELECT * FROM pg_locks), waiting AS MATERIALIZED (
    SELECT *, (pg_blocking_pids(pid))[:10] AS blockers, {_TAG} AS tag
    FROM (SELECT * FROM locks WHERE NOT granted ORDER BY waitstart LIMIT 50) w
), held AS MATERIALIZED (
    SELECT pid, virtualtransaction, mode, {_TAG} AS tag FROM locks
    WHERE granted AND (pid IS NULL
        OR relation IN (SELECT relation FROM waiting WHERE blockers = '{{}}')
        OR objid IN (SELECT objid FROM waiting WHERE locktype = 'advisory'))
        AND {_TAG} IN (SELECT tag FROM waiting)
), prepared AS MATERIALIZED (
    SELECT virtualtransaction, transactionid::text::int8 AS xid FROM locks
    WHERE pid IS NULL AND locktype = 'transactionid'
        AND transactionid IN (SELECT transaction FROM pg_prepared_xacts)
), holders AS MATERIALIZED (
    SELECT w.pid AS waiter, h.pid, h.mode, (SELECT min(xid) FROM prepared p
        WHERE h.pid IS NULL AND p.virtualtransaction = h.virtualtransaction) AS xid
    FROM waiting w, LATERAL (SELECT * FROM held
        WHERE tag = w.tag AND pid IS DISTINCT FROM w.pid
            AND (w.mode, mode) IN (VALUES {_CONFLICTING}) LIMIT 10) h
), blocked AS MATERIALIZED (
    SELECT w.pid, w.blockers, w.locktype AS lock_type, w.mode,
           coalesce(w.database, t.database)::int8 AS database,
           coalesce(w.relation, t.relation)::int8 AS relation, w.transactionid::text::int8 AS xid,
           extract(epoch FROM clock_timestamp() - w.waitstart)::float8 AS seconds,
           CASE WHEN w.locktype <> 'advisory' THEN '{{}}'
                WHEN w.objsubid = 1 THEN ARRAY[(w.classid::int8 << 32) | w.objid::int8]
                ELSE ARRAY[w.classid::int4, w.objid::int4]::int8[] END AS advisory_key,
           (SELECT coalesce(json_agg(h), '[]') FROM holders h WHERE waiter = w.pid) AS holders
    FROM waiting w
    LEFT JOIN (SELECT DISTINCT ON (pid) * FROM locks WHERE locktype = 'tuple' AND granted) t
        ON t.pid = w.pid AND w.locktype = 'transactionid'
), named AS MATERIALIZED (
    SELECT unnest(blockers || pid) AS pid FROM blocked UNION SELECT pid FROM holders
)
SELECT json_build_object(
    'locks', (SELECT count(*) FROM locks),
    'blocked', (SELECT coalesce(json_agg(blocked), '[]') FROM blocked),
    'involved', (SELECT coalesce(json_agg(sessions), '[]') FROM sessions
        WHERE pid IN (SELECT pid FROM named)
            OR pid IN (SELECT leader_pid FROM activity WHERE pid IN (SELECT pid FROM named))
            OR gid IS NOT NULL AND xid IN (SELECT xid FROM holders))
)::text
"""
