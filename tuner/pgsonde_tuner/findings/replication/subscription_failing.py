"""A logical subscription's worker fails, starts again, and fails at the same place."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TypedDict

from pgsonde_probes.recording.model import POLLS

from ...words import counted
from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations

KIND = FindingKind("a subscription keeps failing", Nature.HAZARD, "replication", {POLLS})
_LEAST_ERRORS = 2


class Evidence(TypedDict):
    subscription: str | None
    apply_errors: int
    sync_errors: int


def _errors(data: Observations, name: str | None) -> tuple[int, int]:
    """Return a subscription's new errors in applying changes, and in copying tables."""
    counts = [
        next((each[1:] for each in poll.subscription_errors if each[0] == name), (0, 0))
        for poll in data.recording.polls
    ]
    applying, copying = (sum(max(0, b[n] - a[n]) for a, b in pairwise(counts)) for n in (0, 1))
    return applying, copying


def signals(data: IntervalObservations) -> Iterator[Signal]:
    for name, *_ in (each for poll in data.new_polls[-1:] for each in poll.subscription_errors):
        if any(_errors(data, name)):
            yield Signal(subject=name)


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    applying, copying = _errors(data, data.subject)
    if applying + copying < _LEAST_ERRORS:
        return
    work = "making a table's first copy" if copying > applying else "applying changes"
    yield Diagnosis(
        failures=applying + copying,
        summary=f"Subscription {data.subject} failed {counted(applying + copying, 'time')} in "
        f"{work}. Until that works, the publisher keeps WAL for it.",
        evidence=Evidence(subscription=data.subject, apply_errors=applying, sync_errors=copying),
        action="This server's log has the error and the table. Often a row here has the same key, "
        "or a column is missing: mend that, and it goes on by itself. Skipping the transaction "
        "loses its changes, and dropping the slot takes a fresh copy.",
    )
