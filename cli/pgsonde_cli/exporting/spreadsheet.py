"""Where the time went, as CSV: a line for each interval, state, statement and client."""

import csv
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TextIO

from pgsonde_probes.recording.model import Recording
from pgsonde_tuner.activity.usage import error_seconds
from pgsonde_tuner.series.sessions import READS, Splitter
from pgsonde_tuner.series.timeline import steps_of
from pgsonde_tuner.words import iso

from ..views.printing import one_line

__all__ = ["write_csv"]

_COLUMNS = (
    *("start", "interval_seconds", "state", "seconds", "error_seconds", "database", "role"),
    *("application", "client", "backend_type", "query"),
)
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
    writer.writerow(_COLUMNS)
    for part in parts:
        splitter = Splitter(part)
        for step in steps_of(part, 10**9):
            when = iso(part.time(step.start_ns)), round((step.end_ns - step.start_ns) / 1e9, 3)
            amounts = (pair for each in step.intervals for pair in splitter.split(each).items())
            for (state, who, client, sampled), (ns, variance) in amounts:
                if state != READS:
                    names = (who.database, who.role, who.application, client, who.backend_type)
                    error = round(error_seconds(variance), 6) if sampled else None
                    figures = _text(state), round(ns / 1e9, 6), error
                    writer.writerow([*when, *figures, *map(_text, (*names, who.text))])
        seconds += part.seconds
    return seconds
