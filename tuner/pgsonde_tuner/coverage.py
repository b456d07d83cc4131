"""Tells which topics a recording has checked for all of its time, and which it has not."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from pgsonde_probes.recording.model import Poll, Recording

from .findings import KINDS, beyond_sql
from .policy import MOST_OF_THE_TIME

__all__ = ["topics", "unanswered_seconds"]

_LONGEST_POLL_PERIOD_NS = 5 * 10**9
_SIZES = "SLRU sizes"
# No mode collects the evidence for these.
_NEVER_CHECKED = (
    *("dead rows and bloat", "failed statements", "free disk space", "plans", "sequences"),
    *("standbys that are not connected", "statements' latency"),
)
# These kinds can show without SQL, but then only some of the time.
_MOSTLY_FROM_SQL = ("connections_exhausted", "data_cache_misses")
_FROM_TOTALS = (
    *("archive_lag", "connections_exhausted", "deadlock", "log_blocked", "memory_growth"),
    *("old_snapshot", "slot_lag", "wal_flush"),
)
_SESSIONS = ("connections_exhausted", "lock_wait", "long_transaction", "old_snapshot", "slot_lag")
# The kinds that lose evidence when a source is refused, or a part of a poll fails, by the start
# of its name.
_LOST_WITH = {
    ("pg_stat_get_activity",): (*_SESSIONS, "notify_queue_stuck"),
    ("pg_stat_activity", "pg_roles", "connection limits"): ("connections_exhausted",),
    ("pg_database",): ("connections_exhausted", "old_snapshot"),
    ("pg_stat_database",): ("connection_churn", "data_cache_misses", "deadlock"),
    ("pg_locks", "pg_blocking_pids", "lock chains"): ("lock_wait", "deadlock"),
    ("pg_prepared_xact",): ("long_transaction", "old_snapshot"),
    ("pg_current_wal_lsn",): ("archive_lag", "slot_lag", "wal_buffers_full"),
    ("pg_last_", "pg_stat_get_wal_senders", "pg_stat_subscription", "replication"): ("slot_lag",),
    ("pg_get_replication_slots", "pg_replication_slots"): ("slot_lag", "decoding_spill"),
    ("pg_stat_replication_slots",): ("decoding_spill",),
    ("pg_stat_archiver",): ("archive_lag",),
    ("pg_stat_get_bgwriter", "pg_stat_get_checkpointer"): ("checkpoint_pressure",),
    ("pg_stat_get_io",): ("wal_flush",),
    ("pg_notification_queue_usage",): ("notify_queue_stuck",),
    ("pg_stat_get_slru",): ("standby_overflow", "multixact_member_growth"),
    ("pg_stat_get_backend_", "overflows"): ("subxact_overflow",),
    ("pg_stat_get_tuples", "pg_stat_get_dead", "pg_stat_get_live"): ("old_snapshot",),
    ("pg_stat_get_blocks", "pg_stat_get_numscans", "table statistics"): ("old_snapshot",),
}


def unanswered_seconds(recording: Recording) -> float:
    """Return for how long polls got no answer after they had been working."""
    if recording.header.only_sql:
        return sum(each.ns for each in recording.intervals if each.shed) / 1e9
    if not recording.intervals:
        return 0.0
    ns, lost_ns = 0, None
    for note in recording.notes:
        if note.kind == "sql_lost" and lost_ns is None:
            lost_ns = note.time_ns
        elif note.kind in ("sql_restored", "server_stopped") and lost_ns is not None:
            ns, lost_ns = ns + note.time_ns - lost_ns, None
    ns += 0 if lost_ns is None else max(0, recording.intervals[-1].end_ns - lost_ns)
    return min(recording.seconds, ns / 1e9)


def _was_polled(recording: Recording) -> bool:
    """A history's sums keep only some of their polls, so there only its notes can tell."""
    if not (recording.polls and recording.intervals):
        return False
    missing = unanswered_seconds(recording)
    if not (recording.is_summed or recording.gaps):
        first, last = recording.intervals[0].start_ns, recording.intervals[-1].end_ns
        times = [first, *(sample.time_ns for sample in recording.polls), last]
        gaps = (b - a for a, b in pairwise(times) if b - a > _LONGEST_POLL_PERIOD_NS)
        missing = max(missing, sum(gaps) / 1e9)
    return missing <= (1 - MOST_OF_THE_TIME) * recording.seconds


def _missed_by_polls(recording: Recording) -> Iterator[str]:
    samples = recording.polls

    def lack(has: Callable[[Poll], object]) -> bool:
        return sum(has(each) is not None for each in samples) < MOST_OF_THE_TIME * len(samples)

    if not _was_polled(recording):
        yield from (kind for kind, about in KINDS.items() if about.needs_sql)
        yield from _MOSTLY_FROM_SQL
    if not any(sample.totals for sample in samples):  # as in an older recording
        yield from _FROM_TOTALS
    if lack(lambda sample: sample.totals and sample.totals.wal_buffers_full):
        yield "wal_buffers_full"
    if lack(lambda sample: sample.wraparound):
        yield "wraparound"
    if lack(lambda sample: sample.replicas):
        yield "replica_lag"
    if lack(lambda sample: sample.idle_transactions):
        yield "idle_in_transaction"
    if any(note.kind == "sql_limited" for note in recording.notes):
        yield from _SESSIONS
    for name in {name for sample in samples for name in sample.refused}:
        yield from (
            k for starts, kinds in _LOST_WITH.items() if name.startswith(starts) for k in kinds
        )


def topics(recording: Recording) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the topics that were checked, and those that were not, or only in part."""
    header, allowed = recording.header, (1 - MOST_OF_THE_TIME) * recording.seconds

    def shed_seconds(*sources: str) -> float:
        return sum(each.ns for each in recording.intervals if {*sources} & {*each.shed}) / 1e9

    sampled = recording.is_all_sampled or recording.sampled_seconds > allowed
    blind = "waits" not in header.features or not recording.intervals
    blind = blind or shed_seconds("waits") > allowed
    kinds = {*_missed_by_polls(recording), *beyond_sql(header)}
    kinds |= {kind for kind, about in KINDS.items() if about.needs_exact and sampled}
    kinds |= {kind for kind, about in KINDS.items() if blind and not about.needs_sql}
    if not header.tells_cpu or "query_cpu" not in header.features:
        kinds.add("cpu_heavy_query")
    missed = {*_NEVER_CHECKED, *(KINDS[kind].topic for kind in kinds)}
    if sampled or shed_seconds("slru_io") > allowed:
        missed.add(_SIZES)
    every = sorted({_SIZES, *missed, *(about.topic for about in KINDS.values())}, key=str.lower)
    return tuple(t for t in every if t not in missed), tuple(t for t in every if t in missed)
