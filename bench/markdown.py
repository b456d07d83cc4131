"""Formats results for docs/benchmarks.md."""

from collections.abc import Iterable, Sequence

from pgsonde_workloads.pairs import spread


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def median_and_range(values: Iterable[float], form: str) -> str:
    result = spread(values)
    return f"{result.median:{form}} ({result.low:{form}} to {result.high:{form}})"
