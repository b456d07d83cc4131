"""WAL is made faster than the WAL writer empties its buffers, so sessions write it themselves."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import PAGE_BYTES

from ... import policy
from ...activity import rates
from ...activity.summary import StatementKey
from ...advice import Finding
from ...sizing.buffers.wal import WAL_WRITES, writes_for_room
from ...words import amount
from .. import actions
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import WaitCost, held_up, is_foreground, spelled, time_in, toll

ABOUT = About("the WAL buffers keep filling up", policy.Nature.OVERHEAD, "WAL", needs_sql=True)
_LEAST_PART = 0.25  # of the WAL's pages


def _pays(who: StatementKey) -> bool:
    return is_foreground(who) and writes_for_room(who)


def _overflows(facts: Facts) -> bool:
    """A statement reports when it ends. Until then, a transaction larger than them tells."""
    written, samples = facts.grown("wal_bytes"), facts.recording.polls
    if not (written and (size := facts.number("wal_buffers"))):
        return False
    if fills := facts.grown("wal_buffers_full"):
        return fills * PAGE_BYTES >= _LEAST_PART * written
    return written > 2 * size * PAGE_BYTES * (1 + samples[-1].next_xid - samples[0].next_xid)


def _writes(facts: Facts) -> WaitCost | None:
    if not _overflows(facts):
        return None
    events = spelled(facts, *WAL_WRITES)
    return toll(facts, events, _pays) if time_in(facts.activity.total, events) else None


def signs(second: Second) -> Iterator[Signal]:
    if (paid := _writes(second.facts)) and policy.is_noticeable(paid.seconds, second.seconds):
        yield Signal(paid.seconds)


def find(facts: Facts) -> Iterator[Finding]:
    if not (paid := _writes(facts)):
        return
    size = (facts.number("wal_buffers") or 0) * PAGE_BYTES
    fills, rate = facts.rate("wal_buffers_full"), facts.rate("wal_bytes") or 0.0
    commits = rates.xids_per_second(facts.recording.polls) or 0.0
    # A commit empties them too.
    between = rate / max(commits, 1000 / (facts.number("wal_writer_delay") or 200))
    often = f"{fills:,.0f} times a second" if fills else "by statements that have yet to report it"
    action = "Raise wal_buffers, which takes a restart."
    if advised := facts.buffers.wal.recommended_buffers:
        action = f"Raise wal_buffers to {amount(advised * PAGE_BYTES)}, which takes a restart."
    elif between > size:
        action += f" About {amount(between)} of WAL are made before a commit or the WAL writer "
        action += "empties them, so it has to be larger than that."
    yield Finding(
        kind="wal_buffers_full",
        seconds=paid.seconds,
        cpu_seconds=paid.cpu_seconds,
        pids=(),
        queries=paid.queries,
        events=paid.events,
        held_up=held_up(facts, paid),
        summary=f"The {amount(size)} of WAL buffers are filled {often}, at {amount(rate)} of WAL a "
        "second. Each time, a session stops to write a page of them.",
        evidence={
            "wal_buffers_bytes": size,
            "fills_per_second": round(fills, 1) if fills else None,
            "wal_bytes_per_second": round(rate),
            "wal_bytes_between_writes": round(between),
        },
        action=f"{action} {actions.where_to_set(facts.settings, 'wal_buffers')}".strip(),
    )
