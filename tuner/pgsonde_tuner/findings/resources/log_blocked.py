"""Sessions wait to write to the server's log, because whatever reads that is slow or stuck."""

from collections.abc import Iterator
from typing import TypedDict

from pgsonde_probes.recording.model import HOST, WAIT_TIME

from ..kind import Cost, Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ..wait_cost import UNLABELLED, wait_cost

KIND = FindingKind(
    "sessions wait to write to the server's log", Nature.STALL, "the log", {WAIT_TIME, HOST}
)
_LEAST_READINGS = 2


class Evidence(TypedDict):
    kernel_function: str
    looks: int
    looks_in_the_log: int
    applications: tuple[str, ...]


def signals(data: IntervalObservations) -> Iterator[Signal]:
    if any(sleep.writes_log for sleep in data.interval.counters.sleeps):
        yield Signal(data.activity.total.seconds_in([UNLABELLED]))


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    sleeps = [each for interval in data.recording.intervals for each in interval.counters.sleeps]
    writing = [sleep for sleep in sleeps if sleep.writes_log]
    if len(writing) < max(_LEAST_READINGS, len(sleeps) / 2):
        return
    lost = wait_cost(data, (UNLABELLED,), lambda _: True)
    yield Diagnosis(
        cost=Cost(lost.seconds, lost.events, lost.queries, lost.held_up),
        summary=f"On average {lost.load:.1f} processes sleep outside any wait "
        f"event. {len(writing):,} of {len(sleeps):,} checks found one in a write to its standard "
        f"error, which is the server's log, in the kernel's {writing[-1].function}.",
        evidence=Evidence(
            kernel_function=writing[-1].function,
            looks=len(sleeps),
            looks_in_the_log=len(writing),
            applications=lost.applications,
        ),
        action="See to whatever takes the log: the logging collector and its disk, journald, or "
        "the container's runtime. If it is only slow, log less: log_statement, "
        "log_min_duration_statement. Ending these sessions won't help, since that is logged too.",
    )
