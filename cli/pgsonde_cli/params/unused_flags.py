"""Says so when a flag is accepted but has nothing to act on."""

import click
from click.core import ParameterSource

from ..views.printing import say

__all__ = ["note_if_given", "note_live_flags"]


def note_if_given(flag: str, why: str) -> None:
    """`why` completes "... has no effect"."""
    source = click.get_current_context().get_parameter_source(flag[2:].replace("-", "_"))
    if source is ParameterSource.COMMANDLINE:
        say(f"Note: {flag} has no effect {why}.")


def note_live_flags() -> None:
    """For a command that was given a FILE in place of a server."""
    note_if_given(
        "--keep-literals", "with a FILE, whose query text was kept or stripped when it was recorded"
    )
    for flag in ("--allow-unverified", "--mode"):
        note_if_given(flag, "with a FILE: it is for tracing a live server")


def note_sql_flags(mode: str) -> None:
    if mode == "sql":
        note_if_given("--max-cpu", "with --mode sql, which has no probes")
