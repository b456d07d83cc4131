"""Waits, queries, processes, lock chains and findings, as `advise` and `top` both show them."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from pgsonde_tuner import Advice, Finding
from pgsonde_tuner.activity.summary import Tally, Usage, ranked_queries

from .terminal import elastic, table
from .words import duration, plain, sparkline

__all__ = [
    "ORDERS",
    "action_parts",
    "backends",
    "blockers",
    "finding",
    "queries",
    "query_label",
    "time_summary",
    "visibility",
    "waits",
]

ORDERS = ("time", "count", "name")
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


def time_summary(advice: Advice) -> str:
    """One line: the time on a CPU, queued for one, and waiting."""
    if "waits" not in advice.header.features:
        return "Waits were not traced."
    total = advice.activity.total
    return (
        f"On CPU {duration(total.cpu_ns / 1e9)}, queued for one {duration(total.queued_ns / 1e9)}, "
        f"waiting {duration(total.wait_seconds)}"
    )


def visibility(advice: Advice) -> str | None:
    """A line on a patched standby's visibility cache."""
    if (report := advice.visibility) is None:
        return None
    return (
        f"Visibility cache: {report.lookups:,} lookups in pg_csnlog, {report.evictions:,} "
        f"evictions, {report.evictions_at_limit:,} at its limit"
    )


def _wait_row(event: str, tally: Tally) -> list[str]:
    pairs = [sum(tally.histogram[at : at + 2]) for at in range(0, len(tally.histogram), 2)]
    p99 = tally.quantile_seconds(0.99)
    return [
        *(plain(event), f"{tally.count:,}", duration(tally.seconds)),
        *(f"<{duration(p99)}" if p99 else "ongoing", sparkline(pairs)),
    ]


def waits(advice: Advice, limit: int, order: str = "time") -> Table:
    """The table of wait events."""
    tallies = advice.activity.total.waits.items()
    items = [(event, t.seconds, t.count, _wait_row(event, t)) for event, t in tallies]
    result = elastic(table("wait event", ">count", ">time", ">99%", _LATENCY_SCALE), 0)
    return _filled(result, _ordered(items, order)[:limit])


def query_label(usage: Usage) -> str:
    """The query's text, or what stands for it outside a statement."""
    who = usage.who
    return plain(who.text or f"({who.backend_type or 'unattributed'}, no statement)")


def _reads(usage: Usage) -> str:
    return f"{usage.reads.total():,}" if usage.reads else ""


def queries(advice: Advice, limit: int, order: str = "time", who: bool = False) -> Table:
    """The table of queries."""
    items = []
    for usage in ranked_queries(advice.activity)[:1000]:
        row = [
            _reads(usage),
            _time(usage.io_seconds),
            _time(usage.wait_seconds),
            query_label(usage),
        ]
        if who:
            names = (usage.who.role, usage.who.database, usage.who.application)
            row[-1] += (
                f"\n  {plain(' / '.join(filter(None, names)) or usage.who.backend_type or '')}"
            )
        items.append((row[-1], usage.io_seconds + usage.wait_seconds, usage.reads.total(), row))
    result = elastic(table(">SLRU reads", ">SLRU I/O", ">waiting", "query"), 3)
    return _filled(result, _ordered(items, order)[:limit])


def backends(advice: Advice, limit: int, order: str = "time") -> Table:
    """The table of processes."""
    items = []
    for pid, usage in advice.activity.backends.items():
        worst = max(usage.waits, key=lambda event: usage.waits[event].ns, default="")
        name = plain(usage.who.application or usage.who.backend_type or "")
        times = (usage.cpu_ns / 1e9, usage.queued_ns / 1e9, usage.wait_seconds)
        row = [str(pid), name[:16], *map(_time, times), plain(worst)]
        items.append((name, sum(times), sum(t.count for t in usage.waits.values()), row))
    result = elastic(table(">PID", "who", ">CPU", ">queued", ">waiting", "mostly on"), 5)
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
        cost = f" cost {duration(blockage.ns / 1e9)}  " + plain(" | ".join(filter(None, details)))
        yield Text.assemble((title, "bold"), cost, no_wrap=True, overflow="ellipsis")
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
    for statement in item.statements:
        before, _, rest = rest.partition(statement)
        parts += [(before, False), (statement, True)]
    parts.append((rest, False))
    texts = [(Text(plain(text.strip())), is_sql) for text, is_sql in parts if text.strip()]
    return [(Text.assemble((lead, "bold"), text), is_sql) for text, is_sql in texts[:1]] + texts[1:]


def finding(item: Finding, brief: bool = False, with_action: bool = True) -> RenderableType:
    """One finding, for a terminal."""
    title = Text.assemble((item.kind, "bold red"), f" cost {duration(item.seconds)}")
    if brief:
        return Text.assemble(title, f": {plain(item.summary)}", no_wrap=True, overflow="ellipsis")
    lines = [Text(plain(item.summary))]
    lines += [
        Text(f"> {plain(text)}", "cyan", no_wrap=True, overflow="ellipsis")
        for text in item.queries[:3]
    ]
    if with_action:
        lines += [part for part, _ in action_parts(item)]
    return Group(title, Padding(Group(*lines), (0, 0, 0, 2), expand=False))
