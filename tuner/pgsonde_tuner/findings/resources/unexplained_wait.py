"""Any large wait. causes.py leaves it out where another finding accounts for its time."""

from collections import Counter
from collections.abc import Iterator

from ...advice import Finding
from ...policy import Nature
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import UNLABELLED, WaitCost, costly_toll, held_up, holds_up, is_beside_the_queue
from ._meanings import is_routine, meaning

ABOUT = About(
    "much time goes to a wait whose cause pgsonde can't name", Nature.ROUTINE, "other waits"
)
_LEAST_SHARE = 0.2


def _large(facts: Facts, event: str) -> WaitCost | None:
    if not (paid := costly_toll(facts, (event,), _LEAST_SHARE)) or is_beside_the_queue(facts, paid):
        return None
    return paid if not is_routine(event) or holds_up(facts, paid) else None


def signs(second: Second) -> Iterator[Signal]:
    facts = second.facts
    least_ns = _LEAST_SHARE * facts.unqueued_seconds * 1e9 / 4
    total = facts.activity.total
    for event in {e for kind in (total.waits, total.busy) for e in kind if kind[e].ns > least_ns}:
        if paid := _large(facts, event):
            yield Signal(paid.seconds, event)


def find(facts: Facts) -> Iterator[Finding]:
    event = facts.subject or ""
    if not (paid := _large(facts, event)):
        return
    what, hint = meaning(event)
    sleeps = (each for interval in facts.recording.intervals for each in interval.counters.sleeps)
    places = Counter(sleep.function for sleep in sleeps if event == UNLABELLED).most_common(1)
    tally = facts.activity.total.waits.get(event)
    yield Finding(
        kind="unexplained_wait",
        seconds=paid.seconds,
        cpu_seconds=paid.cpu_seconds,
        pids=(),
        queries=paid.queries,
        events=paid.events,
        held_up=held_up(facts, paid),
        summary=f"On average {facts.load(paid.seconds):.1f} sessions are in {event}, and pgsonde "
        f"can't name the cause. There, a process {what}."
        + "".join(f" Most that were looked at slept in the kernel's {name}." for name, _ in places),
        evidence={
            "event": event,
            "meaning": f"A process {what}.",
            "waits": facts.activity.count(tally.count if tally else 0),
            "applications": paid.ranked("application"),
        },
        action=hint,
        subject=event,
    )
