"""Statements spend their time reading pages that are not in shared_buffers."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import PAGE_BYTES

from ... import policy
from ...advice import Finding, Verdict
from ...words import amount, listed
from .. import _tables, actions
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import WaitCost, costly_toll, held_up, holds_up, spelled, time_in, toll

ABOUT = About("pages are read that are not in shared_buffers", policy.Nature.OVERHEAD, "reads")
_EVENTS = (
    *("io:datafileread", "io:datafileprefetch", "io:aioiocompletion", "io:aioiouringexecution"),
    *("io:aioiouringsubmit", "ipc:bufferio"),
)
_THRASHING = 0.25
_ROWS_A_PAGE = 5  # with as many scanned for each page that is read, scans do the reading


def _reads(facts: Facts) -> WaitCost | None:
    """A healthy server reads too. These hold sessions up, or are a large part of all lookups."""
    events = spelled(facts, *_EVENTS)
    if not policy.is_noticeable(time_in(facts.activity.total, events), facts.recording.seconds):
        return None
    reads, hits = facts.grown("blocks_read") or 0, facts.grown("blocks_hit") or 0
    if reads > _THRASHING * (reads + hits):
        paid = toll(facts, events)
        return paid if policy.is_noticeable(paid.seconds, facts.recording.seconds) else None
    costly = costly_toll(facts, events)
    return costly if costly and holds_up(facts, costly) else None


def signs(second: Second) -> Iterator[Signal]:
    if paid := _reads(second.facts):
        yield Signal(paid.seconds)


def _sizing(facts: Facts) -> str:
    shared, temp = facts.buffers.shared, facts.buffers.temp
    if temp.recommended_buffers and (temp.seconds or 0) > (shared.seconds or 0):
        size = amount(temp.recommended_buffers * PAGE_BYTES)
        return f"{temp.reason} Raise temp_buffers to {size} for those sessions alone."
    if shared.recommended_buffers:
        where = actions.where_to_set(facts.settings, "shared_buffers")
        return f"Raise shared_buffers, which takes a restart: {shared.reason} {where}"
    if shared.verdict is Verdict.KEEP:
        return f"No larger shared_buffers is advised. {shared.reason}"
    return f"Whether a larger shared_buffers would help is not known. {shared.reason}"


def find(facts: Facts) -> Iterator[Finding]:
    if not (paid := _reads(facts)):
        return
    reads, hits = facts.rate("blocks_read"), facts.rate("blocks_hit") or 0.0
    size = facts.number("shared_buffers")
    ranked = _tables.ranked(facts.recording.polls, "blocks_read")
    tables = [table for table, rate in ranked if 10 * rate >= sum(r for _, r in ranked)]
    cached = 2 * paid.cpu_seconds > paid.seconds
    summary = f"Reads of pages take {facts.share(paid.seconds, paid.cpu_seconds):.0%} of the time"
    summary += ", mostly as copies from the kernel's page cache." if cached else "."
    if reads:
        summary += f" {reads:,.0f} a second, or {reads / (reads + hits):.0%} of all lookups, miss "
        summary += f"the {amount(size * PAGE_BYTES)} of shared_buffers." if size else "the cache."
    if tables:
        summary += f" Most are of {listed(table.name for table in tables)}."
    action = _sizing(facts)
    if tables and tables[0].rows_scanned >= _ROWS_A_PAGE * tables[0].blocks_read:
        action = (
            f"{tables[0].name} is scanned from end to end, and a scan of a large table bypasses "
            "shared_buffers. See these statements' plans, and index what they filter by. "
        ) + (f"Or else: {action}" if facts.buffers.shared.recommended_buffers else "")
    yield Finding(
        kind="data_cache_misses",
        seconds=paid.seconds,
        cpu_seconds=paid.cpu_seconds,
        pids=(),
        queries=paid.queries,
        events=paid.events,
        held_up=held_up(facts, paid),
        summary=summary,
        evidence={
            "reads_per_second": round(reads) if reads else None,
            "miss_ratio": round(reads / (reads + hits), 3) if reads else None,
            "shared_buffers": size,
            "recommended_buffers": facts.buffers.shared.recommended_buffers,
            "holds_sessions_up": holds_up(facts, paid),
            "relations": [table.name for table in tables],
        },
        action=action.strip(),
    )
