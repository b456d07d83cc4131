"""Formats results for docs/benchmarks.md."""

from collections.abc import Iterable, Sequence
from statistics import median

from pgsonde_workloads.pairs import spread


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def median_and_range(values: Iterable[float], form: str) -> str:
    result = spread(values)
    return f"{result.median:{form}} ({result.low:{form}} to {result.high:{form}})"


def median_and_interval(values: Iterable[float], form: str) -> str:
    """Format the median with its 95% confidence interval, which comes from the ranks alone."""
    ordered = sorted(values)
    rank = max(0, round(len(ordered) / 2 - 0.98 * len(ordered) ** 0.5) - 1)
    return f"**{median(ordered):{form}}** ({ordered[rank]:{form}} to {ordered[-1 - rank]:{form}})"
