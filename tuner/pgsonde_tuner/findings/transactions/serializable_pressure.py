"""While one serializable transaction is open, the conflicts of all later ones have to be kept."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import Transaction

from ... import policy
from ...advice import Finding
from ...words import span
from .. import actions
from .._facts import Facts, describe
from .._signs import About, Second, Signal
from .._toll import WaitCost, spelled, toll

ABOUT = About(
    "an open transaction lets serializable ones pile up conflicts",
    policy.Nature.HAZARD,
    "serializable conflicts",
    needs_host=True,
)
_LOCKS = (
    *("serializablexacthash", "serializablefinishedlist", "serializablepredicatelist"),
    *(
        "predicatelockmanager",
        "perxactpredicatelist",
        "serialslru",
        "serialbuffer",
        "serialcontrol",
    ),
)
_IN_USE, _FILLING, _FULL = 0.1, 0.5, 0.95  # of the pool; a failed transaction gives some back
_FAILING, _MANY_A_SECOND = 0.1, 10
_LAST_LOOKS = 4
_LEAST_LOOKS = 2


def _waits(facts: Facts) -> WaitCost:
    return toll(facts, spelled(facts, *(f"lwlock:{name}" for name in _LOCKS)))


def _failures(facts: Facts) -> int:
    """The rollbacks, if they are too many to be the applications' habit."""
    rollbacks = facts.grown("rollbacks") or 0
    least = max(_FAILING * (facts.grown("commits") or 0), _MANY_A_SECOND * facts.recording.seconds)
    return rollbacks if rollbacks >= least else 0


def signs(second: Second) -> Iterator[Signal]:
    counters = second.interval.counters
    if counters.conflicts:
        (used, size), seconds = counters.conflicts, _waits(second.facts).seconds
        if used >= _IN_USE * size or policy.is_noticeable(seconds, second.seconds):
            yield Signal(
                seconds, f"xmin {counters.serializable_xmin}", second.interval.start_ns - 1
            )


def _suspects(facts: Facts, xmin: int | None) -> list[Transaction]:
    """Those with that xmin. SQL has no isolation levels, and any open XID has that effect."""
    for sample in reversed(facts.recording.polls):
        found = [
            each
            for each in sample.oldest
            if each.xmin_age is not None and (sample.next_xid - each.xmin_age) % 2**32 == xmin
            if (each.seconds or 0) >= 1
        ]
        if found:
            return found
    return []


def find(facts: Facts) -> Iterator[Finding]:
    looks = [
        (interval.end_ns / 1e9, *interval.counters.conflicts, xmin)
        for interval in facts.recording.intervals
        if interval.counters.conflicts
        and facts.subject == f"xmin {(xmin := interval.counters.serializable_xmin)}"
    ]
    if len(looks) < _LEAST_LOOKS:
        return
    (then, earlier, _, _), (now, last, size, xmin) = looks[-_LAST_LOOKS:][0], looks[-1]
    used, left = max(look[1] for look in looks), None
    if used >= _FULL * size:
        left = 0.0
    elif last >= _FILLING * size and last - earlier >= _IN_USE * size:
        left = (size - last) * (now - then) / (last - earlier)
    suspects, paid = _suspects(facts, xmin), _waits(facts)
    holder = suspects[0] if len(suspects) == 1 else None
    if holder:
        summary = f"{describe(holder)} has been in a transaction for {span(holder.seconds or 0)}, "
        summary += f"and keeps the xmin of the oldest serializable one at {xmin}."
        action = actions.end_transaction(facts.sightings, holder.pid, holder)
    else:
        summary = f"A serializable transaction whose xmin is {xmin} stays open."
        action = actions.Action(f"Have it finish. Its backend_xmin in pg_stat_activity is {xmin}.")
        if suspects:
            action += f"It is one of these: {'; '.join(map(describe, suspects))}."
    summary += (
        " Until it ends, later ones are kept and go on conflicting. At a look each second, up to "
        f"{used:,} of the pool's {size:,} conflicts were in use."
    )
    summary += " Now" if left == 0 else " It can also run out between two looks. Then"
    summary += " one that needs another fails with: not enough elements in RWConflictPool."
    if rollbacks := facts.grown("rollbacks"):
        summary += f" {rollbacks:,} transactions were rolled back meanwhile, for whatever reason."
    action += (
        "A long report can run as SERIALIZABLE READ ONLY DEFERRABLE, which keeps no conflicts. "
        "max_connections sizes the pool, at 50 for each. serializable_buffers won't help."
    )
    yield Finding(
        kind="serializable_pressure",
        seconds=paid.seconds,
        seconds_left=left,
        failures=_failures(facts),
        pids=(holder.pid,) if holder and holder.pid else (),
        queries=paid.queries,
        culprit_queries=(holder.query,) if holder and holder.query else (),
        victim_queries=paid.queries,
        events=paid.events,
        summary=summary,
        evidence={
            "xmin": xmin,
            "conflicts_in_use": used,
            "conflict_pool_size": size,
            "rollbacks": rollbacks,
            "transaction_seconds": holder and holder.seconds,
        },
        action=action.text,
        statements=action.statements,
        subject=facts.subject,
    )
