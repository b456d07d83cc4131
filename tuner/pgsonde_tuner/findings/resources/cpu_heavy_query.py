"""Statements that each take much CPU time, as a scan does where an index is missing."""

import re
from collections.abc import Iterator

from pgsonde_probes.recording.model import TableUse

from ...activity import rates
from ...activity.summary import Usage
from ...advice import Finding
from ...policy import Nature
from ...words import span
from .. import _tables
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import WaitCost, held_up, holds_up, is_foreground

ABOUT = About("costly statements use up the CPUs", Nature.ROUTINE, "CPU time")
_LEAST_CPUS, _LEAST_SHARE_OF_CPUS = 0.25, 0.1
_MOST_SHARE_OF_CPUS = 0.5  # a quota can be less than _LEAST_CPUS
_COSTLY_PART = 0.3  # a session's quick statements hide some of its costly ones' samples
_MANY_ROWS_A_SECOND = 100_000
_FEW_PAGES_A_CPU_SECOND = 20_000
_DELETE = re.compile(r"\s*DELETE\b", re.IGNORECASE)
_EXPLAIN = "See its plan with EXPLAIN."
_FULL_QUEUE = 0.5  # seconds queued for each on a CPU


def _least_seconds(facts: Facts) -> float:
    limit = facts.recording.header.cpu_limit
    least = min(_LEAST_CPUS, _MOST_SHARE_OF_CPUS * limit) if limit else _LEAST_CPUS
    return max(least, _LEAST_SHARE_OF_CPUS * limit) * facts.recording.seconds


def _heavy(facts: Facts) -> list[Usage]:
    """None, unless together they take a good part of the server's CPUs."""
    if facts.activity.total.costly_cpu_ns < _COSTLY_PART * _least_seconds(facts) * 1e9:
        return []
    heavy = [
        usage
        for who, usage in facts.activity.queries.items()
        if usage.costly_cpu_ns and usage.costly_cpu_ns >= _COSTLY_PART * usage.cpu_ns
        if who.text and is_foreground(who)
    ]
    return heavy if sum(usage.cpu_ns for usage in heavy) >= _least_seconds(facts) * 1e9 else []


def signs(second: Second) -> Iterator[Signal]:
    if heavy := _heavy(second.facts):
        yield Signal(sum(usage.cpu_ns + usage.queued_ns for usage in heavy) / 1e9)


def _bloated(facts: Facts, text: str) -> TableUse | None:
    """One that the statement names."""
    tables = (table for table, _ in _tables.ranked(facts.recording.polls, "dead_rows"))
    return next((t for t in tables if _tables.is_bloated(t) and _tables.is_named_in(t, text)), None)


def _hidden_work(facts: Facts, text: str, scans_its_table: bool) -> str:
    """A sentence on where time can go that a plan's steps don't show."""
    if _DELETE.match(text) and not scans_its_table:
        return (
            " A plan leaves out foreign keys: for each deleted row, every table that refers to it "
            "is scanned, unless the referring column has an index."
        )
    pages = (facts.grown("blocks_hit") or 0) + (facts.grown("blocks_read") or 0)
    # A statement reports its pages only when it ends.
    all_report = {sample.busy for sample in facts.recording.polls} == {()}
    all_report &= facts.recording.header.tells_cpu
    if all_report and 0 < pages < _FEW_PAGES_A_CPU_SECOND * facts.activity.total.cpu_ns / 1e9:
        return (
            " It touches few pages for so much time, which points to planning, functions or JIT "
            "compiling. If the plan has a JIT section, try it with jit = off."
        )
    return ""


def find(facts: Facts) -> Iterator[Finding]:
    if not (heavy := _heavy(facts)):
        return
    total, cpus = facts.activity.total, facts.recording.header.cpu_limit
    cpu_seconds = sum(usage.cpu_ns for usage in heavy) / 1e9
    paid = WaitCost((), cpu_seconds, cpu_seconds)
    paid.payers.update({usage.who: usage.cpu_ns for usage in heavy})
    ((top, _),) = paid.payers.most_common(1)
    queries = paid.queries or (str(top.text),)
    top_seconds = sum(usage.cpu_ns for usage in heavy if usage.who.text == queries[0]) / 1e9
    share = min(1.0, top_seconds * 1e9 / max(1, total.cpu_ns))
    saturated = total.queued_ns >= _FULL_QUEUE * total.cpu_ns
    summary = (
        f"One statement takes {share:.0%} of the server's CPU time: "
        f"{facts.load(top_seconds):.1f}{f' of {cpus:.3g}' if cpus else ''} CPUs."
    )
    if top_seconds < 0.9 * cpu_seconds:
        summary += f" With other costly ones, it is {facts.load(cpu_seconds):.1f}."
    summary += (
        f" The CPUs are saturated: {facts.load(total.queued_ns / 1e9):.1f} processes queue for one."
        if saturated
        else " The CPUs are not saturated."
    )
    if quota := facts.recording.header.cpu_quota:
        summary += f" The server's cgroup has a quota of {quota:.3g} CPUs."
    if not (tells_cpu := facts.recording.header.tells_cpu):
        summary = (
            f"On average {facts.load(top_seconds):.1f} sessions run one statement with no wait "
            f"event, which is {share:.0%} of all such time. SQL can't tell whether they are on a "
            "CPU, queued for one, or held up in the kernel."
        )
    ids = {n for usage in heavy if usage.who.text == queries[0] for n in usage.query_ids}
    if counted := rates.calls(facts.recording.polls, ids):
        summary += (
            f" pg_stat_statements has {counted[0]:,.1f} calls a second, of {span(counted[1])}."
        )
    scanned = [
        (table, rate)
        for table, rate in _tables.ranked(facts.recording.polls, "rows_scanned")
        if rate >= _MANY_ROWS_A_SECOND and table.database == top.database and table.scans
    ]
    own = [pair for pair in scanned if _tables.is_named_in(pair[0], queries[0])]
    table, rate = next(iter(own or scanned), (None, None))
    action = _EXPLAIN
    if table:
        whole = f"{table.rows_scanned / table.scans:,.0f} rows a scan, {rate:,.0f} a second"
        summary += (
            f" It scans {table.name} from end to end: {whole}."
            if own
            else f" The table that is scanned most meanwhile is {table.name}: {whole}."
        )
        action += (
            f" If it needs few of the rows of {table.name}, index the columns that it filters by, "
            "with CREATE INDEX CONCURRENTLY."
        )
    if bloated := _bloated(facts, queries[0]):
        summary += (
            f" {bloated.name} has {bloated.dead_rows:,} dead rows to {bloated.live_rows:,} live."
        )
        action = f"VACUUM {bloated.name}, and see why autovacuum hasn't. {_EXPLAIN}"
    action += _hidden_work(facts, queries[0], bool(own))
    action += (
        " If it used to be quick, ANALYZE its tables. If it can't be made cheaper, run it less "
        "often."
    )
    yield Finding(
        kind="cpu_heavy_query",
        seconds=cpu_seconds + sum(usage.queued_ns for usage in heavy) / 1e9,
        cpu_seconds=cpu_seconds,
        pids=(),
        queries=queries,
        culprit_queries=queries,
        held_up=held_up(facts, paid),
        summary=summary,
        evidence={
            "cpu_share": round(share, 3) if tells_cpu else None,
            "cpus_used": round(facts.load(top_seconds), 2) if tells_cpu else None,
            "cpus": facts.recording.header.cpus or None,
            "cpu_quota": quota,
            "saturated": saturated if tells_cpu else None,
            "holds_sessions_up": holds_up(facts, paid),
            "table": table and table.name,
            "rows_scanned_per_second": rate and round(rate),
            "applications": paid.ranked("application"),
        },
        action=action,
    )
