"""The results of workloads, as tables and as JSON."""

from dataclasses import asdict
from typing import Any

from rich.console import Console

from pgsonde_workloads.pairs import Spread, spread
from pgsonde_workloads.runner import Measurement, Pairs, speed_ratio

from .terminal import table
from .wal import show_wal, wal_json

__all__ = ["comparison_json", "run_json", "show_comparison", "show_run"]


def run_json(run: Measurement) -> dict[str, Any]:
    slrus = {name: asdict(stat) for name, stat in run.slrus.items()}
    speed = {key: value for key, value in asdict(run.throughput).items() if key != "each_second"}
    return {"server_version": run.server_version, **speed, "slrus": slrus}


def show_run(out: Console, run: Measurement) -> None:
    speed = run.throughput
    out.print(
        f"PostgreSQL {run.server_version}: {_rate(speed.tps)} TPS, {speed.latency_ms:.2f} ms "
        f"average latency, {speed.transactions:,} transactions\n"
    )
    rows = table("pg_stat_slru", ">zeroed", ">hits", ">reads", ">writes")
    for name, stat in run.slrus.items():
        rows.add_row(name, *(f"{count:,}" for count in asdict(stat).values()))
    out.print(rows)


def _rate(tps: float) -> str:
    return f"{tps:,.0f}" if tps >= 100 else f"{tps:.3g}"


def _tps(pairs: Pairs, side: int) -> Spread:
    return spread(pair[side].throughput.tps for pair in pairs)


def comparison_json(pairs: Pairs) -> dict[str, Any]:
    return {
        "a_tps": asdict(_tps(pairs, 0)),
        "b_tps": asdict(_tps(pairs, 1)),
        "ratio": asdict(speed_ratio(pairs)),
        "pairs": [{"a": run_json(a), "b": run_json(b)} for a, b in pairs],
        "wal": wal_json(pairs),
    }


def show_comparison(out: Console, pairs: Pairs) -> None:
    rows = table(
        "", "PostgreSQL", ">median TPS", ">lowest", ">highest", ">SLRU reads per transaction"
    )
    for side, label in enumerate("AB"):
        runs = [pair[side] for pair in pairs]
        reads = sum(stat.reads for run in runs for stat in run.slrus.values())
        rows.add_row(
            label,
            runs[0].server_version,
            *map(_rate, asdict(_tps(pairs, side)).values()),
            f"{reads / max(1, sum(run.throughput.transactions for run in runs)):.2f}",
        )
    out.print(rows)
    ratio = speed_ratio(pairs)
    out.print(
        f"\nB runs at {ratio.median:.2f} times the speed of A "
        f"({ratio.low:.2f} to {ratio.high:.2f} over {len(pairs)} alternating pairs)."
    )
    show_wal(out, pairs)
