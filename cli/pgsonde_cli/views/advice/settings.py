"""Advice as SQL or as postgresql.conf lines. Everything but the settings is a comment."""

from collections.abc import Callable

from pgsonde_probes.recording.model import DATA_READS, HOST
from pgsonde_tuner import Advice, Verdict
from pgsonde_tuner.advice import Change
from pgsonde_tuner.findings import actions

from ..printing import plain
from . import buffers

__all__ = ["advice_conf", "advice_sql", "steps", "way_back"]


def way_back(advice: Advice) -> str | None:
    """Return a warning if an advised setting exists only because this server is patched."""
    return actions.way_back(advice.header.major_version, advice.changes)


def steps(advice: Advice) -> list[tuple[str, list[str]]]:
    """Return each step to take, in words, with its statements or the values to set."""
    result: dict[str, list[str]] = {}
    for change in advice.changes:
        result.setdefault(f"{change.step}:", []).append(change.statement or change.assignment)
    return list(result.items())


def _script(advice: Advice, comment: str, line: Callable[[Change], str | None]) -> str:
    """Return the advice as comments, followed by what `line` makes of each change.

    A change for which `line` returns None becomes a comment on how to make it.
    """
    place = f"{advice.header.data_directory} on" if advice.has(HOST) else "the server at"
    remarks = [f"pgsonde's advice for {place} {advice.header.host}"]
    remarks += advice.notes
    remarks += [f"{item.kind}: {item.summary} {item.action}" for item in advice.findings]
    if advice.lost_events:
        remarks.append(f"{advice.lost_events:,} events were lost.")
    remarks += [
        f"{cache.cache.setting}: {cache.verdict}. {cache.reason}"
        for cache in advice.slrus.values()
        if cache.verdict is not Verdict.KEEP
    ]
    remarks += [
        f"{each.setting}: {each.verdict}. {' '.join(buffers.sentences(each))}"
        for each in advice.buffers
        if each.verdict is not Verdict.KEEP
    ]
    lines = []
    for change in advice.changes:
        if text := line(change):
            lines.append(text)
            remarks.append(f"For {change.name}, {change.then}.")
        else:
            remarks.append(f"{change.step}: {change.statement or change.assignment}")
    if not advice.changes:
        verdicts = [each.verdict for each in advice.slrus.values()]
        if advice.has(DATA_READS):
            verdicts += [each.verdict for each in advice.buffers]
        unsure = Verdict.INSUFFICIENT_DATA in verdicts
        healthy = not (unsure or advice.findings)
        remarks.append("Nothing to change." if healthy else "No new setting is advised.")
    if warning := way_back(advice):
        remarks.append(warning)
    return "\n".join([f"{comment} {plain(remark)}" for remark in remarks] + lines)


def advice_sql(advice: Advice) -> str:
    """Return the script that `advise --format sql` prints."""
    return _script(advice, "--", lambda change: change.statement)


def advice_conf(advice: Advice) -> str:
    """Return the configuration lines that `advise --format conf` prints."""
    return _script(advice, "#", lambda change: change.assignment if change.in_file else None)
