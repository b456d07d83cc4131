"""The time that one kind's signals cover."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Load(NamedTuple):
    """The mean number of processes that lost time in one interval."""

    end_ns: int
    processes: float


@dataclass(eq=False)
class CandidateEpisode:
    """A period with signals of one kind and subject. It is an episode if it gets a finding."""

    kind: str
    subject: str | None
    start_ns: int
    end_ns: int
    loads: list[Load] = field(default_factory=list)
