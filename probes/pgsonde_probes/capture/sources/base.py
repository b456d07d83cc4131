"""The interface between the collector and its sources."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from ...probes import Probes
from ...rate_limiter import RateLimiter
from ...recording.model import (
    Context,
    Counters,
    Frame,
    Header,
    Interval,
    Note,
    ObjectKey,
    Poll,
    Table,
    Tick,
    WaitEvent,
)

__all__ = ["Capture", "Source", "TickBuilder"]


@dataclass
class Capture:
    """The options and the state that the sources of one collector share."""

    conninfo: str
    probes: Probes
    on_note: Callable[[Note], None]
    cleanup: ExitStack = field(default_factory=ExitStack)
    """The callbacks that release what the sources hold."""
    origin_ns: int = 0
    """The time on CLOCK_MONOTONIC from which the run's times count."""
    server_ended: bool = False
    pending: list[Poll | Note] = field(default_factory=list)
    """The polls and notes for the next tick, stamped with CLOCK_MONOTONIC."""

    def add(self, item: Poll | Note) -> None:
        """Queue a poll or a note for the next tick. A note is also shown to the user now."""
        self.pending.append(item)
        if isinstance(item, Note):
            self.on_note(item)

    def note(self, kind: str, text: str) -> None:
        """Show the user a note, and store it in the recording."""
        self.add(Note(time.monotonic_ns(), kind, text))

    def tell(self, kind: str, text: str) -> None:
        """Show the user a note that is not stored, since the recording shows it in another way."""
        self.on_note(Note(time.monotonic_ns(), kind, text))


@dataclass
class TickBuilder:
    """The parts of a Tick, while the sources add to them."""

    header: Header
    interval: Interval
    """The interval, without its `counters` and `tables`."""
    is_last: bool
    counters: Counters = field(default_factory=Counters)
    tables: dict[Table[Any], Sequence[Any]] = field(default_factory=dict)
    contexts: dict[int, Context] = field(default_factory=dict)
    names: dict[ObjectKey, str] = field(default_factory=dict)
    frames: dict[int, Frame] = field(default_factory=dict)
    wait_events: Sequence[WaitEvent] = ()

    @property
    def traces_syscalls(self) -> bool:
        """Whether the hook on system calls was attached throughout the interval."""
        return not self.interval.sampled and "slru_io" not in self.interval.shed

    def build(self, pending: Sequence[Poll | Note]) -> Tick:
        return Tick(
            replace(self.interval, counters=self.counters, tables=self.tables),
            polls=[item for item in pending if isinstance(item, Poll)],
            notes=[item for item in pending if isinstance(item, Note)],
            contexts=self.contexts,
            names=self.names,
            frames=self.frames,
            wait_events=self.wait_events,
        )


class Source:
    """One origin of the data in ticks. A subclass overrides the methods that it needs.

    The collector calls each method on all its sources in turn, in the order of their list. So a
    source may read what an earlier one has added to the header or to the tick. Slow preparations
    belong in the constructor, which runs before the first interval begins.
    """

    tables: Sequence[Table[Any]] = ()
    """The declared tables that the source fills."""
    period = 0.0
    """The fewest seconds between two runs of the source's costly work. 0 means every interval."""
    budget = math.inf
    """The share of the time that the source's costly work may take. Past it, the period grows."""
    failure: tuple[str, str] | None = None
    """The kind and start of a note, if the run should go on when fill() raises an OSError."""

    is_full = False
    """Set by a source that can hold no more events, to end the interval early."""
    is_finished = False
    """Set by a source to end the run."""

    def limiter(self) -> RateLimiter:
        """Return a new rate limiter with the source's period and budget."""
        return RateLimiter(self.period, self.budget)

    def start(self, header: Header) -> Header:
        """Begin collecting. Return the header with what the source knows about the run added."""
        return header

    def ready(self, header: Header) -> None:
        """Take the complete header, once every source has started."""

    def work(self, is_due: bool) -> float:
        """Do what can't wait for the interval's end, and return the seconds until the next call.

        `is_due` means that the interval ends right after this call.
        """
        return math.inf

    def flush(self) -> None:
        """Bring the source's counts up to date, just before the interval's end is timed."""

    def fill(self, tick: TickBuilder) -> None:
        """Add the source's data for the interval that has ended."""

    def finish(self, header: Header, tick: Tick) -> Tick:
        """React to the complete tick, and return it or an amended copy."""
        return tick

    def stop(self) -> None:
        """Prepare for the run's last tick."""
