"""Waits, queries, processes, lock chains and findings, as `advise` and `top` both show them."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from pgsonde_probes.sql.text.grouping import without_columns
from pgsonde_tuner import Advice, Finding
from pgsonde_tuner.activity.summary import Tally, Usage, ranked_queries
from pgsonde_tuner.activity.usage import error_seconds
from pgsonde_tuner.words import compact, duration

from ..printing import plain
from ..terminal import elastic, sparkline, table
from .findings import cost, course, labelled_queries, standing
from .outlook import STYLES

__all__ = [
    "LEGEND",
    "ORDERS",
    "RUNNING",
    "about",
    "action_parts",
    "backends",
    "blockers",
    "error",
    "finding",
    "listed_waits",
    "queries",
    "query_label",
    "time_summary",
    "visibility",
    "wait_events",
    "waits",
]

LEGEND = "~ sampled; the error is that of the row's sum. The other figures were counted."
RUNNING = "Running is on a CPU, queued for one, or in the kernel: SQL can't tell."
ORDERS = ("time", "count", "name")
_COLUMN_CHARACTERS = 16
_LATENCY_SCALE = "1µs  1ms  1s"  # a column is two buckets, a factor of four


def _ordered(items: Sequence[tuple[str, float, float, list[str]]], order: str) -> list[list[str]]:
    """Each item is a name, a time, a count and the row to show."""
    keys: dict[str, Callable[[tuple[str, float, float, list[str]]], tuple[float, str]]] = {
        "time": lambda item: (-item[1], item[0]),
        "count": lambda item: (-item[2], item[0]),
        "name": lambda item: (0, item[0].lower()),
    }
    return [item[3] for item in sorted(items, key=keys[order])]


def _filled(result: Table, rows: Sequence[Sequence[str]]) -> Table:
    for row in rows:
        result.add_row(*row)
    return result


def _time(seconds: float | None) -> str:
    return duration(seconds) if seconds else ""


def about(seconds: float, variance: float) -> str:
    """A time, marked if it was sampled."""
    return f"{'~' * bool(variance)}{duration(seconds)}" if seconds else ""


def error(seconds: float, variance: float) -> str:
    """A sampled time's error, as a share of it."""
    return f"±{min(1, error_seconds(variance) / seconds):.0%}" if seconds and variance else ""


def time_summary(advice: Advice) -> str:
    """One line: the time on a CPU, queued for one, and waiting."""
    if "waits" not in advice.header.features:
        return "Waits were not traced."
    total, tells_cpu = advice.activity.total, advice.header.tells_cpu
    cpu, waiting = (
        f"{about(*figure) or duration(0)} {error(*figure)}".strip()
        for figure in (
            (total.cpu_ns / 1e9 if tells_cpu else total.running_seconds, total.cpu_variance),
            (total.wait_seconds, total.wait_variance),
        )
    )
    if not tells_cpu:
        return f"Running (on a CPU, or queued for one) {cpu}, waiting {waiting}"
    return f"On CPU {cpu}, queued for one {duration(total.queued_ns / 1e9)}, waiting {waiting}"


def visibility(advice: Advice) -> str | None:
    """A line on a patched standby's visibility cache."""
    if (report := advice.visibility) is None:
        return None
    return (
        f"Visibility cache: {report.lookups:,} lookups in pg_csnlog, {report.evictions:,} "
        f"evictions, {report.evictions_at_limit:,} at its limit"
    )


def wait_events(advice: Advice) -> list[tuple[str, Tally, Tally]]:
    """Each with its time asleep and its time on a CPU, the costliest first."""
    asleep, busy = advice.activity.total.waits, advice.activity.total.busy
    both = [(e, asleep.get(e, Tally()), busy.get(e, Tally())) for e in {**asleep, **busy}]
    return sorted(both, key=lambda item: -item[1].ns - item[2].ns)


def listed_waits(advice: Advice) -> list[tuple[str, Tally, Tally]]:
    """Those that waits() has a row for."""
    sampled = advice.activity.sampled_seconds
    return [item for item in wait_events(advice) if sampled or item[1].count or item[1].ns]


def _wait_row(event: str, asleep: Tally, busy: Tally) -> dict[str, str]:
    pairs = [sum(asleep.histogram[at : at + 2]) for at in range(0, len(asleep.histogram), 2)]
    p99 = asleep.quantile_seconds(0.99)
    return {
        "wait event": plain(event),
        ">count": f"{asleep.count:,}",
        ">time": about(asleep.seconds, asleep.variance),
        ">on CPU": about(busy.seconds, busy.variance),
        ">error": error(asleep.seconds + busy.seconds, asleep.variance + busy.variance),
        ">99%": f"<{duration(p99)}" if p99 else "ongoing" if asleep.count else "",
        _LATENCY_SCALE: sparkline(pairs),
    }


def waits(advice: Advice, limit: int, order: str = "time") -> Table:
    """The table of wait events. 80 columns have no room for both counts and samples."""
    activity = advice.activity
    sampled = bool(activity.sampled_seconds)
    columns = ["wait event", *([">time", ">on CPU", ">error"] if sampled else [">count", ">time"])]
    columns = [each for each in columns if advice.header.tells_cpu or each != ">on CPU"]
    columns += [">99%", _LATENCY_SCALE] * (not activity.is_all_sampled)
    items = [
        (
            event,
            slept.seconds + ran.seconds * sampled,
            slept.count,
            [*map(_wait_row(event, slept, ran).__getitem__, columns)],
        )
        for event, slept, ran in listed_waits(advice)
    ]
    return _filled(elastic(table(*columns), 0), _ordered(items, order)[:limit])


def query_label(usage: Usage) -> str:
    """The query's text, or what stands for it outside a statement."""
    who = usage.who
    return plain(
        without_columns(who.text or "", _COLUMN_CHARACTERS)
        or f"({who.backend_type or 'unattributed'}, no statement)"
    )


def _query_row(advice: Advice, usage: Usage, who: bool) -> dict[str, str]:
    label = query_label(usage)
    if who:
        names = (usage.who.role, usage.who.database, usage.who.application)
        label += f"\n  {plain(' / '.join(filter(None, names)) or usage.who.backend_type or '')}"
        if counted := advice.calls.get(usage.who):
            label += f", {compact(counted[0])}/s of {duration(counted[1])}"
    return {
        ">CPU": about(usage.cpu_ns / 1e9, usage.cpu_variance),
        ">queued": about(usage.queued_ns / 1e9, usage.queued_variance),
        ">running": about(usage.running_seconds, usage.cpu_variance),
        ">waiting": about(usage.wait_seconds, usage.wait_variance),
        ">error": error(usage.seconds, usage.variance),
        ">SLRU reads": f"{usage.reads.total():,}" if usage.reads else "",
        ">SLRU I/O": _time(usage.io_seconds),
        "query": label,
    }


def queries(advice: Advice, limit: int, order: str = "time", who: bool = False) -> Table:
    """The table of queries."""
    columns = [">SLRU reads", ">SLRU I/O", ">waiting", "query"]
    if "query_cpu" in advice.header.features:
        reads = [">SLRU reads"] * bool(advice.activity.total.reads)
        running = [">CPU", ">queued"] if advice.header.tells_cpu else [">running"]
        columns = [*running, ">waiting", ">error", *reads, "query"]
    ranked = ranked_queries(advice.activity)[: limit if order == "time" else 1000]
    items = [
        (row["query"], usage.seconds, usage.reads.total(), [row[column] for column in columns])
        for usage in ranked
        if (row := _query_row(advice, usage, who))
    ]
    return _filled(elastic(table(*columns), len(columns) - 1), _ordered(items, order)[:limit])


def backends(advice: Advice, limit: int, order: str = "time") -> Table:
    """The table of processes."""
    items, tells_cpu = [], advice.header.tells_cpu
    for pid, usage in advice.activity.backends.items():
        worst = max(usage.waits, key=lambda event: usage.waits[event].ns, default="")
        name = plain(usage.who.application or usage.who.backend_type or "")
        times = (usage.cpu_ns / 1e9, usage.queued_ns / 1e9, usage.wait_seconds)
        waited = about(usage.wait_seconds, usage.wait_variance)
        ran = map(_time, times[:2]) if tells_cpu else [about(sum(times[:2]), usage.cpu_variance)]
        row = [str(pid), name[:16], *ran, waited, plain(worst)]
        items.append((name, sum(times), sum(t.count for t in usage.waits.values()), row))
    running = [">CPU", ">queued"] if tells_cpu else [">running"]
    result = elastic(table(">PID", "who", *running, ">waiting", "mostly on"), 3 + len(running))
    return _filled(result, _ordered(items, order)[:limit])


def blockers(advice: Advice) -> Iterator[Text]:
    """Each root blocker, with those who wait for it indented below."""
    for blockage in advice.blockages:
        root, session = blockage.root, blockage.session
        title = {None: "Short waits, or holder unseen", 0: "Prepared transaction"}.get(
            root, f"PID {root}"
        )
        details = (
            (session.gid, session.application, session.state, session.query) if session else ()
        )
        price = f" cost {about(blockage.ns / 1e9, blockage.variance) or duration(0)}  " + plain(
            " | ".join(filter(None, details))
        )
        yield Text.assemble((title, "bold"), price, no_wrap=True, overflow="ellipsis")
        left = dict(blockage.links)
        stack = [(root, 0)]
        while stack or left:
            pid, depth = stack.pop() if stack else (next(iter(left)), 1)
            if depth and (link := left.pop(pid or 0, None)) is None:
                continue
            if depth and link:
                on = f" on {link.relation}" if link.relation else f" ({link.event})"
                line = f"{'  ' * min(depth, 8)}{link.pid} wants {link.mode}{on}  {link.query or ''}"
                yield Text(plain(line), no_wrap=True, overflow="ellipsis")
            stack += [(other, depth + 1) for other, each in left.items() if pid in each.blockers]


def action_parts(item: Finding, lead: str = "Do: ") -> list[tuple[Text, bool]]:
    """The action's prose and statements in turn, each with whether it is a statement."""
    parts, rest = [], item.action
    lead = lead and (f"See to {item.effect_of} first. Then: " if item.effect_of else lead)
    for statement in item.statements:
        before, _, rest = rest.partition(statement)
        parts += [(before, False), (statement, True)]
    parts.append((rest, False))
    texts = [(Text(plain(text.strip())), is_sql) for text, is_sql in parts if text.strip()]
    return [(Text.assemble((lead, "bold"), text), is_sql) for text, is_sql in texts[:1]] + texts[1:]


def finding(item: Finding, brief: bool = False, with_action: bool = True) -> RenderableType:
    """One finding, for a terminal."""
    title = Text.assemble(
        (item.kind, STYLES[item.severity]), f" cost {cost(item)}, {standing(item)}"
    )
    if brief:
        return Text.assemble(title, f": {plain(item.summary)}", no_wrap=True, overflow="ellipsis")
    lines = [Text(course(item), "dim"), Text(plain(item.summary))]
    lines += [
        Text.assemble(f"{label}: ", (plain(text), "cyan"), no_wrap=True, overflow="ellipsis")
        for label, text in labelled_queries(item)
    ]
    if with_action:
        lines += [part for part, _ in action_parts(item)]
    return Group(title, Padding(Group(*lines), (0, 0, 0, 2), expand=False))
