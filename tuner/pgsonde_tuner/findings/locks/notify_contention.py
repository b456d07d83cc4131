"""Transactions that notify commit one at a time, under one lock that outlasts their WAL flush."""

from collections import Counter
from collections.abc import Iterator

from ...activity.locks import is_notify_lock
from ...advice import Finding
from ...policy import Nature, is_noticeable
from .._facts import Facts
from .._signs import About, Second, Signal

ABOUT = About("commits queue for the NOTIFY lock", Nature.OVERHEAD, "NOTIFY")


def signs(second: Second) -> Iterator[Signal]:
    name = second.facts.recording.header.wait_name
    rows = (row for _, _, row in second.facts.activity.lock_rows)
    seconds = sum(row.ns for row in rows if is_notify_lock(name(row.event), row)) / 1e9
    if is_noticeable(seconds, second.seconds):
        yield Signal(seconds)


def find(facts: Facts) -> Iterator[Finding]:
    count, pids, queries, applications = 0, Counter[int](), Counter[str](), Counter[str]()
    for _, who, row in facts.activity.lock_rows:
        if is_notify_lock(facts.recording.header.wait_name(row.event), row):
            count += row.times
            pids[row.pid] += row.ns
            queries[who.text or ""] += row.ns
            applications[who.application or ""] += row.ns
    seconds = pids.total() / 1e9
    if not seconds:
        return
    waits = facts.activity.count(count)
    commits = "Commits" if waits is None else f"{waits:,} commits"
    yield Finding(
        kind="notify_contention",
        seconds=seconds,
        events=("Lock:object",),
        held_up=tuple(pid for pid, _ in pids.most_common(100)),
        pids=tuple(pid for pid, _ in pids.most_common(10)),
        queries=tuple(text for text, _ in queries.most_common(5) if text),
        summary=f"{commits} in {len(pids)} sessions queued for the one lock that every "
        "transaction with a NOTIFY holds until its commit is flushed.",
        evidence={
            "event": "Lock:object",
            "waits": waits,
            "applications": [name for name, _ in applications.most_common(5) if name],
            "notify_reads": facts.slrus["notify"].reads,
        },
        action="notify_buffers won't help. Send the NOTIFY after the write, in a transaction of "
        "its own, or let one session send them in batches.",
    )
