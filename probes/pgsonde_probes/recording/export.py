"""Writes parts of a recording or of a history to a new recording."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from .model import (
    COLUMNS,
    ROW_KEY,
    STACK_SUM,
    Header,
    Note,
    Recording,
    RecordingError,
    Stacks,
    Tick,
)
from .store.checksums import compact_json
from .store.output import draft_of
from .store.schema import EPISODES
from .store.window import standing
from .store.writer import Writer

__all__ = ["export"]


def _ticks(part: Recording, told: set[int]) -> Iterator[Tick]:
    """`told` has the contexts that earlier ones brought."""
    store, polls = part.store, list(reversed(part.polls))
    for interval in part.intervals:
        rows, sums = store.rows(interval), store.stack_sums(interval)
        columns = {
            cache: dict.fromkeys(COLUMNS, b"")
            if interval.summed
            else store.columns(interval, cache, tuple(COLUMNS))
            for cache in interval.counts
        }
        used = {key[0] for key in ROW_KEY.iter_unpack(rows.keys)}
        used |= {each[1] for each in STACK_SUM.iter_unpack(sums)}
        used |= {event.context for event in interval.counters.overflow_events}
        contexts = {n: found for n in used - told if (found := store.context(n))}
        told |= contexts.keys()
        due = []
        while polls and (polls[-1].time_ns <= interval.end_ns or interval is part.intervals[-1]):
            due.append(polls.pop())
        lookups = {cache: store.lookups(interval, cache) for cache in interval.lookups}
        stacks = Stacks(sums=sums)
        tick = Tick(interval, columns, due, (), rows, contexts, lookups=lookups, stacks=stacks)
        yield replace(tick, page_events=store.page_events(interval))


def _is_same_run(before: Recording, after: Recording) -> bool:
    """A gap in which only pgsonde was away stays a gap in one run."""
    same = replace(before.header, started_at=0) == replace(after.header, started_at=0)
    in_order = before.span[1] <= after.span[0] + 1e-3
    return same and in_order and before.run == after.run and not before.server_stopped


def export(parts: Iterable[Recording], path: Path) -> float:
    """Returns the seconds that were written. The file gets its name only once it is whole."""
    seconds, writer, before = 0.0, None, None
    contexts: set[int] = set()
    with draft_of(path) as draft:
        try:
            for part in parts:
                if not (before and _is_same_run(before, part)):
                    origin, frames, told = part.span[0], set[int](), set[tuple[str, str]]()
                    writer, end_ns = (
                        _begin(writer, draft, replace(part.header, started_at=origin)),
                        0,
                    )
                assert writer
                notes = list(standing(part.notes, part.intervals[0].start_ns))
                if part.episodes is not None:
                    notes.append(Note(0, EPISODES, compact_json(part.episodes)))
                notes = [note for note in notes if (note.kind, note.text) not in told]
                told |= {(note.kind, note.text) for note in notes}
                new_frames = {n: f for n, f in part.store.frames().items() if n not in frames}
                frames |= new_frames.keys()
                # Times as floats are a little off, which must leave no gap and no overlap.
                start_ns = round((part.span[0] - origin) * 1e9)
                shift_ns = part.intervals[0].start_ns - (
                    start_ns if start_ns > end_ns + 10**6 else end_ns
                )
                for number, tick in enumerate(_ticks(part, contexts)):
                    if number == 0:
                        stacks = replace(tick.stacks, new_frames=new_frames)
                        tick = replace(tick, notes=notes, names=part.names, stacks=stacks)
                    writer.append(tick.earlier(shift_ns))
                end_ns, before = part.intervals[-1].end_ns - shift_ns, part
                seconds += part.seconds
            if not writer:
                raise RecordingError("there is no whole second, or minute, in that range")
            writer.mark_complete()
        except RecordingError as error:
            message = str(error).replace(str(draft), str(path)).partition(" Its first ")[0]
            raise RecordingError(message) from None
        finally:
            if writer:
                writer.close()
    return seconds


def _begin(writer: Writer | None, draft: Path, header: Header) -> Writer:
    if writer:
        writer.begin_run(header)
    return writer or Writer(draft, header, overwrite=True)
