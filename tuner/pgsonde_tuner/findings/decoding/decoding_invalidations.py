"""Changes to many tables' catalog entries make a decoder flush its caches over and over."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import COUNTED_IO, WAIT_TIME

from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ._decoding import (
    MIN_CPU_SECONDS,
    SlotEvidence,
    decoders,
    is_busy_with,
    is_patched,
    slot_diagnosis,
    slot_evidence,
)

KIND = FindingKind(
    "a decoder keeps flushing its caches",
    Nature.HAZARD,
    "logical decoding",
    {WAIT_TIME, COUNTED_IO},
)
_MIN_SHARE = 0.4
_PATCHED = " pgsonde's patched 15 and 18 avoid the part that grows with the number of tables."


class Evidence(SlotEvidence):
    invalidation_share: float


def signals(data: IntervalObservations) -> Iterator[Signal]:
    for name, decoder in decoders(data):
        if is_busy_with(decoder, "invalidations", _MIN_SHARE):
            yield Signal(decoder.seconds_in("invalidations"), name)


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    for slot in data.slots:
        share = slot.decoder.share_of("invalidations")
        if slot.decoder.cpu_seconds >= MIN_CPU_SECONDS and share >= _MIN_SHARE:
            yield slot_diagnosis(
                slot,
                slot.decoder.seconds_in("invalidations"),
                f"spends {share:.0%} of its CPU time replaying cache invalidations.",
                Evidence(**slot_evidence(slot), invalidation_share=round(share, 3)),
                "They come from DDL, GRANT or ANALYZE on many tables. Change fewer tables, or do "
                "it when lag is tolerable. More memory won't help."
                + ("" if is_patched(data) else _PATCHED),
            )
