"""A transaction that outgrows the decoder's memory goes to disk, and is read back at its commit."""

from collections.abc import Iterator

from ...advice import Finding
from ...policy import Nature
from .._facts import Facts
from .._signs import About, Second, Signal
from ._decoding import (
    is_patched,
    megabytes,
    more_memory,
    sampled_spill_seconds,
    slot_finding,
    spill_signs,
    spills_small_files,
)

ABOUT = About("a decoder spills a large transaction to disk", Nature.HAZARD, "logical decoding")
_MIN_BYTES = 16 << 20


def signs(second: Second) -> Iterator[Signal]:
    return spill_signs(second, "spilling", "restoring")


def find(facts: Facts) -> Iterator[Finding]:
    """For seconds that were only sampled, the server's own count of bytes stands in."""
    activity = facts.activity
    reported = {
        s.name: s.reported_spill_bytes or 0 for s in facts.slots if activity.sampled_seconds
    }
    for slot in facts.slots:
        decoder, counted = slot.decoder, reported.get(slot.name, 0)
        spilled = max(decoder.spill.bytes, counted)
        if spilled < _MIN_BYTES or slot.spills_snapshots or spills_small_files(slot):
            continue
        summary = "."
        evidence: dict[str, object] = dict.fromkeys(
            ("xid", "xid_is_top_level", "spill_files", "decoder_cpu_seconds")
        )
        action, sizing = more_memory(facts, slot)
        action += " It also helps to have its consumer ask for streaming, or to commit in batches."
        if decoder.spill.bytes:
            xid, most = max(
                decoder.spill_by_xid.items(), key=lambda item: (bool(item[0]), item[1].bytes)
            )
            of_it = "what was traced" if activity.sampled_seconds else "it"
            share = most.bytes / decoder.spill.bytes
            summary = f", {share:.0%} of {of_it} for XID {xid}." if xid else "."
            evidence = {"xid": xid or None, "xid_is_top_level": most.top_level or None}
            if (spent := decoder.share_of("spilling", "restoring")) and not is_patched(facts):
                action += (
                    f" Its system calls, three for each change, take {spent:.0%} of its CPU time. "
                    "pgsonde's patched 15 and 18 write and read in blocks."
                )
        else:
            action += " What it spilled was not traced; --mode exact tells that, and a size."
        rate = spilled / (facts.recording.seconds if counted else activity.exact_seconds)
        sampled = sampled_spill_seconds(activity) * counted / (sum(reported.values()) or 1)
        traced = decoder.seconds_in("spilling", "restoring")
        yield slot_finding(
            "decoding_spill",
            slot,
            traced + sampled * activity.sampled_seconds / facts.recording.seconds,
            f"spills {megabytes(rate)} a second to disk{summary}",
            {
                **evidence,
                "spill_bytes": spilled,
                "spill_bytes_per_second": round(rate),
                **sizing,
            },
            action,
        )
