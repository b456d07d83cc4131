"""pgsonde report"""

from pathlib import Path

import click

from pgsonde_probes.recording import open_recording

from ..params.options import PATH, force_option, run_option
from ..views.outputs import check_outputs, write_output
from ..views.words import say


@click.command()
@click.argument("file", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The HTML file to write.")
@force_option
@run_option
def report(file: Path, output: Path, force: bool, run: int | None) -> None:
    """Turn a recording into one HTML page to share.

    It needs no network to open. It holds query text, and the names of roles and tables.

    \b
    Example:
      sudo pgsonde record --stacks -o slow.sonde --duration 1min
      pgsonde report slow.sonde -o slow.html
    """
    check_outputs([output], [file], force)
    with open_recording(file, run) as recording:
        from ..report.page import page  # loads the plotting library, which --help doesn't need

        write_output(output, page(recording))
    say(f"Wrote {output}.")
