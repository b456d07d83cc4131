"""pgsonde tune"""

import os
from pathlib import Path

import click
from rich.console import Console

from pgsonde_probes.errors import PgsondeError

from ..params import options
from ..params.options import PATH, Target
from ..tuning.journal import KEPT, UNDOING, WRITING, WRITTEN, Journal, default_folder
from ..tuning.procedure import Procedure
from ..views.printing import print_json
from ..views.terminal import console
from ..views.tuning import Outcome, report_json, show_proposal, show_result

_SECONDS = 30.0
_LEAST_SECONDS = 3.0


def _manual_undo(folder: Path, data_directory: Path) -> str:
    """Return the edits that undo the last change while the server is down, as a message."""
    inode = data_directory.stat().st_ino if data_directory.exists() else 0
    with Journal(folder, os.path.realpath(data_directory), inode) as journal:
        states = WRITING, WRITTEN, KEPT, UNDOING
        steps = entry.having(*states) if (entry := journal.last(*states)) else []
    edits = [
        f"remove the line for {step.key.name}"
        if step.before is None
        else f"set {step.key.name} = '{step.before}'"
        for step in steps
        if step.key.system
    ]
    file = data_directory / "postgresql.auto.conf"
    return (
        f"\nTo undo the change while it is down, edit {file}: {'; '.join(edits)}" if edits else ""
    )


def _ask(question: str) -> bool:
    """Ask a yes or no question. Ctrl-C, or the end of the input, counts as no."""
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        click.echo(err=True)
        return False


def _tune(procedure: Procedure, out: Console, yes: bool, dry_run: bool, stage: bool) -> int:
    """Propose changes, and apply them if confirmed. Return how many notes were shown."""
    procedure.propose(stage)
    report, shown = procedure.report, len(procedure.report.notes)
    show_proposal(out, report)
    if (proposed := report.having("proposed")) and not dry_run:
        question = (
            f"\nMake {'this change' if len(proposed) == 1 else f'these {len(proposed)} changes'}?"
        )
        if yes or click.confirm(question, err=True):
            procedure.apply(proposed.__contains__)
    return shown


@click.command()
@options.server
@options.duration(
    f"How long to record. A trial takes 2 to 5 times as long.  [default: {_SECONDS:.0f}s]"
)
@click.option("--yes", is_flag=True, help="Ask nothing: make the changes, and stop at any doubt.")
@click.option("--dry-run", is_flag=True, help="Show the changes, and make none.")
@click.option("--verify", is_flag=True, help="Judge the last change, such as after its restart.")
@click.option("--undo", is_flag=True, help="Put back what the last tune changed.")
@click.option("--stage", is_flag=True, help="Also write the settings that take a restart.")
@click.option(
    "--journal",
    type=PATH,
    metavar="DIR",
    envvar="PGSONDE_JOURNAL",
    help="Where to record the changes. By default /var/lib/pgsonde-tune, for root.",
)
@options.no_calls
@options.output_format("text", "json")
def tune(
    target: Target,
    duration: float | None,
    yes: bool,
    dry_run: bool,
    verify: bool,
    undo: bool,
    stage: bool,
    journal: Path | None,
    no_calls: bool,
    form: str,
) -> None:
    """Apply the advised settings, and check the result.

    It records, shows the changes and asks. Then it tries the new values in turns with the old ones,
    and keeps them only if that shows that they do no harm. It never restarts anything.

    \b
    Examples:
      sudo pgsonde tune
      sudo pgsonde tune --duration 10s --yes
      sudo pgsonde tune --undo
    """
    if yes + dry_run + verify + undo > 1:
        raise click.UsageError("give only one of --yes, --dry-run, --verify and --undo")
    if (stage and (verify or undo)) or (duration and undo):
        raise click.UsageError("--undo takes no --duration; --undo and --verify take no --stage")
    if duration and duration < _LEAST_SECONDS:
        raise click.BadParameter(
            f"it must be at least {_LEAST_SECONDS:.0f} s", param_hint="--duration"
        )
    folder = journal or default_folder()
    try:
        server = target.find()
    except PgsondeError as error:
        if undo and target.data_directory:
            raise PgsondeError(f"{error}{_manual_undo(folder, target.data_directory)}") from None
        raise
    data = server.proc / "cwd"
    out, shown = console(stderr=form == "json"), 0
    with Journal(folder, os.readlink(data), data.stat().st_ino) as opened:
        procedure = Procedure(
            target, opened, duration or _SECONDS, lambda q: not yes and _ask(q), not no_calls
        )
        if undo:
            procedure.undo()
        elif verify:
            procedure.verify()
        else:
            shown = _tune(procedure, out, yes, dry_run, stage)
    if form == "json":
        print_json(report_json(procedure.report))
    elif verify or procedure.report.outcome not in (Outcome.NOTHING, Outcome.PROPOSED):
        show_result(out, procedure.report, shown)
