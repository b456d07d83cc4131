"""WAL archiving fails or can't keep up, so no WAL can be removed."""

from collections.abc import Iterator
from typing import TypedDict

from pgsonde_probes.recording.model import POLLS

from ...words import amount, span
from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations

KIND = FindingKind("WAL is not being archived", Nature.HAZARD, "archiving", {POLLS})
_LEAST_FAILING_POLLS = 3
_LEAST_GROWTH_BYTES, _LARGE_BYTES = 128 << 20, 1 << 30


class Evidence(TypedDict):
    failing_file: str | None
    lag_bytes: int
    lag_bytes_per_second: int
    free_disk_bytes: int | None


def signals(data: IntervalObservations) -> Iterator[Signal]:
    if any(poll.archiver for poll in data.new_polls):
        yield Signal()


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    seen = [(poll, poll.archiver) for poll in data.recording.polls if poll.archiver]
    if not seen:
        return
    (first, earliest), (poll, archiver) = seen[0], max(seen[::-1], key=lambda p: p[1].lag_bytes)
    grown = archiver.lag_bytes - earliest.lag_bytes
    failing = [each.failing_file for _, each in seen if each.failing_file]
    file = failing[-1] if len(failing) >= _LEAST_FAILING_POLLS else None
    if not (file or grown >= _LEAST_GROWTH_BYTES or archiver.lag_bytes >= _LARGE_BYTES):
        return
    rate = grown * 1e9 / max(1, poll.time_ns - first.time_ns)
    left = poll.wal_free_bytes / rate if rate and poll.wal_free_bytes is not None else None
    summary = f"Archiving of {file} keeps failing." if file else "Archiving doesn't keep up."
    if (archiver.idle_seconds or 0) >= 1:
        summary += f" The last file was archived {span(archiver.idle_seconds or 0)} before."
    if archiver.lag_bytes:
        summary += f" {amount(archiver.lag_bytes)} of WAL wait for it"
        summary += f", and {amount(rate)} more per second." if rate else "."
    if left is not None:
        summary += f" At this rate the disk is full in {span(left)}."
    action = "See why archive_command, or the archive_library, is slow or hangs."
    if file:
        action = "Mend archive_command, or the place that it writes to. The log has its error."
    if not data.whole.polls[-1].archiver:
        action, left = "It has since caught up.", None
    yield Diagnosis(
        seconds_left=left,
        summary=summary,
        evidence=Evidence(
            failing_file=file,
            lag_bytes=archiver.lag_bytes,
            lag_bytes_per_second=round(rate),
            free_disk_bytes=poll.wal_free_bytes,
        ),
        action=f"{action} Never remove files from pg_wal by hand. A command that only pretends to "
        "archive frees the disk, but no backup can be restored past that gap.",
    )
