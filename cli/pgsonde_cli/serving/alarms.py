"""Decides which findings raise an alarm, which logs them in full and writes a recording."""

from collections import defaultdict
from dataclasses import dataclass

from pgsonde_tuner import Finding
from pgsonde_tuner.findings.kind import GAP_SECONDS

__all__ = ["Alarms"]

_QUIET_SECONDS = 300
_SETTLING_SECONDS = 60
_MUCH_WORSE = 4


@dataclass
class _Episode:
    subject: str | None
    start: float
    end: float
    cost: float = 0.0
    """The episode's highest cost, in seconds, in any one position of the sliding window."""
    announced_at: float | None = None
    announced_cost: float = 0.0


class Alarms:
    """Decides which findings raise an alarm.

    A problem raises no alarm if a problem of the same kind, as long and as costly, has just raised
    one. So a flapping fault doesn't flood the log or push older recordings out, and a brief problem
    doesn't hide a larger one. A problem that gets much worse raises another alarm.
    """

    def __init__(self) -> None:
        self._episodes: defaultdict[str, list[_Episode]] = defaultdict(list)

    def is_alarm(self, finding: Finding) -> bool:
        """Return whether the finding raises an alarm. Pass each window's findings in order."""
        recent = [e for e in self._episodes[finding.kind] if finding.end - e.end <= _QUIET_SECONDS]
        same = (
            e
            for e in recent
            if e.subject == finding.subject and finding.start - e.end <= GAP_SECONDS
        )
        if not (own := next(same, None)):
            recent.append(own := _Episode(finding.subject, finding.start, finding.end))
        self._episodes[finding.kind] = recent
        own.end, own.cost = max(own.end, finding.end), max(own.cost, finding.seconds)
        if own.announced_at is None:
            is_alarm = not any(
                e.announced_at is not None
                and e.cost >= own.cost
                and e.end - e.start >= own.end - own.start
                for e in recent
            )
        elif own.end - own.announced_at <= _SETTLING_SECONDS:
            own.announced_cost, is_alarm = own.cost, False
        else:
            is_alarm = finding.seconds > max(1.0, _MUCH_WORSE * own.announced_cost)
        if is_alarm:
            own.announced_at, own.announced_cost = own.end, own.cost
        return is_alarm
