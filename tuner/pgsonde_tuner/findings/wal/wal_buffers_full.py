"""WAL is made faster than the WAL writer empties its buffers, so sessions write it themselves."""

from collections.abc import Iterator
from typing import TypedDict

from pgsonde_probes.recording.model import PAGE_BYTES, POLLS

from ... import policy
from ...activity import rates
from ...activity.summary import StatementKey
from ...sizing.buffers.wal import WAL_WRITES, writes_for_room
from ...words import amount
from .. import actions
from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ..wait_cost import WaitCost, is_foreground, time_in, wait_cost

KIND = FindingKind("the WAL buffers keep filling up", Nature.OVERHEAD, "WAL", {POLLS})
_LEAST_PART = 0.25  # the share of the WAL's pages that found the buffers full


class Evidence(TypedDict):
    wal_buffers_bytes: int
    fills_per_second: float | None
    wal_bytes_per_second: int
    wal_bytes_between_writes: int


def _writes_wal(key: StatementKey) -> bool:
    return is_foreground(key) and writes_for_room(key)


def _overflows(data: Observations) -> bool:
    """Return whether the WAL buffers fill up often.

    A statement reports its count of full buffers only when it ends. While there is no count, the
    test is whether the mean transaction writes over twice as much WAL as the buffers hold.
    """
    written, polls = data.increase("wal_bytes"), data.recording.polls
    if not (written and (size := data.recording.number("wal_buffers"))):
        return False
    if fills := data.increase("wal_buffers_full"):
        return fills * PAGE_BYTES >= _LEAST_PART * written
    return written > 2 * size * PAGE_BYTES * (1 + polls[-1].next_xid - polls[0].next_xid)


def _writes(data: Observations) -> WaitCost | None:
    if not _overflows(data):
        return None
    events = data.seen_events(*WAL_WRITES)
    return wait_cost(data, events, _writes_wal) if time_in(data.activity.total, events) else None


def signals(data: IntervalObservations) -> Iterator[Signal]:
    if (lost := _writes(data)) and policy.is_noticeable(lost.seconds, data.recording.seconds):
        yield Signal(lost.seconds)


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    if not (lost := _writes(data)):
        return
    size = (data.recording.number("wal_buffers") or 0) * PAGE_BYTES
    fills, rate = data.rate("wal_buffers_full"), data.rate("wal_bytes") or 0.0
    commits = rates.xids_per_second(data.recording.polls) or 0.0
    # The buffers are emptied by each commit, and by each round of the WAL writer.
    between = rate / max(commits, 1000 / (data.recording.number("wal_writer_delay") or 200))
    often = (
        f"{fills:,.0f} times per second" if fills else "by statements that have yet to report it"
    )
    action = "Raise wal_buffers, which takes a restart."
    if advised := data.buffers.wal.recommended_buffers:
        action = f"Raise wal_buffers to {amount(advised * PAGE_BYTES)}, which takes a restart."
    elif between > size:
        action += f" About {amount(between)} of WAL are made before a commit or the WAL writer "
        action += "empties them, so it has to be larger than that."
    yield Diagnosis(
        cost=lost.as_cost(),
        summary=f"The {amount(size)} of WAL buffers are filled {often}, at {amount(rate)} of WAL "
        "per second. Each time, a session stops to write a page of them.",
        evidence=Evidence(
            wal_buffers_bytes=size,
            fills_per_second=round(fills, 1) if fills else None,
            wal_bytes_per_second=round(rate),
            wal_bytes_between_writes=round(between),
        ),
        action=f"{action} {actions.where_to_set(data.recording.settings, 'wal_buffers')}".strip(),
    )
