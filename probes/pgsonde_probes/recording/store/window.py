"""The last few ticks of a live server, in the shape of a recording. Its memory is bounded."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..model import Context, Frame, Header, Interval, Note, ObjectKey, Recording, Rows, Tick

__all__ = ["Window", "standing"]

# The kernel announces a context that is in use at least every 64 intervals, 200 in each at most.
_MAX_CONTEXTS = 20_000
_MAX_NAMES = 20_000
# These notes take back those.
_UNDOES = {"sql_restored": ("no_sql", "sql_lost", "sql_slow")}
_PASSING = ("sql_restored", "promoted")


def standing(notes: Iterable[Note], since_ns: int) -> list[Note]:
    """Those from that time on, after the earlier ones that still held then."""
    held: dict[str, Note] = {}
    later = []
    for note in notes:
        if note.time_ns >= since_ns:
            later.append(note)
            continue
        for kind in _UNDOES.get(note.kind, ()):
            held.pop(kind, None)
        if note.kind not in _PASSING:
            held[note.kind] = note
    return [*held.values(), *later]


@dataclass(frozen=True)
class _Memory:
    ticks: Mapping[int, Tick]
    contexts: Mapping[int, Context]

    def columns(self, interval: Interval, cache: str, names: Sequence[str]) -> Mapping[str, bytes]:
        columns = self.ticks[interval.number].columns[cache]
        return {name: columns[name] for name in names}

    def lookups(self, interval: Interval, cache: str) -> bytes:
        return self.ticks[interval.number].lookups[cache]

    def page_events(self, interval: Interval) -> bytes:
        return self.ticks[interval.number].page_events

    def rows(self, interval: Interval) -> Rows:
        return self.ticks[interval.number].rows

    def context(self, number: int) -> Context | None:
        return self.contexts.get(number)

    def frames(self) -> Mapping[int, Frame]:
        """A window keeps no stacks."""
        return {}

    def stack_sums(self, interval: Interval) -> bytes:
        return b""


class Window:
    """Keeps the last `length` ticks, and the contexts and names that they may refer to."""

    def __init__(self, header: Header, length: int) -> None:
        self._header = header
        self._ticks: deque[Tick] = deque(maxlen=length)
        self._contexts: OrderedDict[int, Context] = OrderedDict()
        self._names: OrderedDict[ObjectKey, str] = OrderedDict()
        self._notes: dict[str, Note] = {}

    def append(self, tick: Tick) -> None:
        if len(self._ticks) == self._ticks.maxlen:
            self._header = self._header.later()
            for note in self._ticks[0].notes:
                if note.kind in _PASSING and self._notes.get(note.kind) is note:
                    del self._notes[note.kind]
        self._ticks.append(tick)
        for note in tick.notes:
            self._notes[note.kind] = note
            for kind in _UNDOES.get(note.kind, ()):
                self._notes.pop(kind, None)
        for number, context in tick.contexts.items():
            self._contexts[number] = context
            self._contexts.move_to_end(number)
        self._names |= tick.names
        self._header = self._header.with_events(tick.names)
        for known, limit in ((self._contexts, _MAX_CONTEXTS), (self._names, _MAX_NAMES)):
            while len(known) > limit:
                known.popitem(last=False)

    def recording(self) -> Recording:
        """A snapshot that later ticks don't disturb."""
        return Recording(
            header=self._header,
            intervals=[tick.interval for tick in self._ticks],
            polls=[sample for tick in self._ticks for sample in tick.polls],
            notes=list(self._notes.values()),
            complete=True,
            names=self._names,
            store=_Memory({tick.interval.number: tick for tick in self._ticks}, self._contexts),
        )
