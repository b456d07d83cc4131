"""With many small subtransactions, a decoder at its memory limit spills them one by one."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import COUNTED_IO, WAIT_TIME, version

from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ._decoding import (
    MIN_CPU_SECONDS,
    MemoryEvidence,
    SlotEvidence,
    is_patched,
    more_memory,
    slot_diagnosis,
    slot_evidence,
    spill_signals,
    spills_small_files,
)

KIND = FindingKind(
    "a decoder spills many small transactions",
    Nature.HAZARD,
    "logical decoding",
    {WAIT_TIME, COUNTED_IO},
)
_MIN_SHARE = 0.25


class Evidence(SlotEvidence, MemoryEvidence):
    eviction_share: float


def signals(data: IntervalObservations) -> Iterator[Signal]:
    return spill_signals(data, "eviction", "spilling", "restoring")


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    for slot in data.slots:
        decoder, spill = slot.decoder, slot.decoder.spill
        share = decoder.share_of("eviction")
        scans = decoder.cpu_seconds >= MIN_CPU_SECONDS and share >= _MIN_SHARE
        if not (scans or spills_small_files(slot)):
            continue
        action, sizing = more_memory(data, slot)
        action += " If they are subtransactions, fewer savepoints and "
        action += "EXCEPTION blocks would also help."
        if not is_patched(data):
            spent = decoder.share_of("eviction", "spilling", "restoring")
            action += (
                " pgsonde's patched 15 and 18 spill a transaction's subtransactions together, to "
                f"one file, which would save most of this {spent:.0%} of its CPU time."
            )
            if not version(data.recording.header.major_version).evicts_from_a_heap:
                action += " Like 17 and later, they choose without a scan."
        yield slot_diagnosis(
            slot,
            decoder.seconds_in("eviction", "spilling", "restoring"),
            f"spills many small transactions or subtransactions: {spill.files:,} files of "
            f"{spill.bytes / max(1, spill.files):,.0f} bytes on average. Choosing them takes "
            f"{share:.0%} of its CPU time, and their files "
            f"{decoder.share_of('spilling', 'restoring'):.0%}.",
            Evidence(**slot_evidence(slot), eviction_share=round(share, 3), **sizing),
            action,
        )
