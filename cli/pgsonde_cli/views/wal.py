"""Two builds' WAL side by side, summed over all pairs of runs."""

from collections import defaultdict
from typing import Any

from rich.console import Console

from pgsonde_workloads.runner import Pairs
from pgsonde_workloads.wal import RecordSizes

from .printing import plain
from .terminal import table

__all__ = ["show_wal", "wal_json"]


def _side(pairs: Pairs, side: int) -> dict[str, Any]:
    runs = [pair[side] for pair in pairs]
    records: defaultdict[str, RecordSizes] = defaultdict(RecordSizes)
    for run in runs:
        for name, sizes in run.wal.records.items() if run.wal else ():
            records[name] += sizes
    transactions = max(1, sum(run.throughput.transactions for run in runs))
    return {
        "bytes_per_transaction": sum(run.wal.bytes for run in runs if run.wal) / transactions,
        "records": {
            name: {
                "count": sizes.count,
                "mean_bytes": sizes.bytes / sizes.count,
                "mean_aligned_bytes": sizes.aligned_bytes / sizes.count,
            }
            for name, sizes in sorted(records.items(), key=lambda item: -item[1].aligned_bytes)
        },
    }


def wal_json(pairs: Pairs) -> dict[str, Any] | None:
    """Return each side's WAL as JSON, or None if WAL was not measured."""
    return {"a": _side(pairs, 0), "b": _side(pairs, 1)} if pairs[0][0].wal else None


def show_wal(out: Console, pairs: Pairs) -> None:
    """Print each side's WAL by record type, if WAL was measured."""
    if (sides := wal_json(pairs)) is None:
        return
    a, b = sides["a"], sides["b"]
    rows = table("WAL record", *(f">{s} {h}" for s in "AB" for h in ("count", "mean", "aligned")))
    for name in a["records"] | b["records"]:
        cells = []
        for sizes in (a["records"].get(name), b["records"].get(name)):
            means = (
                f"{sizes[key]:.1f}" if sizes else "" for key in ("mean_bytes", "mean_aligned_bytes")
            )
            cells += [f"{sizes['count'] if sizes else 0:,}", *means]
        rows.add_row(plain(name), *cells)
    out.print()
    out.print(rows)
    first, second = a["bytes_per_transaction"], b["bytes_per_transaction"]
    change = f" ({second / first - 1:+.1%})" if first else ""
    out.print(f"\nWAL bytes per transaction: A {first:,.1f}, B {second:,.1f}{change}.")
