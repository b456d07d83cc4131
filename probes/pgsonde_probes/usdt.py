"""The server's USDT probes: which it has, what they cost, and the budgets that detach them."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import IntEnum
from functools import cached_property

from .errors import PgsondeError
from .memory import UNREADABLE, Image
from .server import Server
from .tracer import Tracer

__all__ = ["BUDGET_SECONDS", "Group", "Usdt", "available_groups", "programs"]

BUDGET_SECONDS = 10.0
_MARGIN = 2  # a hit is timed in a tight loop, with warm caches and little work for the program
_TOO_FEW_TO_TIME = 100


class Group(IntEnum):
    HOLDS = 0
    OVERFLOWS = 1
    MULTIXACTS = 2
    HITS = 3
    DECODING = 4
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
}


def available_groups(server: Server) -> set[Group]:
    with suppress(*UNREADABLE), Image(server.pid) as image:
        return {group for group, probes in _PROGRAMS.items() if probes.keys() <= image.usdt_probes}
    return set()


def programs(groups: Iterable[Group]) -> list[str]:
    """The BPF programs to load for them."""
    names = [name for group in groups for name in _PROGRAMS[group].values()]
    return [f"pgsonde_{name}" for name in (*names, "timing")] if names else []


class Usdt:
    """A budget is a share of all CPUs' time over any ten seconds."""

    def __init__(self, tracer: Tracer, server: Server) -> None:
        self._tracer, self._binary = tracer, server.proc / "exe"
        self._cpus = len(os.sched_getaffinity(0))
        self._budgets: dict[Group, float | None] = {}
        self._history: deque[tuple[float, Mapping[Group, int]]] = deque()

    def __contains__(self, group: Group) -> bool:
        return group in self._budgets

    @cached_property
    def hit_seconds(self) -> float:
        """The least that one firing costs on this host."""
        return self._tracer.time_uprobe()

    def attach(self, group: Group, budget: float | None) -> None:
        try:
            for probe, name in _PROGRAMS[group].items():
                self._tracer.attach_usdt(group, self._binary, probe, f"pgsonde_{name}")
        except PgsondeError:
            self._tracer.detach_usdt(group)
            raise
        self._budgets[group] = budget

    def share_of_cpus(self, group: Group, seconds: float) -> float:
        """The least that it has cost, if it has been attached for so long."""
        return self._tracer.usdt_hits(group) * self.hit_seconds / (seconds * self._cpus)

    def enforce_budgets(self, on_spent: Callable[[Group], None]) -> None:
        now, hits = time.monotonic(), {g: self._tracer.usdt_hits(g) for g in self._budgets}
        self._history.append((now, hits if self._history else {}))
        while now - self._history[0][0] > BUDGET_SECONDS:
            self._history.popleft()
        for group, budget in list(self._budgets.items()):
            recent = hits[group] - self._history[0][1].get(group, 0)
            if budget is None or recent < _TOO_FEW_TO_TIME:
                continue
            if recent * self.hit_seconds * _MARGIN > budget * BUDGET_SECONDS * self._cpus:
                self._tracer.detach_usdt(group)
                del self._budgets[group]
                on_spent(group)
