"""A database's oldest unfrozen XID or multixact nears the age at which the server refuses more."""

from collections.abc import Iterator, Sequence

from pgsonde_probes.recording.model import ALL_CACHES, POLLS, Poll, Transaction, Wraparound

from ... import policy
from ...activity import rates
from ...evidence import PreparedTransaction, ReplicationSlot
from ...words import counted, listed, span
from .. import actions
from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ..phrases import describe

KIND = FindingKind(
    "a database nears wraparound", Nature.HAZARD, "wraparound", {POLLS}, is_state=True
)
# SetTransactionIdLimit and SetMultiXactIdLimit both stop 3 million short of wraparound.
_STOP_AGE = 2**31 - 1 - 3_000_000
_OLD_TRANSACTION_SECONDS = 3600
_REFUSED = {
    "XID": "every write",
    "multixact": "every row lock that needs a new multixact, as foreign keys do",
}


class Evidence(PreparedTransaction, ReplicationSlot):
    counter: str
    database: str
    table: str | None
    age: int
    left: int
    per_second: float | None
    is_refusing: bool
    overdue_databases: int
    vacuum_pids: list[int]


def signals(data: IntervalObservations) -> Iterator[Signal]:
    for counter in {each.counter for poll in data.new_polls for each in poll.wraparound or ()}:
        yield Signal(subject=counter)


def _rate(polls: Sequence[Poll], counter: str) -> float | None:
    if counter == "XID":
        return rates.xids_per_second(polls)
    return rates.entries_per_second(polls, ALL_CACHES["multixact_offset"])


def _age(session: Transaction) -> int:
    return max(session.xid_age or 0, session.xmin_age or 0)


def _holder(poll: Poll, seen: Wraparound) -> Transaction | None:
    """Return the transaction that keeps vacuum from freezing enough, or None.

    SQL doesn't show a transaction's oldest multixact. So for multixact wraparound, the oldest
    transaction is blamed if it has been open for long.
    """
    oldest = max(
        (each for each in poll.oldest if each.backend_type != "autovacuum worker"),
        key=_age,
        default=None,
    )
    if not oldest or oldest.pid in {vacuum.pid for vacuum in seen.vacuums}:
        return None
    if seen.counter == "XID":
        return oldest if 2 * _age(oldest) >= seen.overdue_age else None
    return oldest if (oldest.seconds or 0) >= _OLD_TRANSACTION_SECONDS else None


def _state(seen: Wraparound, rate: float | None, seconds_left: float | None) -> str:
    """Return sentences on the database's age, and on the time that is left."""
    left, unit = _STOP_AGE - seen.age, seen.counter
    text = f"The oldest unfrozen {unit} of database {seen.database} is {seen.age:,} old"
    if left <= 0:
        text += f", so the server refuses {_REFUSED[unit]}."
    else:
        text += f", which is {int(1000 * seen.age / _STOP_AGE) / 10}% of the limit. "
        text += f"After {left:,} more, the server refuses {_REFUSED[unit]}."
        if seconds_left is not None and rate:
            text += f" At {rate:,.1f} per second, that is in {span(seconds_left)}."
        elif rate is not None:
            text += f" No {unit} was used during this time, so the time left is not known."
    if others := seen.database_count - 1:
        more = ["more"] if others > len(seen.other_databases) else []
        text += f" Also overdue: {listed([*seen.other_databases, *more])}."
    if table := seen.table:
        kind = "temporary table" if table.is_temporary else "table"
        text += f" The oldest {kind} of {seen.database} is {table.name}"
        text += f", one of {table.overdue_count:,} overdue." if table.overdue_count > 1 else "."
    return text


def _obstacles(poll: Poll, seen: Wraparound, holder: Transaction | None) -> Iterator[str]:
    """Yield a sentence on each thing that holds vacuum back, and on each running vacuum."""
    if holder and seen.counter == "XID":
        yield f"{describe(holder)} holds vacuum back, at an age of {_age(holder):,} XIDs."
    elif holder:
        yield f"{describe(holder)} may hold vacuum back: it is {span(holder.seconds or 0)} old."
    if slot := actions.freezing_slot(seen):
        yield f"Replication slot {slot.name} holds vacuum back, at an age of {slot.age:,} XIDs."
    for vacuum in seen.vacuums[:3]:
        on_it = seen.table and seen.table.oid == vacuum.relation
        yield (
            f"{'Autovacuum' if vacuum.is_automatic else 'A VACUUM'} (PID {vacuum.pid}) is at work "
            f"on {'that table' if on_it else 'a table there'}, and has scanned "
            f"{vacuum.scanned_blocks:,} of {counted(vacuum.total_blocks, 'page')}."
            + (" Its cost limit throttles it." if vacuum.is_throttled else "")
        )
    if not (seen.vacuums or poll.in_recovery) and poll.idle_transactions is not None:
        unseen = {"pg_stat_progress_vacuum", "pg_stat_get_activity"} & {*poll.refused}
        if not unseen:
            yield "No vacuum was seen running in that database."


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    polls = data.recording.polls
    found = [(s, each) for s in polls for each in s.wraparound or ()]
    if not (found := [pair for pair in found if pair[1].counter == data.subject]):
        return
    (poll, seen), newest = found[-1], data.whole.polls[-1]
    rate, holder = _rate(polls, seen.counter), _holder(poll, seen)
    left = max(0, _STOP_AGE - seen.age)
    seconds_left = 0.0 if not left else left / rate if rate else None
    summary = " ".join([_state(seen, rate, seconds_left), *_obstacles(poll, seen, holder)])
    if newest.wraparound is not None and all(w.counter != seen.counter for w in newest.wraparound):
        action, seconds_left = actions.Action("Vacuum has since caught up."), None
    else:
        action = actions.freeze(data.sessions, poll, seen, holder)
    slot = actions.freezing_slot(seen)
    yield Diagnosis(
        culprit=holder,
        seconds_left=seconds_left,
        severity=policy.by_share_of_limit(max(each.age for _, each in found) / _STOP_AGE),
        queries=(holder.query,) if holder and holder.query else (),
        summary=summary,
        evidence=Evidence(
            counter=seen.counter,
            database=seen.database,
            table=seen.table.name if seen.table else None,
            age=seen.age,
            left=left,
            per_second=None if rate is None else round(rate, 1),
            is_refusing=not left,
            overdue_databases=seen.database_count,
            gid=holder.gid if holder else None,
            slot=slot.name if slot else None,
            vacuum_pids=[vacuum.pid for vacuum in seen.vacuums],
        ),
        action=action,
    )
