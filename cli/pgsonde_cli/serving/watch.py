"""Hands each update to the metrics and the flight recorder, and notices when a finding starts."""

import time

from pgsonde_probes.capture.flight.history import Moment
from pgsonde_probes.capture.flight.recorder import FlightRecorder
from pgsonde_tuner import Advice

from ..live.advice import LiveAdvice
from ..live.feed import Update
from ..views.words import say
from .metrics import SIGNAL, Metrics

__all__ = ["Watch"]

# Of one CPU.
_SIZING_SHARE = 0.02
_ADVICE_SHARE = 0.02
_ADVICE_PERIOD_NS = 4 * 10**9
_QUIET_SECONDS = 300  # a finding that comes back sooner is the same incident


class Watch:
    """What `serve` does with each second of tracing."""

    def __init__(self, metrics: Metrics, flight: FlightRecorder | None) -> None:
        self._metrics, self._flight = metrics, flight
        self._advisor = LiveAdvice(_SIZING_SHARE, _ADVICE_SHARE)
        self._seen_at: dict[str, float] = {}

    def update(self, update: Update) -> None:
        """Counts and keeps the update, and renews the advice if that is due."""
        window, interval = update.window, update.tick.interval
        self._metrics.count(update.header, update.tick, window)
        if self._flight:
            self._flight.append(update.server, Moment(update.header, update.tick, window))
        due = interval.end_ns // _ADVICE_PERIOD_NS > interval.start_ns // _ADVICE_PERIOD_NS
        due |= interval.sampled and any(not each.sampled for each in window.intervals[-2:])
        if (due or window.server_stopped) and (advice := self._advisor.renew(window)):
            if not window.server_stopped:
                self._metrics.advise(advice)
            self._notice(advice)

    def _notice(self, advice: Advice) -> None:
        now = time.monotonic()
        for finding in advice.findings:
            if now - self._seen_at.get(finding.kind, -float("inf")) > _QUIET_SECONDS:
                say(f"Finding {finding.kind}: {finding.summary} {finding.action}")
                if self._flight:
                    self._flight.trigger(finding.kind)
            self._seen_at[finding.kind] = now

    def on_signal(self) -> None:
        """Writes a recording on request."""
        if self._flight:
            self._flight.trigger(SIGNAL)
        else:
            say("There is nothing to write: the flight recorder needs --recordings.")
