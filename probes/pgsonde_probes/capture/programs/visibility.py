"""Counts the misses and evictions of a patched standby's visibility cache."""

from ._kinds import Setup, UsdtProbes


def _wanted(setup: Setup) -> object:
    return setup.probes.counts_causes and setup.layout.wait_event_pointer and setup.has_csnlog


ORDER = 100
PROGRAMS = [
    UsdtProbes(
        wanted=_wanted,
        feature="csn_lookups",
        programs={"csnlog__lookup": "pgsonde_csn_lookup"},
        when_spent="The probe on lookups in pg_csnlog passed {:.0%} of the CPUs, and was "
        "detached; their count stops there.",
    ),
    UsdtProbes(
        wanted=_wanted,
        feature="csn_evictions",
        programs={"csn__cache__evict": "pgsonde_csn_eviction"},
        when_spent="The probe on the visibility cache's evictions passed {:.0%} of the CPUs, "
        "and was detached; their count stops there.",
    ),
]
