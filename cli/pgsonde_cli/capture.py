"""Runs a recorder until a time is up, a command ends or a signal arrives, and shows progress."""

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from pgsonde_probes import host
from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recorder import Recorder
from pgsonde_probes.recording import Note

from .options import Target
from .views.words import plain, say

__all__ = ["capture", "summary"]


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Collects the signals that ask us to stop. One that is ignored, as under nohup, stays so."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def summary(recorder: Recorder) -> str:
    totals = recorder.totals
    return (
        f"{recorder.seconds:.1f} s: {totals.reads:,} SLRU reads, {totals.writes:,} writes, "
        f"{totals.lost:,} lost events"
    )


def capture(
    target: Target, path: Path, seconds: float | None, command: Sequence[str], overwrite: bool
) -> tuple[Recorder, int]:
    """Returns the finished recorder and the command's exit status, which is 0 if we ended it."""
    host.check_privileges()
    if command and not shutil.which(command[0]):
        raise PgsondeError(f"cannot run {command[0]}: no such program, or it is not executable")
    server = target.find()
    live = sys.stderr.isatty() and not command
    erase = "\r\x1b[K" if live else ""

    def show_note(note: Note) -> None:
        click.echo(f"{erase}Note: {plain(note.text)}", err=True)

    def show_progress() -> None:
        if live:
            click.echo(erase + summary(recorder), err=True, nl=False)

    recorder = Recorder(server, path, target.conninfo, overwrite=overwrite, on_note=show_note)
    child, interrupted = None, False
    with _stop_signals() as signals:
        try:
            with recorder:
                deadline = time.monotonic() + (seconds or float("inf"))
                until = f"for {seconds:g} s" if seconds else "until Ctrl-C"
                say(f"Recording {server}, {f'while {command[0]} runs' if command else until}.")
                child = subprocess.Popen(command) if command else None
                recorder.run(
                    lambda: (
                        bool(signals)
                        or time.monotonic() >= deadline
                        or (child is not None and child.poll() is not None)
                    ),
                    show_progress,
                )
        finally:
            click.echo(erase, err=True, nl=False)
            # Unless we were told to stop, the user's command is left to finish its work.
            while child and child.poll() is None:
                if signals:
                    child.send_signal(signals.pop())
                    interrupted = True
                time.sleep(0.05)
    return recorder, child.returncode if child and not (signals or interrupted) else 0
