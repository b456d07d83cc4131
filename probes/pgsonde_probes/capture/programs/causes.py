"""Counts subtransaction overflows and new multixacts, with a patched server's USDT probes."""

from ._kinds import Setup, UsdtProbes


def _wanted(setup: Setup) -> object:
    return setup.probes.counts_causes and setup.layout.wait_event_pointer


OVERFLOWS = UsdtProbes(
    wanted=_wanted,
    feature="overflow_events",
    programs={"subxact__overflow": "pgsonde_overflow"},
    when_spent="The probe on overflows passed {:.0%} of the CPUs, and was detached.",
)
MULTIXACTS = UsdtProbes(
    wanted=_wanted,
    feature="multixact_creation",
    programs={"multixact__create": "pgsonde_multixact"},
    when_spent="The probe on multixact creation passed {:.0%} of the CPUs, and was detached; "
    "its counts stop there.",
)
ORDER = 70
PROGRAMS = [OVERFLOWS, MULTIXACTS]
