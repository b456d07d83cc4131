"""Sessions wait to write to the server's log, because whatever reads that is slow or stuck."""

from collections.abc import Iterator

from ... import policy
from ...advice import Finding
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import UNLABELLED, held_up, toll

ABOUT = About(
    "sessions wait to write to the server's log", policy.Nature.STALL, "the log", needs_host=True
)
_LEAST_LOOKS = 2


def signs(second: Second) -> Iterator[Signal]:
    if any(sleep.writes_log for sleep in second.interval.counters.sleeps):
        yield Signal(second.facts.activity.total.seconds_in([UNLABELLED]))


def find(facts: Facts) -> Iterator[Finding]:
    sleeps = [each for interval in facts.recording.intervals for each in interval.counters.sleeps]
    writing = [sleep for sleep in sleeps if sleep.writes_log]
    if len(writing) < max(_LEAST_LOOKS, len(sleeps) / 2):
        return
    paid = toll(facts, (UNLABELLED,), lambda _: True)
    yield Finding(
        kind="log_blocked",
        seconds=paid.seconds,
        pids=(),
        queries=paid.queries,
        events=paid.events,
        held_up=held_up(facts, paid),
        summary=f"On average {facts.load(paid.seconds):.1f} processes sleep outside any wait "
        f"event. {len(writing):,} of {len(sleeps):,} looks found one in a write to its standard "
        f"error, which is the server's log, in the kernel's {writing[-1].function}.",
        evidence={
            "kernel_function": writing[-1].function,
            "looks": len(sleeps),
            "looks_in_the_log": len(writing),
            "applications": paid.ranked("application"),
        },
        action="See to whatever takes the log: the logging collector and its disk, journald, or "
        "the container's runtime. If it is only slow, log less: log_statement, "
        "log_min_duration_statement. Ending these sessions won't help, since that is logged too.",
    )
