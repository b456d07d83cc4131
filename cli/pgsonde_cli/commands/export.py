"""pgsonde export"""

from pathlib import Path

import click

from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording.export import export as write_recording
from pgsonde_probes.recording.history.reader import History
from pgsonde_probes.recording.source import open_source
from pgsonde_probes.recording.store.output import draft_of
from pgsonde_tuner.words import duration

from ..exporting.spreadsheet import write_csv
from ..params import options
from ..params.options import PATH
from ..params.ranges import Range, range_options
from ..views.outputs import check_outputs
from ..views.printing import say

_MAX_DAYS = 7


@click.command()
@click.argument("path", type=PATH, metavar="SOURCE")
@range_options
@click.option("-o", "--output", type=PATH, required=True, help="OUT.sonde or OUT.csv.")
@options.force
def export(path: Path, when: Range, output: Path, force: bool) -> None:
    """Cut a range out, as a recording or as CSV.

    SOURCE is a history's folder or a recording. Both outputs hold query text.

    \b
    Examples:
      sudo pgsonde export /var/lib/pgsonde/history --from 03:05 --to 03:20 -o night.sonde
      pgsonde export slow.sonde -o slow.csv
    """
    if (suffix := output.suffix.lower()) not in (".sonde", ".csv"):
        raise click.UsageError(f"{output} must end in .sonde or .csv")
    check_outputs([output], [path], force)
    with open_source(path) as source:
        span = when.within(source)
        if (
            sum(max(0, min(b, span[1]) - max(a, span[0])) for a, b in source.spans)
            > _MAX_DAYS * 86401
        ):
            raise PgsondeError(
                f"an export can have at most {_MAX_DAYS} days. Narrow it with --from and --to, or "
                "copy the whole of it with pgsonde history --copy-to"
            )
        try:
            if suffix == ".sonde":
                seconds = write_recording(source.parts(span), output)
            else:
                # The mark tells Excel that it is UTF-8.
                with (
                    draft_of(output) as draft,
                    draft.open("w", encoding="utf-8-sig", newline="") as file,
                ):
                    seconds = write_csv(source.parts(span), file)
        except OSError as error:
            raise PgsondeError(f"cannot write {output}: {error.strerror}") from None
        for note in source.damage_notes if isinstance(source, History) else ():
            say(f"Note: {note}")
    say(f"Wrote {duration(seconds)} to {output}.")
