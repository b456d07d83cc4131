"""Says so when a flag is accepted but has nothing to act on."""

import click
from click.core import ParameterSource

from .views.words import say

__all__ = ["LITERALS_OF_A_FILE", "note_if_given"]

LITERALS_OF_A_FILE = "with a FILE, whose query text was kept or stripped when it was recorded"


def note_if_given(flag: str, why: str) -> None:
    """`why` completes "... has no effect"."""
    source = click.get_current_context().get_parameter_source(flag[2:].replace("-", "_"))
    if source is ParameterSource.COMMANDLINE:
        say(f"Note: {flag} has no effect {why}.")
