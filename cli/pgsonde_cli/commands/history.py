"""pgsonde history"""

from contextlib import closing
from pathlib import Path

import click

from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording.history.copying import copy_history
from pgsonde_probes.recording.history.reader import History
from pgsonde_tuner.causes import arrange
from pgsonde_tuner.episodes.stored import LOGGED, overlapping
from pgsonde_tuner.words import moment, period

from ..params import options
from ..params.options import PATH
from ..params.ranges import Range, range_options
from ..views.history import Listing, listing_json, listing_lines
from ..views.printing import print_json, say


@click.command()
@click.argument("folder", type=PATH, metavar="DIR")
@range_options
@options.output_format("text", "json")
@click.option(
    "--copy-to",
    type=PATH,
    metavar="NEW_DIR",
    help="Copy the whole history to a new folder. Unlike cp or tar, this is safe while serve runs.",
)
def history(folder: Path, when: Range, form: str, copy_to: Path | None) -> None:
    """List a history's episodes, outages and changes of settings.

    DIR is the folder given to serve --history. It can be read while serve runs.

    \b
    Examples:
      sudo pgsonde history /var/lib/pgsonde/history --from -12h
      sudo pgsonde history /var/lib/pgsonde/history --copy-to copy
      pgsonde history copy --from 'yesterday 03:00' --to 04:00 --format json
    """
    if copy_to and (when or form != "text"):
        raise click.UsageError(
            "--copy-to copies the whole history, with no --from, --to or --format. "
            "To cut out a range, use pgsonde export"
        )
    if folder.is_file():
        raise PgsondeError(f"{folder} is not a folder; for a recording's findings, use advise")
    with closing(History(folder)) as source:
        if copy_to:
            _copy(source, copy_to)
            return
        listing = _listing(source, when)
    if form == "json":
        print_json(listing_json(listing))
    else:
        click.echo("\n".join(listing_lines(listing)))


def _copy(source: History, target: Path) -> None:
    start = source.recorded_spans[0][0]  # raises an error if the folder holds no history
    damaged = copy_history(source.path, target)
    with closing(History(target)) as copy:
        say(f"Copied {period(start, copy.recorded_spans[-1][1])} to {target}.")
    if damaged:
        names = ", ".join(path.name for path in damaged)
        raise PgsondeError(f"the copy lacks these files, which are damaged: {names}")


def _listing(source: History, when: Range) -> Listing:
    outages = source.outages()
    # Nothing is traced while the server is down, but that time is not unknown.
    known = sorted([*source.recorded_spans, *((each.start, each.end) for each in outages)])
    start, end = span = when.among(known, source.path)
    stored = source.episodes(span)
    episodes = arrange(overlapping(stored, *span))
    listed = {(each.kind, each.subject, each.start) for each in episodes}
    logged = overlapping((each for each in stored if each.get(LOGGED)), *span)
    notes = source.damage_notes
    if older := [each for each in source.episode_only_spans if each[0] < end and start < each[1]]:
        notes.append(
            f"Of the time before {moment(older[-1][1])}, the size limit (--max-disk) has left "
            "only the episodes and events."
        )
    return Listing(
        span,
        sorted(episodes, key=lambda each: each.start),
        [each for each in logged if (each.kind, each.subject, each.start) not in listed],
        source.events(span),
        [each for each in outages if each.start <= end and start <= each.end],
        source.gaps(span),
        notes,
    )
