"""Measures the CPU time that tracing costs, and pauses the costliest probes past a limit."""

import time
from collections import deque
from collections.abc import Callable, Mapping

from ...bpf.tracer import Hook, Tracer
from .usdt import Usdt

__all__ = ["PROCESS", "Valve"]

PROCESS = "process"
_PROBE_POINTS = "probe_points"
_HOOKS = {"slru_io": Hook.SYSCALLS, "waits": Hook.SCHEDULER}
_SPAN_SECONDS = 3.0
_FIRST_PAUSE_SECONDS = 10.0
_MAX_PAUSE_SECONDS = 320.0


class Valve:
    """Keeps pgsonde's CPU use under a limit. Call adjust() between intervals."""

    def __init__(
        self,
        tracer: Tracer,
        usdt: Usdt,
        limit: float,
        cpus: float,
        tell: Callable[[str, str], None],
    ) -> None:
        """Take `limit` as a share of the server's `cpus`, since the probes run in its processes."""
        self._tracer, self._usdt, self._limit, self._tell = tracer, usdt, limit, tell
        self._cpus = cpus
        self._before = self._costs()
        self._history = deque([(time.monotonic(), self._before)])
        self._resumes_at: dict[str, float] = {}
        self._last_pause: dict[str, tuple[float, float]] = {}

    @property
    def shed(self) -> set[str]:
        """The names of what is detached now to stay under the CPU limit.

        They are "slru_io" for system calls, "waits" for the scheduler, and USDT probes' features.
        """
        return {*self._resumes_at.keys() & _HOOKS.keys(), *self._usdt.paused}

    def _costs(self) -> dict[str, float]:
        costs = {name: self._tracer.hook_seconds(hook) for name, hook in _HOOKS.items()}
        return costs | {_PROBE_POINTS: self._usdt.seconds(), PROCESS: time.process_time()}

    def adjust(self) -> Mapping[str, float]:
        """Pause the costliest probes if pgsonde is over its CPU limit, and resume any that are due.

        Return the CPU seconds used since the last call, by part: "slru_io" (system calls), "waits"
        (the scheduler), "probe_points" (USDT probes) and "process" (pgsonde's own).
        """
        now, costs = time.monotonic(), self._costs()
        self._history.append((now, costs))
        while now - self._history[1][0] >= _SPAN_SECONDS:
            self._history.popleft()
        began, earlier = self._history[0]
        available = max(now - began, _SPAN_SECONDS) * self._cpus
        shares = {name: (costs[name] - earlier[name]) / available for name in costs}
        attached = [n for n in shares if n != PROCESS and n not in self._resumes_at and shares[n]]
        if attached and (total := sum(shares.values())) > self._limit:
            self._shed(max(attached, key=shares.__getitem__), total, now)
            self._history = deque([(now, costs)])  # what is left is judged by itself
        for name in [name for name, due in self._resumes_at.items() if now >= due]:
            del self._resumes_at[name]
            if name in _HOOKS:
                self._tracer.attach_hook(_HOOKS[name])
            self._tell("resumed", f"Tracing {name} again.")
        self._usdt.resume()
        return self._since_last(costs)

    def stand_by(self) -> Mapping[str, float]:
        """Return the CPU seconds that each part of pgsonde used since the last call, by its name.

        Call this in place of adjust() while pgsonde only samples, and so has no probes to pause.
        """
        costs = self._costs()
        self._resumes_at.clear()
        self._history = deque([(time.monotonic(), costs)])
        return self._since_last(costs)

    def _since_last(self, costs: dict[str, float]) -> Mapping[str, float]:
        before, self._before = self._before, costs
        return {name: costs[name] - before[name] for name in costs}

    def _shed(self, name: str, share: float, now: float) -> None:
        """Detach the probes called `name` for a while, and tell the user.

        The pause doubles if their previous pause ended less than a minute ago.
        """
        ended, pause = self._last_pause.get(name, (-float("inf"), 0.0))
        pause = min(2 * pause, _MAX_PAUSE_SECONDS) if now - ended < 60 else _FIRST_PAUSE_SECONDS
        self._last_pause[name] = now + pause, pause
        self._resumes_at[name] = now + pause
        if name in _HOOKS:
            self._tracer.detach_hook(_HOOKS[name])
        else:
            self._usdt.pause(now + pause)
        self._tell(
            "shed",
            f"pgsonde took {share * 100:.3g}% of the CPUs, past its limit of "
            f"{self._limit * 100:g}%, so {name} is not traced for {pause:.0f} s.",
        )
