"""Puts pieces of a history together as a Recording. Rows are unpacked only when they are read."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import zstandard

from ..model import (
    HISTOGRAM_BUCKETS,
    PAGE_EVENT,
    STACK_SUM,
    Context,
    Counters,
    Counts,
    Frame,
    Header,
    Interval,
    Kind,
    Poll,
    Rows,
)
from ..store.codec import decode
from ..store.packed import PackedColumns
from ..store.shuffle import unshuffle_bytes
from .packing import Line
from .sums import Facts, RowSums, summed_facts
from .volume import Piece, Run, Second, Volume

__all__ = ["Assembly"]

_WITH_WAIT_EVENT = (Kind.WAIT, Kind.HOLD, Kind.ON_CPU, Kind.ASLEEP)
_FRAME_BITS = 20
_SPARE_EVENTS = 0x800000  # within a class, for events that the last run doesn't have
_MOST_LINES = 20_000


def _counts(facts: Facts) -> dict[str, Counts]:
    return {cache: Counts(*numbers) for cache, numbers in facts.get("counts", {}).items()}


class Assembly:
    """It is the Store of the recording too. Pieces must be added in the order of their times."""

    def __init__(
        self,
        header: Header,
        reading: Callable[[], AbstractContextManager[None]],
        frames: Callable[[Run], tuple[int, Mapping[int, Frame]]],
    ) -> None:
        """`frames` gives a number for the run, and its frames."""
        self.header, self._reading, self._frames_of = header, reading, frames
        self.intervals: list[Interval] = []
        self.polls: list[Poll] = []
        self._sources: list[
            tuple[Run, Callable[[], Sequence[Line]], Callable[[], Sequence[Second]]]
        ] = []
        self._contexts: dict[int, tuple[Volume, int]] = {}
        self._events: dict[Run, Mapping[int, int]] = {}
        self._last_sum = lru_cache(1)(lambda add_up: add_up())

    def add_second(self, run: Run, shift_ns: int, second: Second) -> None:
        """`shift_ns` turns the run's times into the recording's."""
        facts = second.facts
        counters = decode(Counters, facts.get("counters", {}))
        ids = self._ids(run.volume, {event.context for event in counters.overflow_events})
        events = tuple(
            replace(event, time_ns=event.time_ns + shift_ns, context=ids[event.context])
            for event in counters.overflow_events
        )
        counters = replace(counters, overflow_events=events) if events else counters
        self._add(run, facts["start"] + shift_ns, facts["end"] - facts["start"], facts, counters)
        self._sources.append((run, second.lines, lambda: [second]))
        self._add_polls(run, shift_ns, facts)

    def add_sum(
        self, run: Run, shift_ns: int, pieces: Sequence[Piece], most_contexts: int, clients: bool
    ) -> None:
        """Of pieces that follow each other with no gap."""
        each = [run.volume.facts(piece) for piece in pieces]
        facts = summed_facts(each)
        each = [{**known, "polls": ()} for known in each]

        def add_up() -> Sequence[Line]:
            run.volume.add_rows(sums := RowSums(facts, clients), pieces, each)
            return sums.lines(most_contexts, _MOST_LINES)

        def lines(part: int) -> Sequence[Line]:
            return [line for line in self._last_sum(add_up) if line[-1] == part]

        start_ns = facts["start"] + shift_ns
        seconds = partial(run.volume.seconds, run, facts["start"], facts["end"])
        for number, part in enumerate(facts["parts"]):
            self._add(run, start_ns, part["ns"], part, None)
            self._sources.append((run, partial(lines, number), list if number else seconds))
            start_ns += part["ns"]
        self._add_polls(run, shift_ns, facts)

    def _add(
        self, run: Run, start_ns: int, ns: int, facts: Facts, counters: Counters | None
    ) -> None:
        self.intervals.append(
            Interval(
                start_ns,
                start_ns + ns,
                _counts(facts),
                counters or Counters(),
                facts.get("lost", 0),
                number=len(self.intervals),
                shed=tuple(facts.get("shed", ())),
                sampled=facts.get("sampled", False),
                summed=counters is None,
            )
        )
        if run not in self._events:
            self._events[run] = self._renumbered(run.header.wait_events)

    def _add_polls(self, run: Run, shift_ns: int, facts: Facts) -> None:
        for poll in facts["polls"]:
            sample = decode(Poll, poll | {"settings": {}, "time_ns": poll["time_ns"] + shift_ns})
            if not self.polls or self.polls[-1].time_ns <= sample.time_ns:
                self.polls.append(replace(sample, settings=run.volume.settings(poll["settings"])))

    def _renumbered(self, names: Mapping[str, str]) -> dict[int, int]:
        """Wait events have other numbers in other versions of the server."""
        if names == self.header.wait_events:
            return {}
        known: dict[str, str] = {name: number for number, name in self.header.wait_events.items()}
        for number, name in names.items():
            known.setdefault(name, f"{int(number, 16) >> 24 << 24 | _SPARE_EVENTS + len(known):x}")
        more = {number: name for name, number in known.items()}
        self.header = replace(self.header, wait_events={**self.header.wait_events, **more})
        return {int(number, 16): int(known[name], 16) for number, name in names.items()}

    def _ids(self, volume: Volume, numbers: set[int]) -> Mapping[int, int]:
        ids = volume.context_ids(numbers)
        for number in numbers:
            self._contexts.setdefault(ids[number], (volume, number))
        return ids

    def rows(self, interval: Interval) -> Rows:
        run, read, _ = self._sources[interval.number]
        with self._reading():
            lines = read()
            ids = self._ids(run.volume, {line[0] for line in lines})
        if events := self._events[run]:
            lines = [
                (*x[:2], events.get(x[2], x[2]), *x[3:]) if x[7] in _WITH_WAIT_EVENT else x
                for x in lines
            ]
        size = 4 * HISTOGRAM_BUCKETS
        return Rows.of(
            [(ids[x[0]], *x[1:11], x[11].to_bytes(size, "little") if x[11] else b"") for x in lines]
        )

    def context(self, number: int) -> Context | None:
        if not (place := self._contexts.get(number)):
            return None
        with self._reading():
            return place[0].context(place[1])

    def columns(self, interval: Interval, cache: str, names: Sequence[str]) -> Mapping[str, bytes]:
        run, _, seconds = self._sources[interval.number]
        with self._reading():
            (second,) = seconds()
            blobs = {name: run.volume.bulk(second, f"{cache} {name}") for name in names}
            return dict(PackedColumns.of(blobs))

    def lookups(self, interval: Interval, cache: str) -> bytes:
        """A history has no hits."""
        return b""

    def page_events(self, interval: Interval) -> bytes:
        if not ((cache := interval.counters.data_cache) and cache.events):
            return b""
        run, _, seconds = self._sources[interval.number]
        with self._reading():
            (second,) = seconds()
            planes = zstandard.decompress(run.volume.bulk(second, "pages"))
            return unshuffle_bytes(planes, PAGE_EVENT.size)

    def frames(self) -> Mapping[int, Frame]:
        frames: dict[int, Frame] = {}
        with self._reading():
            for run in self._events:
                number, own = self._frames_of(run)
                base = number << _FRAME_BITS
                frames |= {
                    base + n: Frame(f.caller and base + f.caller, f.name) for n, f in own.items()
                }
        return frames

    def stack_sums(self, interval: Interval) -> bytes:
        run, _, seconds = self._sources[interval.number]
        weights: Counter[tuple[Any, ...]] = Counter()
        with self._reading():
            base, frames = self._frames_of(run)
            for second in seconds() if frames else ():
                if blob := run.volume.bulk(second, "stacks"):
                    for *key, weight in STACK_SUM.iter_unpack(zstandard.decompress(blob)):
                        weights[*key] += weight
            ids = self._ids(run.volume, {key[1] for key in weights})
        events = self._events[run]
        return b"".join(
            STACK_SUM.pack(
                (base << _FRAME_BITS) + frame, ids[n], pid, events.get(e, e), kind, weight
            )
            for (frame, n, pid, e, kind), weight in weights.items()
        )
