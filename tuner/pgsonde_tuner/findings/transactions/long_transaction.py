"""A transaction that holds an XID while others commit keeps ever more SLRU pages in use."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import Poll, Transaction

from ...activity import rates
from ...activity.summary import summarise
from ...advice import Finding
from ...policy import SHORTEST_SECONDS, Nature, is_noticeable
from .. import actions
from .._facts import MULTIXACT_CACHES, Facts, describe, lock_events
from .._signs import About, Second, Signal

ABOUT = About(
    "a transaction that has written stays open", Nature.HAZARD, "long transactions", needs_sql=True
)
_MIN_XID_AGE = 1000
_MIN_IDLE_SECONDS = 3
_MIN_ACTIVE_SECONDS = 60
_XID_SPACE = 2**31  # at this age the server takes no more writes
_WIDENED = ("subtransaction", *MULTIXACT_CACHES)


def _is_long(session: Transaction) -> bool:
    least = _MIN_ACTIVE_SECONDS if session.state == "active" else _MIN_IDLE_SECONDS
    return (session.xid_age or 0) >= _MIN_XID_AGE and (session.seconds or 0) >= least


def _began_ns(sample: Poll, session: Transaction) -> int:
    return sample.time_ns - int((session.seconds or 0) * 1e9)


def _mattered(facts: Facts, ended: Transaction) -> bool:
    """One that is over counts if it was long by any measure, or cost something while it lasted."""
    seconds, sample = ended.seconds or 0, facts.sightings.sample(ended)
    if seconds >= _MIN_ACTIVE_SECONDS or sample is None:
        return True
    life = facts.recording.between(_began_ns(sample, ended), sample.time_ns + 10**9)
    cost = summarise(life).total.seconds_in(lock_events(*_WIDENED), _WIDENED)
    return is_noticeable(cost, SHORTEST_SECONDS)


def signs(second: Second) -> Iterator[Signal]:
    """Only the oldest has a cost. One that has overflowed has a finding of its own."""
    overflowed = {overflow.xid for overflow in second.interval.counters.overflows}
    for poll in second.polls:
        lasting = (t for t in poll.oldest if _is_long(t) and t.xid not in overflowed)
        if oldest := max(lasting, key=lambda t: t.xid_age or 0, default=None):
            seconds = second.facts.cache_seconds(*_WIDENED)
            yield Signal(seconds, f"XID {oldest.xid}", _began_ns(poll, oldest))


def find(facts: Facts) -> Iterator[Finding]:
    seen = (t for sample in facts.recording.polls for t in sample.oldest if _is_long(t))
    if not (own := [t for t in seen if f"XID {t.xid}" == facts.subject]):
        return
    if (oldest := own[-1]).xid in {overflow.xid for overflow in facts.overflows}:
        return
    if (ended := facts.sightings.has_ended(oldest)) and not _mattered(facts, oldest):
        return
    rate = rates.xids_per_second(facts.recording.polls) or 0.0
    cache = facts.slrus["subtransaction"]
    per_page = cache.cache.entries_per_page
    sizes = [point.buffers for point in cache.curve if point.predicted_reads is not None]
    survives = {str(size): round(size * per_page / rate, 1) for size in sizes} if rate else {}
    covers = "".join(
        f" At this rate {size} subtransaction buffers cover {seconds:,.0f} s of it."
        for size, seconds in list(survives.items())[:1]
    )
    sizing = facts.sizing(*_WIDENED)
    action = actions.end_transaction(facts.sightings, oldest.pid, oldest)
    action += "An open transaction keeps vacuum from removing newer dead rows."
    if sizing:
        action += f"If such a transaction must stay open: {sizing}."
    falls = f", and falls {rate:,.0f} further behind each second" if rate >= 1 else ""
    yield Finding(
        kind="long_transaction",
        seconds=facts.cache_seconds(*_WIDENED),
        events=facts.cache_events(*_WIDENED),
        pids=(oldest.pid,) if oldest.pid else (),
        seconds_left=(_XID_SPACE - (oldest.xid_age or 0)) / rate
        if rate and (oldest.seconds or 0) >= _MIN_ACTIVE_SECONDS and not ended
        else None,
        culprit_queries=(oldest.query,) if oldest.query else (),
        victim_queries=facts.who_pays(*_WIDENED),
        queries=facts.who_pays(*_WIDENED),
        summary=f"{describe(oldest)} has held an XID for {oldest.seconds:.0f} s. It is "
        f"{oldest.xid_age:,} XIDs old{falls}.{covers}",
        evidence={
            "xid": oldest.xid,
            "gid": oldest.gid,
            "transaction_seconds": oldest.seconds,
            "xid_span": oldest.xid_age,
            "xids_per_second": round(rate, 1),
            "last_statement": oldest.query,
            "seconds_survived_by_subtransaction_buffers": survives,
        },
        action=action.text,
        statements=action.statements,
        subject=facts.subject,
    )
