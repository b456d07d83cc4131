"""The data from which explorer.js draws the chart of active sessions and its tables."""

from collections.abc import Hashable, Sequence
from functools import cache
from importlib.metadata import distribution
from math import gcd
from operator import sub
from pathlib import Path
from typing import Any

from pgsonde_probes.recording.model import CPU_TIME, Recording
from pgsonde_tuner import Finding
from pgsonde_tuner.activity.calls import statement_id
from pgsonde_tuner.activity.summary import StatementKey, Usage
from pgsonde_tuner.series.sessions import CPU, OTHER, QUEUED, READS, RUNNING, Slice, sessions
from pgsonde_tuner.words import local, zone

from ..views.advice.activity import query_label
from ..views.printing import one_line

__all__ = ["STEPS", "chart_library", "explorer_data"]

STEPS = 240
_MOST_EPISODES = 200


def chart_library() -> str:
    """Return the source of D3, from its Python package."""
    path = distribution("xstatic-d3").locate_file("xstatic/pkg/d3/data/d3.js")
    return Path(str(path)).read_text(encoding="utf-8")


@cache
def _query(statement: StatementKey) -> tuple[str, str]:
    names = " / ".join(filter(None, (statement.role, statement.database)))
    names = ", ".join(
        filter(None, (statement_id(statement.text) if statement.text != OTHER else None, names))
    )
    return one_line(statement.text or query_label(Usage(statement))), one_line(names)


def _step(each: Slice) -> dict[str, Any]:
    """Return one time step of the chart as JSON.

    To keep the page small, its "amounts" of session time are in multiples of "unit" seconds.
    """
    micros = {ns: round(ns / 1000) for ns in set(each.ns)}  # sampled times repeat a lot
    unit = max(gcd(*micros.values()), round(each.seconds * 20), 1)
    amounts = {
        ns: round(time / unit, 2) if time % unit and time < 20 * unit else round(time / unit)
        for ns, time in micros.items()
    }
    return {
        "start": each.start,
        "end": each.end,
        "seconds": each.seconds,
        "sample": each.sample_seconds,
        "unit": unit / 1e6,
        "strides": list(map(sub, each.keys, (0, *each.keys))),
        "amounts": list(map(amounts.__getitem__, each.ns)),
    }


def explorer_data(recording: Recording, findings: Sequence[Finding]) -> dict[str, Any]:
    """Return the JSON for explorer.js.

    Each entry of "keys" is a list: the positions in "names" of a state, a query, an application and
    a client, and then 1 if the time was sampled or 0 if it was counted.
    """
    found = sessions(recording, STEPS)
    names: dict[str, dict[Hashable, int]] = {
        n: {} for n in ("state", "query", "application", "client")
    }
    keys = []
    for state, statement, client, sampled in found.keys:
        values = (
            one_line(state),
            _query(statement),
            one_line(statement.application or "(none)"),
            one_line(client or "(none, or not known)"),
        )
        pairs = zip(names.values(), values, strict=True)
        keys.append(
            [*(known.setdefault(value, len(known)) for known, value in pairs), int(sampled)]
        )
    offset = local(recording.span[1]).utcoffset()
    return {
        "names": {dimension: list(known) for dimension, known in names.items()},
        "special": {
            "cpu": CPU if recording.coverage(CPU_TIME).is_available else RUNNING,
            "queued": QUEUED,
            "reads": READS,
        },
        "keys": keys,
        "steps": [_step(each) for each in found.slices],
        "cores": recording.header.cpus,
        "zone": zone(recording.span[1]),
        "offset": offset.total_seconds() if offset else 0,
        "episodes": [[f.kind, f.start, f.end] for f in findings[:_MOST_EPISODES]],
    }
