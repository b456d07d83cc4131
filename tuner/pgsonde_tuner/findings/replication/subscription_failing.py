"""A logical subscription's worker fails, starts again, and fails at the same place."""

from collections.abc import Iterator
from itertools import pairwise

from ...advice import Finding
from ...policy import Nature
from ...words import counted
from .._facts import Facts
from .._signs import About, Second, Signal

ABOUT = About("a subscription keeps failing", Nature.HAZARD, "replication", needs_sql=True)
_LEAST_ERRORS = 2


def _errors(facts: Facts, name: str | None) -> tuple[int, int]:
    """The new ones, in applying and in a first copy."""
    counts = [
        next((each[1:] for each in sample.subscription_errors if each[0] == name), (0, 0))
        for sample in facts.recording.polls
    ]
    applying, copying = (sum(max(0, b[n] - a[n]) for a, b in pairwise(counts)) for n in (0, 1))
    return applying, copying


def signs(second: Second) -> Iterator[Signal]:
    for name, *_ in (each for poll in second.polls[-1:] for each in poll.subscription_errors):
        if any(_errors(second.facts, name)):
            yield Signal(subject=name)


def find(facts: Facts) -> Iterator[Finding]:
    applying, copying = _errors(facts, facts.subject)
    if applying + copying < _LEAST_ERRORS:
        return
    work = "making a table's first copy" if copying > applying else "applying changes"
    yield Finding(
        kind="subscription_failing",
        seconds=0.0,
        failures=applying + copying,
        pids=(),
        queries=(),
        summary=f"Subscription {facts.subject} failed {counted(applying + copying, 'time')} in "
        f"{work}. Until that works, the publisher keeps WAL for it.",
        evidence={"subscription": facts.subject, "apply_errors": applying, "sync_errors": copying},
        action="This server's log has the error and the table. Often a row here has the same key, "
        "or a column is missing: mend that, and it goes on by itself. Skipping the transaction "
        "loses its changes, and dropping the slot takes a fresh copy.",
        subject=facts.subject,
    )
