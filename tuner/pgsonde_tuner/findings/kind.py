"""The types that the module of a kind of finding declares and returns."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from pgsonde_probes.recording.model import WAIT_TIME, Dataset, Transaction

from ..advice import Peak
from ..policy import Nature as Nature
from ..policy import Severity
from .actions import Action

GAP_NS = 10 * 10**9
"""An episode ends when it has had no signal for longer than this."""
GAP_SECONDS = GAP_NS / 1e9
MAX_HELD_UP = 100
"""The most waiting processes that a finding lists."""


class FindingKind(NamedTuple):
    """The description of one kind of finding."""

    title: str
    """What is wrong, as a clause in lower case."""
    nature: Nature
    topic: str
    """The topic that the verdict lists as checked. Several kinds can share one."""
    needs: Set[Dataset] = {WAIT_TIME}
    """The data without which the kind can be missed, so that its topic counts as unchecked.

    A kind that needs EXACT_PROBES is diagnosed only from the part of an episode that they covered.
    """
    is_state: bool = False
    """Whether it is a state with no cost, which is ranked by its severity alone."""


class Signal(NamedTuple):
    """An indication that a kind's mechanism was at work in one interval."""

    seconds: float = 0.0
    """The time that it cost in the interval, summed over all processes."""
    subject: str | None = None
    """What it concerns, such as a slot. Signals with different subjects make different episodes."""
    since_ns: int | None = None
    """The episode's start, if that is known to be before the interval."""
    until_ns: int | None = None
    """The episode's end, if that is known to be after the interval."""


class Cost(NamedTuple):
    """The time that an episode cost, and who lost it. Finding describes the fields."""

    seconds: float = 0.0
    events: tuple[str, ...] = ()
    queries: tuple[str, ...] = ()
    held_up: tuple[int, ...] = ()
    cpu_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What a kind's module makes of an episode. It becomes a Finding if the policy reports it."""

    summary: str
    evidence: Mapping[str, object]
    """An instance of the module's TypedDict `Evidence`."""
    action: Action | str
    cost: Cost = Cost()  # noqa: RUF009
    culprit: Transaction | None = None
    """The one session that is responsible. It supplies `pids` and `culprit_queries`."""
    pids: tuple[int, ...] = ()
    queries: tuple[str, ...] | None = None
    """The statements to show, if they are not those of the cost."""
    culprit_queries: tuple[str, ...] = ()
    victim_queries: tuple[str, ...] = ()
    """The statements that lose time. By default, those of `queries` that are not culprits."""
    subject: str | None = None
    """The finding's subject. By default, that of the episode's signals."""
    severity: Severity = Severity.INFO
    """The lowest severity to report, for a state that has no cost."""
    seconds_left: float | None = None
    failures: int = 0
    span: tuple[float, float] = (0.0, 0.0)
    """The start and end in seconds since 1970, if they are not those of the episode's signals."""
    peak: Peak | None = None
    """The worst second, if it is not that of the episode's signals."""
