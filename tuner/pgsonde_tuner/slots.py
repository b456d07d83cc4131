"""Each logical replication slot: what SQL and tracing say of it, and the memory that it needs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pgsonde_probes.recording import Recording, Slot

from . import rates
from .activity import Activity
from .decoder import Decoder

__all__ = ["MAX_MEMORY_KB", "SlotReport", "slot_reports"]

MAX_MEMORY_KB = 4 << 20
_MARGIN = 1.25
_WORTH_AVOIDING_BYTES = 1 << 20


@dataclass(frozen=True)
class SlotReport:
    name: str
    latest: Slot | None
    """The last that SQL saw of it."""
    lag_bytes_per_second: float | None
    reported_spill_bytes: int | None
    reported_stream_bytes: int | None
    reported_total_bytes: int | None
    """How much these three columns of pg_stat_replication_slots grew."""
    decoder: Decoder
    wait_seconds: dict[str, float]
    """Of the processes that held it, whatever else they did."""
    memory_kb: int | None

    @property
    def spills_snapshots(self) -> bool:
        return 2 * self.decoder.spilled_snapshot_bytes > self.decoder.spill.bytes

    @property
    def needed_memory_kb(self) -> int | None:
        """A power of two that would have held the largest spill. None if rows hardly spilled."""
        peak = self.decoder.spill_peak_bytes
        if peak < _WORTH_AVOIDING_BYTES or self.spills_snapshots or not self.memory_kb:
            return None
        return 1 << int(_MARGIN * (peak / 1024 + self.memory_kb)).bit_length()

    @property
    def recommended_memory_kb(self) -> int | None:
        needed = self.needed_memory_kb
        return needed if needed and needed <= MAX_MEMORY_KB else None


def _grown(seen: Sequence[tuple[int, Slot]], column: Callable[[Slot], int | None]) -> int | None:
    return rates.growth([value for _, slot in seen if (value := column(slot)) is not None])


def _lag_rate(seen: Sequence[tuple[int, Slot]]) -> float | None:
    lags = [(time_ns, slot.lag_bytes) for time_ns, slot in seen if slot.lag_bytes is not None]
    if len(lags) < 2 or lags[-1][0] <= lags[0][0]:
        return None
    return (lags[-1][1] - lags[0][1]) * 1e9 / (lags[-1][0] - lags[0][0])


def slot_reports(recording: Recording, activity: Activity) -> tuple[SlotReport, ...]:
    """The busiest first, and then those furthest behind."""
    sightings: dict[str, list[tuple[int, Slot]]] = {}
    for sample in recording.samples:
        for slot in sample.slots:
            sightings.setdefault(slot.name, []).append((sample.time_ns, slot))
    decoders = {str(recording.name("slot", key)): d for key, d in activity.decoders.items()}
    settings = recording.samples[-1].settings if recording.samples else {}
    default = settings.get("logical_decoding_work_mem")

    reports = []
    for name in sorted({*sightings, *decoders}):
        seen, decoder = sightings.get(name, []), decoders.get(name, Decoder())
        waits: Counter[str] = Counter()
        for pid in decoder.pids | {slot.pid for _, slot in seen if slot.pid}:
            if backend := activity.backends.get(pid):
                waits.update({event: tally.ns for event, tally in backend.waits.items()})
        reports.append(
            SlotReport(
                name=name,
                latest=seen[-1][1] if seen else None,
                lag_bytes_per_second=_lag_rate(seen),
                reported_spill_bytes=_grown(seen, lambda slot: slot.spill_bytes),
                reported_stream_bytes=_grown(seen, lambda slot: slot.stream_bytes),
                reported_total_bytes=_grown(seen, lambda slot: slot.total_bytes),
                decoder=decoder,
                wait_seconds={event: ns / 1e9 for event, ns in waits.most_common()},
                memory_kb=decoder.memory_kb or (int(default.value) if default else None),
            )
        )
    return tuple(
        sorted(
            reports,
            key=lambda r: (-r.decoder.cpu_seconds, -((r.latest and r.latest.lag_bytes) or 0)),
        )
    )
