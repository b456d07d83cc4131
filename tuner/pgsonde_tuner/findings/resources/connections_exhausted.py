"""All the connections that the server, a role or a database allows are taken, or nearly."""

from collections.abc import Iterator
from dataclasses import asdict

from pgsonde_probes.recording.model import ConnectionGroup, Connections

from ...advice import Finding
from ...policy import Nature
from .. import actions
from .._facts import Facts
from .._signs import About, Second, Signal

ABOUT = About("the connections run out", Nature.HAZARD, "connections")
_NEARLY_FULL = 0.95
_LEAST_LIMIT = 3  # a lower one is there to be reached
_CROWDS_NAMED = 3


def _looks(facts: Facts) -> list[tuple[int, Connections]]:
    """Those that found it nearly full, each with its time."""
    recording = facts.recording
    looks = [(sample.time_ns, sample.connections) for sample in recording.polls]
    looks += [(interval.end_ns, interval.counters.connections) for interval in recording.intervals]
    full = (
        (time_ns, seen)
        for time_ns, seen in looks
        if seen and seen.limit >= _LEAST_LIMIT and seen.used >= _NEARLY_FULL * seen.limit
    )
    return sorted(full, key=lambda look: look[0])


def signs(second: Second) -> Iterator[Signal]:
    seen = second.interval.counters.connections or any(poll.connections for poll in second.polls)
    if seen and _looks(second.facts):
        yield Signal()


def _describe(crowd: ConnectionGroup) -> str:
    who = (crowd.application or "an unnamed application") + f" as {crowd.role}" * bool(crowd.role)
    if not crowd.state:  # then its address is hidden too
        return f"{crowd.count:,} in an unknown state, of {who}"
    return f"{crowd.count:,} {crowd.state}, of {who} from {crowd.client or 'a local socket'}"


def find(facts: Facts) -> Iterator[Finding]:
    if not (looks := _looks(facts)):
        return
    time_ns, fullest = max(looks, key=lambda look: (min(1, look[1].used / look[1].limit), look[0]))
    free, seconds = max(0, fullest.limit - fullest.used), (looks[-1][0] - looks[0][0]) / 1e9
    grown = looks[-1][1].used - looks[0][1].used
    left = 0.0 if not free else free * seconds / grown if grown > 1 and seconds else None
    owner = "the server allows, besides the reserved ones"
    if fullest.role or fullest.database:
        owner = f"role {fullest.role}" if fullest.role else f"database {fullest.database}"
        owner += " may have"
        if grown <= 1 and all(crowd.state == "idle" for crowd in fullest.crowds[:1]):
            left = None  # a pool may be meant to be that large
    taken = f"{fullest.used:,} of the" if free else "All"
    crowds = fullest.crowds[:_CROWDS_NAMED]
    action = actions.free_connections(crowds[0] if crowds else None, facts.recording.time(time_ns))
    yield Finding(
        kind="connections_exhausted",
        seconds=0.0,
        seconds_left=left,
        pids=crowds[0].pids if crowds else (),
        queries=(),
        summary=f"{taken} {fullest.limit:,} connections that {owner}{',' * owner.endswith('ones')} "
        f"are taken{'' if free else ', so a new one would be refused'}: "
        f"{'; '.join(map(_describe, crowds)) or 'by whom was not seen'}.",
        evidence={
            "used": fullest.used,
            "limit": fullest.limit,
            "role": fullest.role,
            "database": fullest.database,
            "holders": [asdict(crowd) for crowd in fullest.crowds],
        },
        action=action.text,
        statements=action.statements,
    )
