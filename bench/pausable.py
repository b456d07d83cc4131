"""Runs a real pgsonde command that can be paused, so that it can take short turns with others.

Launching pgsonde takes a second, in which the host's speed changes by more than pgsonde costs. So
one process takes all the turns. While it is paused, its hooks and timers are off and its clock
stands still. It therefore does each second's work once in each second of its own turns.
"""

import ctypes
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from .interleaving import Turn

NO_FILE_HOOK = "--no-file-hook"
"""An option of this module alone, which makes pgsonde trace as it does before Linux 6.12."""

_DISABLE_PERF_EVENTS, _ENABLE_PERF_EVENTS = 31, 32  # for prctl
_monotonic_ns, _wait = time.monotonic_ns, threading.Event.wait


@contextmanager
def pausable(*arguments: object) -> Iterator[Turn]:
    """Start pgsonde with these arguments, paused. Yield a function that gives it a turn."""
    command = [sys.executable, "-m", "bench.pausable", *map(str, arguments)]
    pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:

        def advance() -> None:
            assert process.stdin and process.stdout and process.stderr
            process.stdin.write(b".")
            assert process.stdout.read(1), process.stderr.read().decode()

        @contextmanager
        def turn() -> Iterator[Callable[[], None]]:
            advance()  # until it has attached
            yield advance  # until it has finished any work that is under way
            advance()  # until it has detached

        try:
            advance()
            advance()
            yield turn
        finally:
            process.kill()


class _Clock:
    """A monotonic clock that can be stopped."""

    def __init__(self) -> None:
        self.lag_ns, self.stopped_ns = 0, 0

    def now_ns(self) -> int:
        return (self.stopped_ns or _monotonic_ns()) - self.lag_ns

    def now(self) -> float:
        return self.now_ns() / 1e9

    def wait(self, event: threading.Event, timeout: float | None = None) -> bool:
        if timeout is None:
            return _wait(event)
        deadline = self.now() + timeout
        while not _wait(event, timeout) and (left := deadline - self.now()) > 0:
            timeout = max(left, 0.05 if self.stopped_ns else 0)
        return event.is_set()


def _main() -> None:
    clock, sources = _Clock(), list[Any]()
    time.monotonic, time.monotonic_ns = clock.now, clock.now_ns
    threading.Event.wait = lambda self, timeout=None: clock.wait(self, timeout)  # type: ignore[method-assign]

    from pgsonde_cli.main import main
    from pgsonde_probes.bpf.bindings import Hook
    from pgsonde_probes.capture import collector
    from pgsonde_probes.capture.sources.tracing import TracingSource
    from pgsonde_probes.capture.tracing import loading
    from pgsonde_probes.capture.tracing.probe_turns import ProbeTurns

    def step(action: Callable[[], object] = lambda: None) -> None:
        if not os.read(0, 1):
            os._exit(1)
        action()
        os.write(1, b".")

    def sleep(seconds: float) -> None:
        end = clock.now() + seconds
        while select.select([0], [], [], max(0, end - clock.now()))[0]:
            wait_for_a_turn()

    def wait_for_a_turn() -> None:
        tracer, prctl = sources[0].tracer, ctypes.CDLL(None).prctl
        running.acquire()  # once any turn of the probes on calls and errors is over
        counting = [each for each in sources[0]._turns if each._state.number]
        hooks = sorted(tracer._attached - {Hook.SOCKETS, Hook.SOCKET_CALLS})

        def pause() -> None:
            for each in counting:
                each._detach()
            for hook in hooks:
                tracer.detach_hook(hook)
            prctl(_DISABLE_PERF_EVENTS)

        def resume() -> None:
            tracer.sample_processes(0)  # so that no sample stands for the pause
            for hook in hooks:
                tracer.attach_hook(hook)
            for each in counting:
                each._attach()
            prctl(_ENABLE_PERF_EVENTS)

        step()
        clock.stopped_ns = _monotonic_ns()
        step(pause)
        step(resume)
        clock.lag_ns, clock.stopped_ns = clock.lag_ns + _monotonic_ns() - clock.stopped_ns, 0
        running.release()

    def take_turn(turns: ProbeTurns, delay: float, length: float) -> None:
        with running:
            turns._detach()
        turns._stopped.wait(delay)
        with running:
            take_turn_at_once(turns, 0, length)

    running, take_turn_at_once = threading.Lock(), ProbeTurns._take_turn
    ProbeTurns._take_turn = take_turn  # type: ignore[method-assign, assignment]

    if NO_FILE_HOOK in sys.argv:
        sys.argv.remove(NO_FILE_HOOK)
        loading.storage = lambda server, probes: None
    ready = TracingSource.ready
    TracingSource.ready = lambda self, header: (sources.append(self), ready(self, header))[1]  # type: ignore[method-assign, func-returns-value]
    collector.time = SimpleNamespace(**vars(time) | {"sleep": sleep})  # type: ignore[attr-defined, assignment]
    main()


if __name__ == "__main__":
    _main()
