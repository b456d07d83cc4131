"""pgsonde workload"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from pgsonde_probes.recording.store.output import check_output
from pgsonde_probes.server import host
from pgsonde_workloads.installation import find_bindir
from pgsonde_workloads.pairs import alternate
from pgsonde_workloads.runner import Measurement, Variant, run_scenario
from pgsonde_workloads.scenario import Scenario, all_scenarios, with_setup

from ..params import options
from ..params.options import PATH, Command, Decorator
from ..params.units import DURATION, normal_setting
from ..views import workloads as views
from ..views.printing import print_json, say
from ..views.terminal import console, table

_TEXT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MAX_SCRIPT_BYTES = 16 << 20


def _read_script(path: Path) -> str:
    if path.stat().st_size > _MAX_SCRIPT_BYTES:
        raise click.UsageError(f"{path} is larger than the limit of 16 MB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise click.UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _settings_option(name: str, text: str) -> Decorator:
    def parse(_: click.Context, __: click.Parameter, items: Sequence[str]) -> dict[str, str]:
        settings = {}
        for item in items:
            key, equals, value = item.partition("=")
            if not equals or not key.strip():
                raise click.BadParameter(f"{item!r} is not NAME=VALUE")
            settings[key.strip().lower()] = normal_setting(value)
        return settings

    return click.option(name, multiple=True, metavar="NAME=VALUE", callback=parse, help=text)


def _scenario_options(command: Command) -> Command:
    """Add NAME and the options that shape its load, and pass on `scenario` and `warmup`."""

    @click.argument("name", required=False)
    @click.option(
        "--script", type=_TEXT_FILE, multiple=True, help="Your pgbench script, as the load."
    )
    @click.option("--setup", type=_TEXT_FILE, help="Your psql script, run after NAME's own set-up.")
    @click.option(
        "--clients", type=click.IntRange(1, 10_000), help="By default, NAME's own number."
    )
    @options.duration("How long to measure.  [default: 10s]")
    @click.option("--transactions", type=click.IntRange(1), help="Stop after this many per client.")
    @click.option("--warmup", type=DURATION, default="2s", show_default=True)
    @click.option("--seed", type=click.IntRange(0, 2**62), default=1, show_default=True)
    @functools.wraps(command)
    def with_scenario(
        name: str | None,
        script: Sequence[Path],
        setup: Path | None,
        clients: int | None,
        duration: float | None,
        transactions: int | None,
        warmup: float,
        seed: int,
        **rest: Any,
    ) -> Any:
        if duration and transactions:
            raise click.UsageError("give either --duration or --transactions, not both")
        scenarios = all_scenarios()
        scenario = scenarios.get(
            (name or ("pgbench" if script else "")).strip().lower().replace("_", "-")
        )
        if scenario is None:
            raise click.UsageError(f"give --script, or a NAME from: {', '.join(scenarios)}")
        load = replace(
            scenario.load,
            clients=clients or scenario.load.clients,
            seconds=math.ceil(duration or scenario.load.seconds),
            transactions=transactions,
            seed=seed,
        )
        if script:
            load = replace(load, scripts=[_read_script(path) for path in script], options=())
        if setup:
            scenario = with_setup(scenario, _read_script(setup))
        return command(scenario=replace(scenario, load=load), warmup=math.ceil(warmup), **rest)

    return with_scenario


@click.group()
def workload() -> None:
    """Run named scenarios on throwaway clusters.

    \b
    Examples:
      pgsonde workload list
      pgsonde workload run subtrans
    """


@workload.command("list")
def list_scenarios() -> None:
    """List the scenarios.

    \b
    Example:
      pgsonde workload list
    """
    rows = table("name", "what it does")
    rows.columns[0].no_wrap = True
    for scenario in all_scenarios().values():
        rows.add_row(scenario.name, scenario.summary)
    console().print(rows)


@workload.command()
@_scenario_options
@options.bindir
@_settings_option("--set", "A server setting.")
@click.option("-o", "--output", type=PATH, help="Record the run into this file; needs root.")
@options.force
@options.output_format("text", "json")
def run(
    scenario: Scenario,
    warmup: int,
    bindir: Path | None,
    set: dict[str, str],
    output: Path | None,
    force: bool,
    form: str,
) -> None:
    """Run one scenario, and print its throughput and SLRU counts.

    \b
    Examples:
      sudo pgsonde workload run subtrans -o subtrans.sonde
      pgsonde workload run --setup schema.sql --script load.sql --clients 16
    """
    if output:
        host.check_privileges()
        check_output(output, force)
    result = run_scenario(scenario, Variant(find_bindir(bindir), set), warmup, output, force, say)
    if form == "json":
        print_json(views.run_json(result))
    else:
        views.show_run(console(), result)


@workload.command()
@_scenario_options
@options.bindir
@_settings_option("--set", "A server setting for both sides.")
@click.option("--a-bindir", type=PATH, help="Side A's build, in place of --bindir.")
@click.option("--b-bindir", type=PATH, help="Side B's build, in place of --bindir.")
@_settings_option("--a-set", "A server setting for side A.")
@_settings_option("--b-set", "A server setting for side B.")
@click.option("--pairs", type=click.IntRange(1), default=3, show_default=True)
@click.option("--wal", is_flag=True, help="Also report the size of WAL, by record type.")
@options.output_format("text", "json")
def compare(
    scenario: Scenario,
    warmup: int,
    bindir: Path | None,
    set: dict[str, str],
    a_bindir: Path | None,
    b_bindir: Path | None,
    a_set: dict[str, str],
    b_set: dict[str, str],
    pairs: int,
    wal: bool,
    form: str,
) -> None:
    """Run one scenario on two builds or settings, in alternating pairs.

    Each run gets a fresh cluster. With no difference between the sides, it measures the noise.

    \b
    Examples:
      pgsonde workload compare subtrans --b-set subtransaction_buffers=1024
      pgsonde workload compare pgbench --wal --b-bindir build/pg/18-compact-wal/bin
    """

    def side(label: str, variant: Variant) -> Callable[[int], Measurement]:
        def run_once(pair: int) -> Measurement:
            def progress(text: str) -> None:
                say(f"pair {pair + 1} of {pairs}, {label}: {text}")

            return run_scenario(scenario, variant, warmup, progress=progress, wal=wal)

        return run_once

    results = alternate(
        side("A", Variant(find_bindir(a_bindir or bindir), set | a_set)),
        side("B", Variant(find_bindir(b_bindir or bindir), set | b_set)),
        pairs,
    )
    if form == "json":
        print_json(views.comparison_json(results))
    else:
        views.show_comparison(console(), results)
