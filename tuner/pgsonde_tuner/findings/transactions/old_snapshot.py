"""An old snapshot keeps dead rows from being removed, so tables bloat and their readers slow."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from pgsonde_probes.recording.model import Consumer, Poll, TableUse, Transaction

from ...advice import Finding
from ...policy import Nature
from ...words import listed, span
from .. import _tables, actions
from .._facts import Facts, describe
from .._signs import About, Second, Signal
from .._toll import WaitCost, holds_up, is_foreground, is_maintenance

ABOUT = About("an old snapshot lets tables bloat", Nature.HAZARD, "old snapshots", needs_sql=True)
_LEAST_SECONDS = 5
_LEAST_FEEDBACK_SECONDS = 15  # a standby sends it every 10 s by default
_LEAST_MAINTENANCE_SECONDS = 600
_LEAST_KEPT_ROWS = 200
_VACUUM = re.compile(r"\s*(autovacuum: )?VACUUM\b(?!.*\bFULL\b)", re.IGNORECASE)


class _Holder(NamedTuple):
    xmin: int
    age: int
    session: Transaction | None
    slot: Consumer | None = None

    @property
    def name(self) -> str:
        if self.session:
            return f"PID {self.session.pid}" if self.session.pid else f"'{self.session.gid}'"
        return self.slot.slot if self.slot else ""


class _Hold(NamedTuple):
    holder: _Holder
    seconds: float
    tables: list[TableUse]
    sample: Poll


def _holders(sample: Poll) -> list[_Holder]:
    """The oldest first. Other vacuums disregard a vacuum's snapshot."""
    found = [
        _Holder(sample.next_xid - age, age, session)
        for session in sample.oldest
        if (age := max(session.xmin_age or 0, session.xid_age or 0))
        and not _VACUUM.match(session.query or "")
    ]
    found += [
        _Holder(sample.next_xid - slot.xmin_age, slot.xmin_age, None, slot)
        for slot in sample.consumers
        if slot.xmin_age
    ]
    # While an XID is open, every later snapshot has it as its xmin too.
    return sorted(found, key=lambda h: (h.xmin, not _has_xid(h), -_open_seconds(h)))


def _has_xid(holder: _Holder) -> bool:
    return bool(holder.session and holder.session.xid_age == holder.age)


def _open_seconds(holder: _Holder) -> float:
    return (holder.session and holder.session.seconds) or 0.0


def _hold(before: Poll, sample: Poll) -> _Hold | None:
    """What has held the horizon since the poll before, if that lets any table bloat."""
    bloated = list(filter(_tables.is_bloated, sample.tables))
    if not bloated or (xids := sample.next_xid - before.next_xid) <= 0:
        return None
    earlier = {(holder.name, holder.xmin) for holder in _holders(before)}
    for holder in _holders(sample):
        session = holder.session
        if session and session.database not in (None, bloated[0].database):
            continue
        if session and session.seconds is not None:
            upkeep = is_maintenance(session.query, session.application)
            seconds, least = (
                session.seconds,
                _LEAST_MAINTENANCE_SECONDS if upkeep else _LEAST_SECONDS,
            )
        else:
            seconds = holder.age / xids * (sample.time_ns - before.time_ns) / 1e9
            least = _LEAST_FEEDBACK_SECONDS
        tables = [t for t in bloated if t.rows_changed * seconds >= _LEAST_KEPT_ROWS * t.seconds]
        holds = tables and seconds >= least and (holder.name, holder.xmin) in earlier
        return _Hold(holder, seconds, tables, sample) if holds else None
    return None


def _readers(facts: Facts, tables: list[TableUse]) -> WaitCost:
    """All the time on a CPU, or queued for one, of the statements that name those tables."""
    paid = WaitCost()
    for who, usage in facts.activity.queries.items():
        if is_foreground(who) and any(_tables.is_named_in(table, who.text) for table in tables):
            paid.payers[who] += usage.cpu_ns + usage.queued_ns
            paid.cpu_seconds += usage.cpu_ns / 1e9
    paid.seconds = paid.payers.total() / 1e9
    return paid


def signs(second: Second) -> Iterator[Signal]:
    samples = second.facts.recording.polls
    if len(samples) > 1 and samples[-1].tables and (hold := _hold(samples[-2], samples[-1])):
        since_ns = hold.sample.time_ns - round(hold.seconds * 1e9)
        yield Signal(_readers(second.facts, hold.tables).seconds, hold.holder.name, since_ns)


def find(facts: Facts) -> Iterator[Finding]:
    pairs = reversed(list(pairwise(facts.recording.polls)))
    holds = (_hold(before, sample) for before, sample in pairs if sample.tables)
    if not (hold := next((h for h in holds if h and h.holder.name == facts.subject), None)):
        return
    holder, tables = hold.holder, hold.tables
    session, slot = holder.session, holder.slot
    is_feedback = not session or (session.backend_type == "walsender" and not session.database)
    if session and not is_feedback:
        who, kind = describe(session), "session" if session.pid else "prepared transaction"
        held = f"has been in a transaction for {span(hold.seconds)}, and holds back cleanup by"
        action = actions.end_transaction(facts.sightings, session.pid, session)
    else:
        standby = (session and session.application) or (slot and slot.application)
        kind, held = "slot" if slot else "standby feedback", "holds back cleanup by"
        who = f"The feedback of standby {standby}" if standby else "The last feedback of a standby"
        who += f", through slot {slot.slot}," if slot else ""
        action = actions.end_feedback(slot)
    newest = _holders(facts.sightings.recording.polls[-1])
    if (holder.name, holder.xmin) not in {(each.name, each.xmin) for each in newest}:
        action = actions.Action("It has since let go, so there is nothing left to end.")
    action += (
        f"Once it has let go, VACUUM {listed(t.name for t in tables)}. Before, that won't help."
    )
    paid = _readers(facts, tables)
    bloat = (f"{t.name} has {t.dead_rows:,} dead rows to {t.live_rows:,} live" for t in tables)
    yield Finding(
        kind="old_snapshot",
        seconds=paid.seconds,
        cpu_seconds=paid.cpu_seconds,
        pids=(session.pid,) if session and session.pid else (),
        queries=paid.queries,
        culprit_queries=(session.query,) if session and session.query and not is_feedback else (),
        victim_queries=paid.queries,
        summary=f"{who} {held} {holder.age:,} XIDs. No row that has died since can be removed: "
        f"{listed(bloat)}.",
        evidence={
            "holder": kind,
            "slot": slot and slot.slot,
            "gid": session and session.gid,
            "xid": session and session.xid,
            "xmin_age": holder.age,
            "transaction_seconds": session and session.seconds,
            "dead_rows": {table.name: table.dead_rows for table in tables},
            "holds_sessions_up": holds_up(facts, paid),
        },
        action=action.text,
        statements=action.statements,
        subject=holder.name,
    )
