"""What a recorded window must have before any cache can be sized from it."""

from itertools import pairwise

from pgsonde_probes.recording.model import Kind, Recording

__all__ = ["FIRST_DOUBLINGS", "MAX_LOST_SHARE", "MIN_SECONDS", "TOO_SHORT", "no_load"]

MIN_SECONDS = 2.0
TOO_SHORT = "The window is too short to tell. Record for longer."
MAX_LOST_SHARE = 0.01
"""The largest share of a cache's events that may be lost from a trace that is replayed."""
FIRST_DOUBLINGS = 4
"""The number of doublings of the current size that every curve shows, even if it is flat."""
IDLE_CPUS = 0.1
MAX_SQL_GAP_SECONDS = 5


def _saw_no_work(recording: Recording) -> bool:
    samples = recording.polls
    rows = (row for interval in recording.intervals for row in recording.store.rows(interval))
    return (
        len(samples) > 1
        and samples[0].next_xid == samples[-1].next_xid
        and not any(sample.active_sessions for sample in samples)
        and not any(interval.counts for interval in recording.intervals)
        # A sample a second can miss every one of a few sessions' short reads.
        and sum(row.ns for row in rows if row.kind == Kind.CPU) / 1e9
        < IDLE_CPUS * recording.seconds
    )


def _unwatched(recording: Recording) -> str | None:
    """Why work could have gone unseen."""
    intervals = recording.intervals
    if "waits" not in recording.header.features or any("waits" in i.shed for i in intervals):
        return "CPU time and waits were not traced throughout"
    times = [intervals[0].start_ns, *(s.time_ns for s in recording.polls), intervals[-1].end_ns]
    if any(b - a > MAX_SQL_GAP_SECONDS * 1e9 for a, b in pairwise(times)) or any(
        note.kind in ("no_sql", "sql_lost") for note in recording.notes
    ):
        return "SQL was missing for part of the window"
    return None


def no_load(recording: Recording) -> str | None:
    """A sentence, if the window has no work to size anything by."""
    if not _saw_no_work(recording):
        return None
    if why := _unwatched(recording):
        return f"No I/O was seen, but {why}, so the load is not known."
    if any(sample.blocked or sample.standbys is not None for sample in recording.polls):
        return "Sessions were waiting, and did no work to size it by."
    return "The server was idle. Record while it is slow."
