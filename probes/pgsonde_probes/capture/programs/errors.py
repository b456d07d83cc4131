"""Counts the errors that clients get, and those that exception handlers catch."""

from ...bpf.bindings import Hook
from ._kinds import Setup, Uprobe


def _wanted(setup: Setup) -> object:
    return setup.probes.counts_calls and setup.layout.error_stack


REPORTED = Uprobe(
    wanted=_wanted, hook=Hook.ERRORS, program="pgsonde_error", function="EmitErrorReport"
)
CAUGHT = Uprobe(
    wanted=_wanted, hook=Hook.CAUGHT, program="pgsonde_caught", function="CopyErrorData"
)
RETHROWN = Uprobe(
    wanted=_wanted, hook=Hook.RETHROWN, program="pgsonde_rethrown", function="ReThrowError"
)
PROGRAMS = [REPORTED, CAUGHT, RETHROWN]
