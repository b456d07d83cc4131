"""Traces logical decoders, by sampling on any server and with a patched server's probes."""

from ...stacks.decoder_time import SAMPLE_NS
from ._kinds import Timer, UsdtProbes

ORDER = 90
PROGRAMS = [
    Timer(
        wanted=lambda setup: setup.layout.slot_pointer,
        program="pgsonde_sample",
        period_ns=lambda _: SAMPLE_NS,
        if_refused=("no_decoder_time", "Decoders' time is not sampled in full"),
    ),
    UsdtProbes(
        wanted=lambda setup: setup.layout.slot_pointer,
        feature="decoding_events",
        programs={
            "snapbuild__build": "pgsonde_snapshot",
            "snapbuild__state": "pgsonde_state",
            "reorderbuffer__spill": "pgsonde_spill",
            "reorderbuffer__stream": "pgsonde_stream",
        },
        budget=lambda _: 0.05,
        when_spent="The probes on decoding passed {:.0%} of the CPUs, and were detached; "
        "snapshots and streams are counted up to there.",
    ),
]
