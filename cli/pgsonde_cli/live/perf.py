"""Captures a server's stacks with the perf program, for where BPF is not allowed."""

import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from pgsonde_probes.capture.recorder import check_space
from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.probes import SAMPLES_PER_SECOND
from pgsonde_probes.server import Server

from ..flames.perf import find_perf
from ..params.options import Target
from ..views.printing import say
from .child import Child, check_runnable
from .signals import stop_signals

__all__ = ["capture_with_perf"]

_MOST_BYTES = 1 << 30
_PRIVILEGES = (
    "It needs root, CAP_PERFMON, or the server's own user with kernel.perf_event_paranoid under 3"
)


@contextmanager
def _recording(server: Server, path: Path, rate: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run `perf record` on the server's processes during the block.

    perf starts `cat` once it has attached, and ends when `cat` does, even if we are killed.
    """
    pids = ",".join(map(str, [server.pid, *(pid for pid, _ in server.children())]))
    command = [find_perf(), "record", "--event=cpu-clock", f"--freq={rate}", "--call-graph=fp"]
    command += ["--no-buildid-cache", "--no-bpf-event", f"--pid={pids}", f"--output={path}", "cat"]
    command[2:2] = [f"--max-size={_MOST_BYTES}B"]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, 0, None, pipe, pipe, errors, start_new_session=True) as perf,
    ):
        assert perf.stdin and perf.stdout
        with suppress(BrokenPipeError):
            perf.stdin.write(b"\n")
        if attached := perf.stdout.readline():
            yield perf
        perf.stdin.close()
        if perf.wait() or not attached:
            errors.seek(0)
            reason = " ".join(errors.read().split()).removeprefix("Error: ").partition(". ")[0]
            raise PgsondeError(f"perf could not record: {reason}.\n{_PRIVILEGES}")


def capture_with_perf(
    target: Target,
    path: Path,
    seconds: float | None,
    command: Sequence[str],
    samples_per_second: int = SAMPLES_PER_SECOND,
) -> int:
    """Record stacks to `path`. Return the command's exit status, or 0 if a signal ended it."""
    check_runnable(command)
    server = target.find()
    with (
        stop_signals() as signals,
        Child(command, signals) if command else nullcontext() as child,
        _recording(server, path, samples_per_second) as perf,
    ):
        deadline = time.monotonic() + (seconds or float("inf"))
        until = f"while {command[0]} runs" if command else f"for {seconds:g} s"
        say(f"Recording {server} with perf, {until}.")
        if child:
            child.start()
        while not (signals or (child and child.is_over())) and perf.poll() is None:
            if time.monotonic() >= deadline:
                break
            check_space(path, server)
            time.sleep(0.05)
        if perf.poll() == 0:
            say("Note: perf ended early: the server stopped, or its file reached 1 GB.")
    return child.status if child else 0
