"""One second, as a kind of finding looks at it for signs of its mechanism."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pgsonde_probes.recording.model import Interval, Poll

from ..policy import Nature
from ._facts import Facts

GAP_NS = 10 * 10**9
"""A longer time with no sign ends an episode."""


class About(NamedTuple):
    """One kind of finding."""

    title: str
    """What is wrong, as a clause."""
    nature: Nature
    topic: str
    """What has been checked when it is not found. Kinds share these."""
    needs_exact: bool = False
    """Then find() is given only what the exact probes saw of an episode."""
    needs_sql: bool = False
    needs_host: bool = False
    """Whether its evidence is in the kernel or in shared memory, and so not in --mode sql."""


class Signal(NamedTuple):
    """The mechanism was at work in this second."""

    seconds: float = 0.0
    """What it cost in it, summed over all processes."""
    subject: str | None = None
    """Signs with different subjects make different episodes."""
    since_ns: int | None = None
    until_ns: int | None = None
    """If the episode is known to reach beyond this second."""


@dataclass(frozen=True)
class Second:
    """The facts have no sizes and no slots. Their samples begin with an older poll."""

    facts: Facts
    polls: Sequence[Poll]
    """Those that are new."""

    @property
    def interval(self) -> Interval:
        return self.facts.recording.intervals[0]

    @property
    def seconds(self) -> float:
        return self.interval.ns / 1e9
