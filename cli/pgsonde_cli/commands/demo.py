"""pgsonde demo"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click

from pgsonde_probes import host
from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording import open_recording
from pgsonde_tuner import Verdict, advise
from pgsonde_workloads.installation import find_bindir
from pgsonde_workloads.runner import Variant, measure, prepared_cluster, warm_up
from pgsonde_workloads.scenario import all_scenarios

from ..options import bindir_option
from ..views.advice_text import show_advice
from ..views.terminal import console, table
from ..views.words import say

_CACHE = "subtransaction"
_WARMUP_SECONDS = 2
_RUN_SECONDS = 6


@click.command()
@bindir_option
def demo(bindir: Path | None) -> None:
    """Make a throwaway server thrash, advise on it, and check the advice.

    \b
    Example:
      sudo pgsonde demo
    """
    host.check_privileges()
    bindir, scenario, out = find_bindir(bindir), all_scenarios()["subtrans"], console()
    began = time.monotonic()

    def progress(text: str) -> None:
        say(f"[{time.monotonic() - began:3.0f} s] {text}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demo.sonde")
        with prepared_cluster(scenario, Variant(bindir), progress) as cluster:
            progress("warming up: one open transaction makes every row a pg_subtrans lookup")
            tps = warm_up(cluster, scenario.load, _WARMUP_SECONDS).tps
            each = max(1, round(tps * _RUN_SECONDS / scenario.load.clients))
            load = replace(scenario.load, transactions=each)
            progress(f"recording {each * load.clients:,} transactions")
            measure(cluster, load, path)
            progress("timing the same transactions without the tracer")
            before = measure(cluster, load)
        with open_recording(path) as recording:
            advice = advise(recording)
    out.print()
    show_advice(out, advice)
    out.print()

    cache = advice.slrus[_CACHE]
    if cache.recommendation is None:
        raise PgsondeError(f"the demo's load did not thrash this server. {cache.reason}")
    if cache.verdict is Verdict.NOT_CONFIGURABLE:
        out.print(
            f"PostgreSQL {before.server_version} ran at {before.throughput.tps:,.0f} TPS and can't "
            "be resized. To see the advice checked, run make demo, or give --bindir of 17 or later."
        )
        return

    advised = cache.recommendation.point
    settings = {cache.cache.setting: str(advised.buffers)}
    progress(f"checking the advice with {cache.cache.setting} = {advised.buffers}")
    with prepared_cluster(scenario, Variant(bindir, settings), progress) as cluster:
        progress("warming up")
        warm_up(cluster, load, _WARMUP_SECONDS)
        progress("timing the same transactions again")
        after = measure(cluster, load)

    rows = table("", ">buffers", ">predicted reads", ">measured reads", ">TPS")
    for label, buffers, predicted, run in (
        ("before", cache.current_buffers, "", before),
        ("after", advised.buffers, f"{advised.predicted_reads:,}", after),
    ):
        reads, speed = run.slrus[_CACHE].reads, run.throughput.tps
        rows.add_row(label, str(buffers), predicted, f"{reads:,}", f"{speed:,.0f}")
    out.print()
    out.print(rows)
    gain = after.throughput.tps / before.throughput.tps
    out.print(f"\nAt the advised size the server runs {gain:.1f} times as fast.", style="bold")
