"""What the findings about logical decoding share."""

from collections.abc import Iterator, Mapping

from ...activity.decoder import Decoder
from ...activity.slots import MAX_MEMORY_KB, SlotReport
from ...activity.summary import Activity
from ...advice import Finding
from ...sizing.demands import decoding_demand, demand_evidence, demand_sentence
from ...words import amount
from .._facts import Facts
from .._signs import Second, Signal

MIN_CPU_SECONDS = 0.5
_MANY_FILES = 1000
_SMALL_FILE_BYTES = 64 << 10
_SPILL_EVENTS = ("IO:ReorderBufferRead", "IO:ReorderBufferWrite")
_STRAY_SECONDS = 0.02


def decoders(second: Second) -> Iterator[tuple[str, Decoder]]:
    """Those that were traced in it, each with its slot's name."""
    for number, decoder in second.facts.activity.decoders.items():
        yield str(second.facts.recording.name("slot", number)), decoder


def is_busy_with(decoder: Decoder, phase: str, least_share: float) -> bool:
    """Whether one second has half the share that an episode needs, and not from a stray sample."""
    return decoder.seconds_in(phase) > _STRAY_SECONDS and 2 * decoder.share_of(phase) >= least_share


def sampled_spill_seconds(activity: Activity) -> float:
    """Of all decoders, in reading and writing spill files."""
    total = activity.total
    tallies = (kind.get(event) for kind in (total.waits, total.busy) for event in _SPILL_EVENTS)
    return sum(tally.seconds for tally in tallies if tally)


def spill_signs(second: Second, *phases: str) -> Iterator[Signal]:
    """A sample of a running process doesn't tell its slot, so it counts for all that may spill."""
    for name, decoder in decoders(second):
        if decoder.spill.bytes or decoder.seconds_in(*phases) > _STRAY_SECONDS:
            yield Signal(decoder.seconds_in(*phases), name)
    samples = second.facts.recording.polls
    if not (second.interval.sampled and samples and samples[-1].slots):
        return
    seconds = sampled_spill_seconds(second.facts.activity)
    before = {slot.name: slot.spill_bytes or 0 for slot in samples[0].slots}
    grown = [s for s in samples[-1].slots if (s.spill_bytes or 0) > before.get(s.name, 0)]
    suspects = grown or [slot for slot in samples[-1].slots if seconds and slot.pid]
    for slot in suspects or (samples[-1].slots if seconds else ()):
        yield Signal(seconds / max(1, len(suspects)), slot.name)


def megabytes(count: float) -> str:
    return f"{count / 2**20:,.1f} MB"


def spills_small_files(slot: SlotReport) -> bool:
    """Whether it spills as it does with many small subtransactions."""
    spill = slot.decoder.spill
    return spill.files >= _MANY_FILES and spill.bytes < _SMALL_FILE_BYTES * spill.files


def is_patched(facts: Facts) -> bool:
    """Whether the server's probes on decoding were traced."""
    return "decoding_events" in facts.recording.header.features


def more_memory(facts: Facts, slot: SlotReport) -> tuple[str, dict[str, object]]:
    """Return sentences on what logical_decoding_work_mem can do for the slot, and evidence."""
    if size := slot.recommended_memory_kb:
        demand = decoding_demand(size, facts.slots)
        text = (
            f"logical_decoding_work_mem = '{size >> 10}MB' would have held the largest spill seen. "
            f"Every decoder that gets this value may use {amount(demand.process_bytes)}, with its "
            f"overhead. {demand_sentence(demand)}"
        )
        return text, {"recommended_work_mem_kb": size, **demand_evidence(demand)}
    if (needed := slot.needed_memory_kb) and needed <= (slot.configured_kb or 0):
        text = (
            f"It ran with {slot.memory_kb:,} kB of logical_decoding_work_mem. The "
            f"{slot.configured_kb:,} kB that is configured would have held the largest spill "
            "seen, so leave that as it is. See that the session and its role set no less, and "
            "have it reconnect."
        )
    elif needed:
        text = f"Avoiding the spills would take over {MAX_MEMORY_KB >> 20} GB of memory."
    else:
        text = "More logical_decoding_work_mem would spill less; how much was not measured."
    return text, {"recommended_work_mem_kb": None, **demand_evidence(None, text)}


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
        subject=slot.name,
    )
