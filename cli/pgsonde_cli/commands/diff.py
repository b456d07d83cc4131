"""pgsonde diff"""

import json
from pathlib import Path

import click

from pgsonde_probes.recording import open_recording
from pgsonde_tuner import compare

from ..params.options import PATH, format_option
from ..views.comparison import comparison_json, show_comparison
from ..views.terminal import console


@click.command()
@click.argument("before", type=PATH)
@click.argument("after", type=PATH)
@click.option(
    "--runs",
    type=click.IntRange(1),
    nargs=2,
    metavar="N M",
    help="In recordings across restarts, which run of each. By default, the last.",
)
@format_option("text", "json")
def diff(before: Path, after: Path, runs: tuple[int, int] | None, form: str) -> None:
    """Compare two recordings.

    Where a cache's size changed, it checks what the first predicted against the second.

    \b
    Examples:
      pgsonde diff slow.sonde resized.sonde
      pgsonde diff restart.sonde restart.sonde --runs 1 2
    """
    earlier, later = runs or (None, None)
    with open_recording(before, earlier) as first, open_recording(after, later) as second:
        comparison = compare(first, second)
    if form == "json":
        click.echo(json.dumps(comparison_json(comparison), indent=2))
    else:
        show_comparison(console(), comparison)
