"""The server's USDT probes: which it has, what they cost, and the budgets that detach them."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import IntEnum
from functools import cached_property

from ..bpf.tracer import Tracer
from ..errors import PgsondeError
from ..probes import Probes
from ..server import Server
from ..server.layout import Layout
from ..server.memory import UNREADABLE, Image

__all__ = [
    "BUDGET_SECONDS",
    "Budgets",
    "Group",
    "Usdt",
    "asked_for",
    "available_groups",
    "choose_groups",
    "programs",
]

BUDGET_SECONDS = 10.0
_MARGIN = 2  # a hit is timed in a tight loop, with warm caches and little work for the program
_TOO_FEW_TO_TIME = 100
_CAUSES_BUDGET = 0.01
_DECODING_BUDGET = 0.05
_REST_SECONDS = 300


class Group(IntEnum):
    HOLDS = 0
    OVERFLOWS = 1
    MULTIXACTS = 2
    HITS = 3
    DECODING = 4
    CSN_LOOKUPS = 5
    CSN_EVICTIONS = 6
    """All but the first need a patched server."""


# Each probe's program, in the order of attaching: no hold must begin without being seen to end.
_PROGRAMS = {
    Group.HOLDS: {
        "lwlock__release": "release",
        "lwlock__acquire": "acquire",
        "lwlock__condacquire": "acquire",
        "lwlock__acquire__or__wait": "acquire",
    },
    Group.OVERFLOWS: {"subxact__overflow": "overflow"},
    Group.MULTIXACTS: {"multixact__create": "multixact"},
    Group.HITS: {"slru__zero": "zero", "slru__read": "read", "slru__hit": "hit"},
    Group.DECODING: {
        "snapbuild__build": "snapshot",
        "snapbuild__state": "state",
        "reorderbuffer__spill": "spill",
        "reorderbuffer__stream": "stream",
    },
    Group.CSN_LOOKUPS: {"csnlog__lookup": "csn_lookup"},
    Group.CSN_EVICTIONS: {"csn__cache__evict": "csn_eviction"},
}
_FEATURES = {
    Group.OVERFLOWS: "overflow_events",
    Group.MULTIXACTS: "multixact_creation",
    Group.HITS: "hits",
    Group.DECODING: "decoding_events",
    Group.CSN_LOOKUPS: "csn_lookups",
    Group.CSN_EVICTIONS: "csn_evictions",
}
# Those that a user has to ask for: the kind of their note, their name, and when they fire.
_COSTLY = {
    Group.HOLDS: ("deep", "deep tracing", "LWLock acquisition and release"),
    Group.HITS: ("hits", "tracing hits", "SLRU lookup"),
}
_WHEN_SPENT = {
    Group.HOLDS: "Deep tracing has spent its budget, and detached. Waits are still traced.",
    Group.OVERFLOWS: "The probe on overflows passed {:.0%} of the CPUs, and was detached.",
    Group.MULTIXACTS: "The probe on multixact creation passed {:.0%} of the CPUs, and was "
    "detached; its counts stop there.",
    Group.DECODING: "The probes on decoding passed {:.0%} of the CPUs, and were detached; "
    "snapshots and streams are counted up to there.",
    Group.CSN_LOOKUPS: "The probe on lookups in pg_csnlog passed {:.0%} of the CPUs, and was "
    "detached; their count stops there.",
    Group.CSN_EVICTIONS: "The probe on the visibility cache's evictions passed {:.0%} of the CPUs, "
    "and was detached; their count stops there.",
    Group.HITS: "Tracing hits has spent its budget, so the recording ends.",
}

Budgets = dict[Group, float | None]
"""Each a share of all CPUs' time over any ten seconds."""


def available_groups(server: Server) -> set[Group]:
    with suppress(*UNREADABLE), Image(server.pid) as image:
        return {group for group, probes in _PROGRAMS.items() if probes.keys() <= image.usdt_probes}
    return set()


def choose_groups(server: Server, probes: Probes, layout: Layout) -> Budgets:
    available = available_groups(server)
    budgets: Budgets = {}
    if probes.causes and layout.wait_event_pointer:
        wanted = {Group.OVERFLOWS, Group.MULTIXACTS}
        wanted |= {Group.CSN_LOOKUPS, Group.CSN_EVICTIONS} if server.has_csnlog else set()
        budgets |= dict.fromkeys(available & wanted, _CAUSES_BUDGET)
    if layout.slot_pointer and Group.DECODING in available:
        budgets[Group.DECODING] = _DECODING_BUDGET
    if probes.hold_budget is not None:
        if not (layout.wait_event_pointer and Group.HOLDS in available):
            raise PgsondeError(f"{server} has no USDT probes; they need --enable-dtrace")
        budgets[Group.HOLDS] = probes.hold_budget
    if probes.hits:
        if Group.HITS not in available:
            raise PgsondeError(
                f"{server} has no probe on SLRU hits; --hits needs pgsonde's patched PostgreSQL. "
                "Without it, sizes from the current one up are still predicted"
            )
        budgets[Group.HITS] = probes.hits_budget
    return budgets


def asked_for(budgets: Budgets) -> Budgets:
    """The groups that the user named, without which the command makes no sense."""
    return {group: budget for group, budget in budgets.items() if group in _COSTLY}


def programs(groups: Iterable[Group]) -> list[str]:
    """The BPF programs to load for them."""
    names = [name for group in groups for name in _PROGRAMS[group].values()]
    return [f"pgsonde_{name}" for name in (*names, "timing")] if names else []


class Usdt:
    """The chosen groups. One leaves when it can't be attached, or has spent its budget.

    Under a safety valve, one that has spent its budget only rests.
    """

    def __init__(
        self,
        tracer: Tracer,
        server: Server,
        budgets: Budgets,
        note: Callable[[str, str], None],
        rests: bool,
    ) -> None:
        self._tracer, self._binary, self._note = tracer, server.proc / "exe", note
        self._budgets = dict(budgets)
        self._rests = rests
        self._enough_to_time: float = _TOO_FEW_TO_TIME
        self._resting: dict[Group, tuple[float, float | None]] = {}
        self._cpus = len(os.sched_getaffinity(0))
        self._history: deque[tuple[float, Mapping[Group, int]]] = deque()

    def __contains__(self, group: Group) -> bool:
        return group in self._budgets

    @property
    def features(self) -> list[str]:
        return [feature for group, feature in _FEATURES.items() if group in self]

    @property
    def resting(self) -> list[str]:
        """The features that are off for now."""
        return [_FEATURES[group] for group in self._resting]

    def seconds(self) -> float:
        """About the CPU time that the groups which a valve can shed have taken."""
        hits = sum(self._tracer.usdt_hits(group) for group in Group if group not in _COSTLY)
        return self._cost(hits)

    def _cost(self, hits: int) -> float:
        """In seconds. No budget can be kept without it, so a failure detaches the groups."""
        try:
            return hits * self._hit_seconds * _MARGIN if hits >= self._enough_to_time else 0.0
        except PgsondeError as error:
            self._enough_to_time = math.inf
            for group in (*self._budgets, *self._resting):
                self._give_up(group, f"was detached, as its cost could not be measured: {error}")
            return 0.0

    def rest(self, until: float) -> None:
        """Detaches those groups until that time.monotonic()."""
        for group in self._budgets.keys() - _COSTLY.keys():
            self._rest(group, until)

    def _rest(self, group: Group, until: float) -> None:
        self._resting[group] = until, self._budgets[group]
        self._detach(group)

    def wake(self) -> None:
        """Attaches the groups that have rested for long enough."""
        for group, (until, budget) in list(self._resting.items()):
            if time.monotonic() >= until:
                del self._resting[group]
                self._budgets[group] = budget
                self._attach(group)

    @cached_property
    def _hit_seconds(self) -> float:
        """The least that one firing costs on this host."""
        return self._tracer.time_uprobe()

    def state_costs(self) -> None:
        for group in _COSTLY.keys() & self._budgets.keys():
            (kind, what, when), share = _COSTLY[group], self._budgets[group]
            limit = "; --hits-budget sets a limit"
            if share is not None:
                limit = f", so it detaches past {share * 100:g}% of the CPUs"
                limit += f" over {BUDGET_SECONDS:.0f} s"
            self._note(
                kind,
                f"On this host, {what} costs at least {self._hit_seconds * 1e6:.1f} µs on every "
                f"{when}, in all servers that run this binary. That can be most of a busy "
                f"server's time{limit}.",
            )

    def state_total(self, seconds: float) -> None:
        if hits := self._tracer.usdt_hits(Group.HITS):
            share = hits * self._hit_seconds / (seconds * self._cpus)
            self._note("hits_cost", f"Tracing hits took at least {share:.1%} of the CPUs.")

    def attach(self) -> None:
        for group in list(self._budgets):
            self._attach(group)

    def _attach(self, group: Group) -> None:
        try:
            for probe, name in _PROGRAMS[group].items():
                self._tracer.attach_usdt(group, self._binary, probe, f"pgsonde_{name}")
        except PgsondeError as error:
            if group in _COSTLY:
                raise
            self._give_up(group, f"was not attached: {error}")

    def _give_up(self, group: Group, why: str) -> None:
        self._detach(group)
        self._resting.pop(group, None)
        self._note(f"no_{_FEATURES[group]}", f"The USDT probe for {_FEATURES[group]} {why}.")

    def _detach(self, group: Group) -> None:
        self._tracer.detach_usdt(group)
        self._budgets.pop(group, None)

    def enforce_budgets(self) -> None:
        now, hits = time.monotonic(), {group: self._tracer.usdt_hits(group) for group in Group}
        self._history.append((now, hits if self._history else {}))
        while now - self._history[0][0] > BUDGET_SECONDS:
            self._history.popleft()
        for group, budget in list(self._budgets.items()):
            recent = hits[group] - self._history[0][1].get(group, 0)
            if budget is not None and self._cost(recent) > budget * BUDGET_SECONDS * self._cpus:
                if self._rests and group not in _COSTLY:
                    self._rest(group, now + _REST_SECONDS)
                    continue
                self._detach(group)
                kind = _FEATURES.get(group) or _COSTLY[group][0]
                self._note(f"{kind}_detached", _WHEN_SPENT[group].format(budget))
