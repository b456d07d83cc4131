"""What some wait events cost the statements that a client is waiting for."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from .. import policy
from ..activity.summary import StatementKey, Usage
from ._facts import Facts

UNLABELLED = "Other:Unlabelled"
_MAINTENANCE = re.compile(
    r"\s*(VACUUM|ANALY[SZ]E|CLUSTER|REINDEX|CHECKPOINT|CREATE\s+(UNIQUE\s+)?INDEX)\b", re.IGNORECASE
)
_DECODES = re.compile(
    r"pg_create_logical_replication_slot|\bpg_logical_slot_(get|peek)_", re.IGNORECASE
)
_BACKUPS = ("pg_dump", "pg_dumpall")
_CLIENTS = (None, "client backend", "parallel worker")
_MOST_HELD_UP = 100


@lru_cache(maxsize=4096)
def is_maintenance(text: str | None, application: str | None) -> bool:
    """Work that is meant to take long, and that no user waits for."""
    return application in _BACKUPS or bool(text and _MAINTENANCE.match(text))


@lru_cache(maxsize=4096)
def is_foreground(who: StatementKey) -> bool:
    """A client's work. Decoding has findings of its own."""
    is_client = who.backend_type in _CLIENTS or str(who.backend_type).startswith("type ")
    decodes = bool(who.text and _DECODES.search(who.text))
    return is_client and not decodes and not is_maintenance(who.text, who.application)


@dataclass
class WaitCost:
    """In seconds, summed over all processes."""

    events: tuple[str, ...] = ()
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """The part on a CPU, as in a read from the page cache."""
    payers: Counter[StatementKey] = field(default_factory=Counter)
    """In nanoseconds."""

    def ranked(self, part: str, limit: int = 5) -> tuple[str, ...]:
        """The values of one of Who's fields that pay most, down to a twentieth of all."""
        sums: Counter[str] = Counter()
        for who, ns in self.payers.items():
            if value := getattr(who, part):
                sums[value] += ns
        least = self.payers.total() / 20
        return tuple(value for value, ns in sums.most_common(limit) if ns >= least)

    @property
    def queries(self) -> tuple[str, ...]:
        return self.ranked("text")


def spelled(facts: Facts, *names: str) -> tuple[str, ...]:
    """Those of these events that were seen, as this server spells them. Give them in lower case."""
    return tuple(facts.event_names[name] for name in names if name in facts.event_names)


def time_in(usage: Usage, events: Iterable[str]) -> float:
    """Asleep, or on a CPU."""
    return sum(kind[e].ns for e in events for kind in (usage.waits, usage.busy) if e in kind) / 1e9


def toll(
    facts: Facts, events: tuple[str, ...], pays: Callable[[StatementKey], bool] = is_foreground
) -> WaitCost:
    result = WaitCost(events)
    for who, usage in facts.activity.queries.items():
        if (seconds := time_in(usage, events)) and pays(who):
            result.seconds += seconds
            result.cpu_seconds += seconds - usage.seconds_in(events)
            result.payers[who] += round(seconds * 1e9)
    return result


def costly_toll(facts: Facts, events: tuple[str, ...], least_share: float = 0.0) -> WaitCost | None:
    """Of a routine wait, if the policy would call it costly and it has that share too."""

    def is_enough(seconds: float, cpu_seconds: float) -> bool:
        share = facts.share(seconds, cpu_seconds)
        return share >= least_share and policy.is_costly(facts.load(seconds), share)

    seconds = time_in(total := facts.activity.total, events)
    if not (seconds and is_enough(seconds, seconds - total.seconds_in(events))):
        return None
    result = toll(facts, events)
    return result if is_enough(result.seconds, result.cpu_seconds) else None


def is_beside_the_queue(facts: Facts, paid: WaitCost) -> bool:
    """While more time goes to the queue for a CPU, a wait is mostly for someone in that queue."""
    asleep = paid.seconds - paid.cpu_seconds
    return paid.cpu_seconds < asleep < facts.activity.total.queued_ns / 1e9


def _weights(facts: Facts, paid: WaitCost) -> dict[int, float]:
    """Samples of time on a CPU don't tell their process, so then all of a client's time counts."""
    backends = facts.activity.backends.items()
    if 2 * paid.cpu_seconds > paid.seconds:
        return {pid: usage.seconds for pid, usage in backends if is_foreground(usage.who)}
    return {pid: seconds for pid, usage in backends if (seconds := usage.seconds_in(paid.events))}


def busy_share(facts: Facts, paid: WaitCost) -> float:
    """For how much of their time the sessions that pay are active at all."""
    weights, backends = _weights(facts, paid), facts.activity.backends
    busy = sum(weight * backends[pid].seconds for pid, weight in weights.items())
    return facts.load(busy / (sum(weights.values()) or 1))


def holds_up(facts: Facts, paid: WaitCost) -> bool:
    """By the policy. While the CPUs are full, so does any time on one."""
    load, cpus, total = facts.load(paid.seconds), facts.recording.header.cpus, facts.activity.total
    if 2 * paid.cpu_seconds > paid.seconds and policy.cpus_are_full(
        facts.load(total.cpu_ns / 1e9), facts.load(total.queued_ns / 1e9)
    ):
        return True
    return policy.holds_up(load, busy_share(facts, paid), cpus)


def held_up(facts: Facts, paid: WaitCost) -> tuple[int, ...]:
    """The processes that pay most."""
    weights = _weights(facts, paid)
    return tuple(sorted(weights, key=lambda pid: -weights[pid])[:_MOST_HELD_UP])
