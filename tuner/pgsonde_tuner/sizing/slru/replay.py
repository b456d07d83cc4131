"""Replays an SLRU's events through the simulators in native/, for many sizes in one pass."""

import ctypes
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, fields

from pgsonde_probes.recording.model import (
    BANK_SLOTS,
    MAX_BUFFERS,
    Events,
    Recording,
    RecordingError,
)

from .. import bindings
from ..library import library

__all__ = ["Prediction", "Profile", "replay", "replay_lookups"]

_OP_RESIDENT = bytes([bindings.Op.RESIDENT])
_UNLIMITED = 2**64 - 1


@dataclass(frozen=True)
class Prediction:
    """The predicted reads of an SLRU at one size."""

    certain: int
    """The reads that this size would have had, no matter what was cached before the recording."""
    uncertain: int
    """The first reads of pages that this size may or may not have held before the recording."""
    likely: int
    """The number of the uncertain reads that this size would probably have had."""


@dataclass(frozen=True)
class Profile:
    """The numbers of distinct pages in an SLRU's recorded events, by how they were used."""

    read_once: int = 0
    read_twice: int = 0
    created: int = 0
    early: int = 0
    """The number of distinct pages that were in use in the first half of the recording."""
    late: int = 0


def _prediction(result: bindings.Prediction) -> Prediction:
    return Prediction(result.certain, result.uncertain, result.likely)


def _check(succeeded: object) -> None:
    if not succeeded:
        raise RecordingError("not enough memory to replay this recording; use a shorter one")


def _check_sizes(sizes: Sequence[int]) -> None:
    if not all(0 < size <= MAX_BUFFERS and size % BANK_SLOTS == 0 for size in sizes):
        raise ValueError(f"sizes must be multiples of {BANK_SLOTS} up to {MAX_BUFFERS}")


def _early_events(recording: Recording, events: Events) -> int:
    """Estimate how many of an interval's events are in the first half of the window."""
    middle_ns = (recording.intervals[0].start_ns + recording.intervals[-1].end_ns) // 2
    start_ns, end_ns = events.interval.start_ns, events.interval.end_ns
    return events.count * max(0, middle_ns - start_ns) // max(1, end_ns - start_ns)


def replay(
    recording: Recording, cache: str, sizes: Sequence[int], max_reads: int = _UNLIMITED
) -> tuple[dict[int, Prediction], Profile]:
    """Simulate an SLRU at each size. Return the predictions by size, and a profile of its pages.

    Each size is a multiple of 16 buffers (one bank), and no smaller than the recorded size. A size
    that would have more than `max_reads` is dropped early, and left out. If every size is dropped,
    the profile is incomplete.
    """
    _check_sizes(sizes)
    native = library()
    handle = native.replay_new(array("I", sizes).tobytes(), len(sizes), max_reads)
    _check(handle)
    try:
        resident = recording.header.caches[cache].resident or ()
        slots = array("I", [slot % 2**32 for slot, _ in resident]).tobytes()
        pages = array("Q", [page % 2**64 for _, page in resident]).tobytes()
        count = len(resident)
        _check(native.replay_feed(handle, pages, slots, _OP_RESIDENT * count, count, count))
        # One batch is replayed, outside the GIL, while the next is decompressed.
        with ThreadPoolExecutor(1) as worker:
            fed = None
            for events in recording.events(cache, ("page", "slot", "op")):
                _check(fed is None or fed.result())
                if native.replay_has_given_up(handle):
                    break
                columns = (events.columns[name] for name in ("page", "slot", "op"))
                early = _early_events(recording, events)
                fed = worker.submit(native.replay_feed, handle, *columns, events.count, early)
            _check(fed is None or fed.result())
        predictions, profile = (bindings.Prediction * len(sizes))(), bindings.Profile()
        _check(native.replay_finish(handle, predictions, ctypes.byref(profile)))
    finally:
        native.replay_free(handle)
    by_size = {
        size: _prediction(row)
        for size, row in zip(sizes, predictions, strict=True)
        if row.certain <= max_reads
    }
    return by_size, Profile(**{f.name: getattr(profile, f.name) for f in fields(Profile)})


def replay_lookups(recording: Recording, cache: str, sizes: Sequence[int]) -> dict[int, Prediction]:
    """Predict an SLRU's reads at sizes below the recorded size. This needs traced hits."""
    _check_sizes(sizes)
    native = library()
    # The latest page is never evicted. It has the highest number, except just after a wraparound.
    resident = recording.header.caches[cache].resident or ()
    latest = max((page for _, page in resident), default=2**64 - 1)
    with ExitStack() as stack:
        models = {}
        for size in sizes:
            models[size] = native.lookups_new(size, latest)
            _check(models[size])
            stack.callback(native.lookups_free, models[size])
        for interval in recording.intervals if sizes else ():
            if cache in interval.lookups:
                values = interval.blobs[f"{cache} lookups"]
                for model in models.values():
                    native.lookups_feed(model, values, len(values) // 8)
        predictions = {}
        for size, model in models.items():
            native.lookups_finish(model, ctypes.byref(result := bindings.Prediction()))
            predictions[size] = _prediction(result)
        return predictions
