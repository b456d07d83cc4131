"""What the findings about logical decoding share."""

from collections.abc import Mapping

from ..activity.slots import MAX_MEMORY_KB, SlotReport
from ..advice import Finding
from ._facts import Facts

MIN_CPU_SECONDS = 0.5
_MANY_FILES = 1000
_SMALL_FILE_BYTES = 64 << 10


def megabytes(count: float) -> str:
    return f"{count / 2**20:,.1f} MB"


def spills_small_files(slot: SlotReport) -> bool:
    """Whether it spills as it does with many small subtransactions."""
    spill = slot.decoder.spill
    return spill.files >= _MANY_FILES and spill.bytes < _SMALL_FILE_BYTES * spill.files


def is_patched(facts: Facts) -> bool:
    """Whether the server's probes on decoding were traced."""
    return "decoding_events" in facts.recording.header.features


def more_memory(slot: SlotReport) -> str:
    """Sentences on what logical_decoding_work_mem can do for this slot."""
    if size := slot.recommended_memory_kb:
        return (
            f"logical_decoding_work_mem = '{size >> 10}MB' would have held the largest spill seen. "
            "Every decoder that gets this value may use that much."
        )
    if (needed := slot.needed_memory_kb) and needed <= (slot.configured_kb or 0):
        return (
            f"It ran with {slot.memory_kb:,} kB of logical_decoding_work_mem. The "
            f"{slot.configured_kb:,} kB that is configured would have held the largest spill "
            "seen, so leave that as it is. See that the session and its role set no less, and "
            "have it reconnect."
        )
    if needed:
        return f"Avoiding the spills would take over {MAX_MEMORY_KB >> 20} GB of memory."
    return "More logical_decoding_work_mem would spill less."


def slot_finding(
    kind: str,
    slot: SlotReport,
    seconds: float,
    summary: str,
    evidence: Mapping[str, object],
    action: str,
) -> Finding:
    """A finding on one slot. `summary` goes on from the slot's name."""
    decoder = slot.decoder
    return Finding(
        kind=kind,
        seconds=seconds,
        pids=tuple(sorted(decoder.pids))[:10],
        queries=(),
        summary=f"Slot {slot.name} {summary}",
        evidence={
            "slot": slot.name,
            "lag_bytes": slot.latest and slot.latest.lag_bytes,
            "decoder_cpu_seconds": decoder.cpu_seconds,
            "work_mem_kb": slot.memory_kb,
            "spill_bytes": decoder.spill.bytes,
            "spill_files": decoder.spill.files,
            **evidence,
        },
        action=action,
    )
