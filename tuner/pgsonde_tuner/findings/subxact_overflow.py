"""A transaction with over 64 subtransactions sends every snapshot's checks to pg_subtrans."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from ..advice import Finding
from ._facts import Facts, describe, how_to_end


def find(facts: Facts) -> Iterator[Finding]:
    cache, recording = facts.slrus["subtransaction"], facts.recording
    sightings = sum(bool(interval.counters.overflows) for interval in recording.intervals)
    if not facts.overflows or sightings < min(2, len(recording.intervals)):
        return
    if cache.hits == 0 and not cache.counts.reads:
        return
    by_pid: Counter[int] = Counter()
    for overflow, times in facts.overflows.items():
        by_pid[overflow.pid] += len(times)
    worst = max(facts.overflows, key=lambda o: (by_pid[o.pid], len(facts.overflows[o]), o.xid))
    session = facts.transaction(worst.xid)
    gid = session.gid if session else None
    who = describe(session) if session else f"PID {worst.pid}"
    first_seen = recording.header.started_at + facts.overflows[worst][0] / 1e9
    age = f", open for {session.seconds:.0f} s," if session and session.seconds else ""
    sizing = facts.sizing("subtransaction")
    yield Finding(
        kind="subxact_overflow",
        seconds=facts.cache_seconds("subtransaction"),
        pids=tuple(pid for pid, _ in by_pid.most_common(10) if pid),
        queries=facts.who_pays("subtransaction"),
        summary=f"{who}{age} has more than 64 subtransactions that wrote. Until it ends, other "
        "sessions look up recent rows in pg_subtrans.",
        evidence={
            "xid": worst.xid,
            "gid": gid,
            "transaction_seconds": session and session.seconds,
            "overflow_first_seen": f"{datetime.fromtimestamp(first_seen, UTC):%Y-%m-%dT%H:%M:%SZ}",
            "last_statement": session and session.query,
            "subtransaction_reads": cache.counts.reads,
            "subtransaction_hits": cache.hits,
        },
        action=f"{how_to_end(worst.pid, gid)}. Then keep "
        "it to 64 savepoints and EXCEPTION blocks between commits. "
        + (
            f"A resize helps only in part: {sizing}, avoids the reads but not the lookups."
            if sizing
            else "A larger cache would not remove the lookups."
        ),
    )
