"""The option --query, which chooses a statement by its ID."""

import re
from collections.abc import Callable
from typing import Any

import click

from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording.statement_ids import ID_DIGITS

from .units import Parsed

__all__ = ["query_option", "unknown_statement"]

_WHERE = "advise, top and report show each statement's ID"


def _statement_id(text: str) -> str:
    if not re.fullmatch(f"[0-9a-f]{{{ID_DIGITS}}}", wanted := text.strip().lower()):
        raise PgsondeError(
            f"{text!r} is not a statement's ID, which has {ID_DIGITS} hexadecimal digits and is "
            f"not PostgreSQL's query_id; {_WHERE}"
        )
    return wanted


def query_option(text: str) -> Callable[[Any], Any]:
    """Return a --query option with that help."""
    return click.option("--query", type=Parsed("ID", _statement_id), metavar="ID", help=text)


def unknown_statement(wanted: str, missing: str = "statement") -> PgsondeError:
    """Return the error for an ID that is not in the data. `missing` names what was looked for."""
    return PgsondeError(f"no {missing} in that time has the ID {wanted}; {_WHERE}")
