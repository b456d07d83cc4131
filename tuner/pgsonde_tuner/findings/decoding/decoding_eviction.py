"""With many small subtransactions, a decoder at its memory limit spills them one by one."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import version

from ...advice import Finding
from ...policy import Nature
from .._facts import Facts
from .._signs import About, Second, Signal
from ._decoding import (
    MIN_CPU_SECONDS,
    is_patched,
    more_memory,
    slot_finding,
    spill_signs,
    spills_small_files,
)

ABOUT = About(
    "a decoder spills many small transactions", Nature.HAZARD, "logical decoding", needs_exact=True
)
_MIN_SHARE = 0.25


def signs(second: Second) -> Iterator[Signal]:
    return spill_signs(second, "eviction", "spilling", "restoring")


def find(facts: Facts) -> Iterator[Finding]:
    for slot in facts.slots:
        decoder, spill = slot.decoder, slot.decoder.spill
        share = decoder.share_of("eviction")
        scans = decoder.cpu_seconds >= MIN_CPU_SECONDS and share >= _MIN_SHARE
        if not (scans or spills_small_files(slot)):
            continue
        action, sizing = more_memory(facts, slot)
        action += " If they are subtransactions, fewer savepoints and "
        action += "EXCEPTION blocks would also help."
        if not is_patched(facts):
            spent = decoder.share_of("eviction", "spilling", "restoring")
            action += (
                " pgsonde's patched 15 and 18 spill a transaction's subtransactions together, to "
                f"one file, which would save most of this {spent:.0%} of its CPU time."
            )
            if not version(facts.recording.header.major_version).evicts_from_a_heap:
                action += " Like 17 and later, they choose without a scan."
        yield slot_finding(
            "decoding_eviction",
            slot,
            decoder.seconds_in("eviction", "spilling", "restoring"),
            f"spills many small transactions or subtransactions: {spill.files:,} files of "
            f"{spill.bytes / max(1, spill.files):,.0f} bytes on average. Choosing them takes "
            f"{share:.0%} of its CPU time, and their files "
            f"{decoder.share_of('spilling', 'restoring'):.0%}.",
            {
                "eviction_share": round(share, 3),
                **sizing,
            },
            action,
        )
