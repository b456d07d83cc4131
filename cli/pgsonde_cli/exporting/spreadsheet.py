"""Where the time went, as CSV: a line for each interval, state, statement and client."""

import csv
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TextIO

from pgsonde_probes.recording.model import Recording
from pgsonde_tuner.words import iso

from ..views.printing import one_line
from .tables import ACTIVITY_COLUMNS, activity_rows

__all__ = ["write_csv"]

# What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"\W|\d|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"\d+(\.\d+){3}|\([a-z :]+\)")


@lru_cache(1 << 14)
def _text(value: str | None) -> str:
    """Return a cell's text, with an apostrophe in front if a spreadsheet would convert it."""
    text = one_line(value or "")
    return f"'{text}" if _NOT_TEXT.match(text) and not _ADDRESS.fullmatch(text) else text


def write_csv(parts: Iterable[Recording], file: TextIO) -> float:
    """Write the activity as CSV, and return the seconds that it covers."""
    writer, seconds = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC), 0.0
    writer.writerow(ACTIVITY_COLUMNS)
    for part in parts:
        for start, length, state, time, error, *names in activity_rows(part):
            writer.writerow([iso(start), length, _text(state), time, error, *map(_text, names)])
        seconds += part.seconds
    return seconds
