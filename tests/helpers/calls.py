"""Reads the calls and errors in a recording."""

from pathlib import Path

from pgsonde_probes.recording import open_recording
from pgsonde_tuner.activity.calls import Calls
from pgsonde_tuner.activity.summary import Activity, summarise


def summed(path: Path) -> Activity:
    with open_recording(path) as recording:
        return summarise(recording)


def calls_of(activity: Activity, words: str) -> Calls:
    """The calls of all statements that have those words."""
    total = Calls()
    for key, usage in activity.queries.items():
        if usage.calls and words in (key.text or ""):
            total.add(usage.calls)
    return total
