"""A transaction that holds an XID while others commit keeps ever more SLRU pages in use."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import POLLS, Poll, Transaction

from ...activity import rates
from ...activity.summary import summarise
from ...evidence import PreparedTransaction
from ...policy import SHORTEST_SECONDS, is_noticeable
from .. import actions
from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ..overflows import open_overflows
from ..phrases import describe, larger_sizes
from ..slru_cost import MULTIXACT_CACHES, lock_events, slru_cost, slru_seconds

KIND = FindingKind(
    "a transaction that has written stays open", Nature.HAZARD, "long transactions", {POLLS}
)
_MIN_XID_AGE = 1000
_MIN_IDLE_SECONDS = 3
_MIN_ACTIVE_SECONDS = 60
_XID_SPACE = 2**31  # at this age the server takes no more writes
_CACHES = ("subtransaction", *MULTIXACT_CACHES)


class Evidence(PreparedTransaction):
    xid: int | None
    transaction_seconds: float | None
    xid_span: int | None
    xids_per_second: float
    last_statement: str | None
    seconds_survived_by_subtransaction_buffers: dict[str, float]


def _is_long(session: Transaction) -> bool:
    least = _MIN_ACTIVE_SECONDS if session.state == "active" else _MIN_IDLE_SECONDS
    return (session.xid_age or 0) >= _MIN_XID_AGE and (session.seconds or 0) >= least


def _began_ns(poll: Poll, session: Transaction) -> int:
    return poll.time_ns - int((session.seconds or 0) * 1e9)


def _mattered(data: Observations, ended: Transaction) -> bool:
    """Return whether a finished transaction was very long, or cost something while it lasted."""
    seconds, poll = ended.seconds or 0, data.sessions.last_poll(ended)
    if seconds >= _MIN_ACTIVE_SECONDS or poll is None:
        return True
    life = data.recording.between(_began_ns(poll, ended), poll.time_ns + 10**9)
    cost = summarise(life).total.seconds_in(lock_events(*_CACHES), _CACHES)
    return is_noticeable(cost, SHORTEST_SECONDS)


def signals(data: IntervalObservations) -> Iterator[Signal]:
    """Yield a signal for the oldest long transaction in each new poll.

    Transactions with over 64 subtransactions are skipped, since subxact_overflow reports them.
    """
    overflowed = {overflow.xid for overflow in data.interval.counters.overflows}
    for poll in data.new_polls:
        lasting = (t for t in poll.oldest if _is_long(t) and t.xid not in overflowed)
        if oldest := max(lasting, key=lambda t: t.xid_age or 0, default=None):
            seconds = slru_seconds(data, *_CACHES)
            yield Signal(seconds, f"XID {oldest.xid}", _began_ns(poll, oldest))


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    seen = (t for poll in data.recording.polls for t in poll.oldest if _is_long(t))
    if not (own := [t for t in seen if f"XID {t.xid}" == data.subject]):
        return
    if (oldest := own[-1]).xid in {overflow.xid for overflow in open_overflows(data.recording)}:
        return
    if (ended := data.sessions.has_ended(oldest)) and not _mattered(data, oldest):
        return
    rate = rates.xids_per_second(data.recording.polls) or 0.0
    cache = data.slrus["subtransaction"]
    per_page = cache.cache.entries_per_page
    sizes = [point.buffers for point in cache.curve if point.predicted_reads is not None]
    survives = {str(size): round(size * per_page / rate, 1) for size in sizes} if rate else {}
    covers = "".join(
        f" At this rate {size} subtransaction buffers cover {seconds:,.0f} s of it."
        for size, seconds in list(survives.items())[:1]
    )
    sizing, cost = larger_sizes(data, *_CACHES), slru_cost(data, *_CACHES)
    action = actions.end_transaction(data.sessions, oldest.pid, oldest)
    action += "An open transaction keeps vacuum from removing newer dead rows."
    if sizing:
        action += f"If such a transaction must stay open: {sizing}."
    falls = f", and falls {rate:,.0f} further behind per second" if rate >= 1 else ""
    yield Diagnosis(
        cost=cost,
        culprit=oldest,
        seconds_left=(_XID_SPACE - (oldest.xid_age or 0)) / rate
        if rate and (oldest.seconds or 0) >= _MIN_ACTIVE_SECONDS and not ended
        else None,
        victim_queries=cost.queries,
        summary=f"{describe(oldest)} has held an XID for {oldest.seconds:.0f} s. It is "
        f"{oldest.xid_age:,} XIDs old{falls}.{covers}",
        evidence=Evidence(
            xid=oldest.xid,
            gid=oldest.gid,
            transaction_seconds=oldest.seconds,
            xid_span=oldest.xid_age,
            xids_per_second=round(rate, 1),
            last_statement=oldest.query,
            seconds_survived_by_subtransaction_buffers=survives,
        ),
        action=action,
    )
