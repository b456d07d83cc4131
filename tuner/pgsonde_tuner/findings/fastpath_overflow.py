"""Queries lock more relations than a backend has fast-path slots, and meet in the lock manager."""

from collections.abc import Iterator

from pgsonde_probes.recording import Sample

from ..advice import Finding
from ._facts import Facts

_EVENT = "LWLock:LockManager"
_MIN_SHARE = 0.005  # seconds of waiting a second
_GROUP_SLOTS = 16


def _slots(major_version: int, sample: Sample) -> int:
    """From 18 there are enough groups for max_locks_per_transaction, as a power of two."""
    setting = sample.settings.get("max_locks_per_transaction")
    if major_version < 18 or not setting:
        return _GROUP_SLOTS
    return min(1024 * _GROUP_SLOTS, max(_GROUP_SLOTS, 1 << (int(setting.value) - 1).bit_length()))


def find(facts: Facts) -> Iterator[Finding]:
    recording, seconds = facts.recording, facts.activity.total.seconds_in([_EVENT])
    if not recording.samples or seconds < _MIN_SHARE * recording.seconds:
        return
    major = recording.header.major_version
    slots = _slots(major, recording.samples[-1])
    waiting = dict(facts.activity.costliest(lambda usage: usage.seconds_in([_EVENT])))
    pids: dict[int, int] = {}
    by_query: dict[str, int] = {}
    for sample in recording.samples:
        texts = {session.pid: session.query for session in sample.involved}
        for count in sample.lock_counts:
            if count.locks > slots:
                pids[count.pid] = max(count.locks, pids.get(count.pid, 0))
                if (text := texts.get(count.pid)) and text in waiting:
                    by_query[text] = max(count.locks, by_query.get(text, 0))
    if not pids:
        return
    yield Finding(
        kind="fastpath_overflow",
        seconds=seconds,
        pids=tuple(sorted(pids, key=lambda pid: -pids[pid])[:10]),
        queries=tuple(waiting),
        summary=f"Transactions lock up to {max(pids.values())} relations, and the fast path holds "
        f"{slots}. The rest go through the shared lock table, where sessions queue.",
        evidence={
            "locks": max(pids.values()),
            "fast_path_slots": slots,
            "locks_by_query": by_query,
            "waits": facts.activity.total.waits[_EVENT].count,
        },
        action="No SLRU size helps. Planning locks every index of a table, so prepare these "
        "statements, drop unused indexes, or prune partitions. "
        + (
            "Raising max_locks_per_transaction adds slots." if major >= 18 else "18 has more slots."
        ),
    )
