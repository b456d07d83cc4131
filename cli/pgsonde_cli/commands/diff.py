"""pgsonde diff"""

import json
from pathlib import Path

import click

from pgsonde_probes.recording import open_recording
from pgsonde_tuner import compare

from ..options import PATH, format_option
from ..views.comparison import comparison_json, show_comparison
from ..views.terminal import console


@click.command()
@click.argument("before", type=PATH)
@click.argument("after", type=PATH)
@format_option("text", "json")
def diff(before: Path, after: Path, form: str) -> None:
    """Compare two recordings, and check what the first predicted against the second.

    \b
    Example:
      pgsonde diff slow.sonde resized.sonde
    """
    with open_recording(before) as first, open_recording(after) as second:
        comparison = compare(first, second)
    if form == "json":
        click.echo(json.dumps(comparison_json(comparison), indent=2))
    else:
        show_comparison(console(), comparison)
