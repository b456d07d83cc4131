"""Whether the server is better or worse after a change, and how each setting's figure moved.

The measure is the time that sessions are active, for each transaction. It rises when a fixed number
of clients get less done, and also when a fixed rate of work takes longer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from statistics import median

from pgsonde_probes.recording import Recording

from .. import policy
from ..activity import rates
from ..activity.summary import summarise
from ..advice import Advice
from ..series.comparison import Comparison, compare
from .proposals import FINDING_OF

__all__ = ["Effect", "Figure", "Judgement", "Pace", "judge"]

_BLOCKS = 5
_CLEAR_RATIO = 1.25  # throughput moves by a fifth from run to run
_SESSIONS = ("client backend", "parallel worker", "walsender", "logical replication")


class Effect(StrEnum):
    BETTER = "better"
    SAME = "same"
    WORSE = "worse"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Pace:
    """Of one recording."""

    transactions_per_second: float
    active_sessions: float
    """On average."""
    seconds_per_transaction: float
    """The median of its parts."""
    parts: tuple[float, ...]
    """The same in each of up to five parts of the recording, the lowest first."""


@dataclass(frozen=True)
class Figure:
    """What one setting was meant to lower."""

    setting: str
    what: str
    before: float
    predicted: float | None
    measured: float


@dataclass(frozen=True)
class Judgement:
    effect: Effect
    reason: str
    before: Pace | None
    after: Pace | None
    comparison: Comparison
    """It has the predictions for caches."""
    figures: tuple[Figure, ...]
    """For the other settings."""


def _work(recording: Recording, first: int, last: int) -> tuple[float, float]:
    """The transactions a second and the active sessions, from one poll to another."""
    samples = recording.samples[first : last + 1]
    ended = sum(rates.total(samples, name) or 0 for name in ("commits", "rollbacks"))
    part = recording.between(samples[0].time_ns, samples[-1].time_ns)
    queries = summarise(part).queries.items()
    active = sum(u.seconds for who, u in queries if (who.backend_type or "").startswith(_SESSIONS))
    seconds = (samples[-1].time_ns - samples[0].time_ns) / 1e9
    return max(1, ended) / seconds, active / part.seconds if part.seconds else 0.0


def _pace(recording: Recording) -> Pace | None:
    steps = len(recording.samples) - 1
    if steps < 1 or "query_cpu" not in recording.header.features:
        return None
    edges = sorted({round(steps * block / _BLOCKS) for block in range(_BLOCKS + 1)})
    blocks = (_work(recording, first, last) for first, last in pairwise(edges))
    parts = tuple(sorted(active / rate for rate, active in blocks))
    return Pace(*_work(recording, 0, steps), median(parts), parts)


def _clearly_slower(one: Pace, other: Pace) -> bool:
    """By a clear margin, and with the middle halves of their parts not overlapping."""
    low, high = one.parts[len(one.parts) // 4], other.parts[-1 - len(other.parts) // 4]
    return one.seconds_per_transaction > _CLEAR_RATIO * other.seconds_per_transaction and low > high


def _is_idle(pace: Pace) -> bool:
    return pace.active_sessions < policy.NOTICEABLE_LOAD


def _effect(before: Pace | None, after: Pace | None) -> tuple[Effect, str]:
    if not (before and after):
        return Effect.UNKNOWN, "A recording has too few polls to tell how the server did."
    if _is_idle(after) and after.transactions_per_second < before.transactions_per_second / 2:
        return Effect.UNKNOWN, "The load had ended, so there was nothing to measure."
    if _clearly_slower(after, before) and not _is_idle(after):
        if after.transactions_per_second > _CLEAR_RATIO * before.transactions_per_second:
            return Effect.UNKNOWN, "Transactions take longer, but there are many more of them."
        return Effect.WORSE, "Transactions take longer than before."
    if _clearly_slower(before, after):
        return Effect.BETTER, "Transactions take less time than before."
    return Effect.SAME, "Transactions take about as long as before."


def _figures(settings: Sequence[str], before: Advice, after: Advice) -> Iterator[Figure]:
    def spilled(advice: Advice) -> float:
        return sum(slot.decoder.spill.bytes for slot in advice.slots) / advice.seconds

    def lost(advice: Advice, kind: str) -> float:
        return sum(each.seconds for each in advice.findings if each.kind == kind) / advice.seconds

    for name in dict.fromkeys(settings) if before.seconds and after.seconds else ():
        if name == "logical_decoding_work_mem":
            others = (slot for slot in before.slots if not slot.recommended_memory_kb)
            left = sum(slot.decoder.spill.bytes for slot in others) / before.seconds
            yield Figure(name, "bytes spilled a second", spilled(before), left, spilled(after))
        elif kind := FINDING_OF.get(name):
            what = f"seconds lost to {kind} a second"
            yield Figure(name, what, lost(before, kind), None, lost(after, kind))


def _critical(advice: Advice) -> set[str]:
    """The kinds that threaten an outage soon."""
    urgent = (f for f in advice.findings if policy.risk(f.seconds_left) is policy.Severity.CRITICAL)
    return {finding.kind for finding in urgent}


def judge(before: Recording, after: Recording, settings: Sequence[str]) -> Judgement:
    """`settings` are those that were changed in between."""
    comparison, paces = compare(before, after), (_pace(before), _pace(after))
    effect, reason = _effect(*paces)
    if after.server_stopped:
        effect, reason = Effect.WORSE, "The server stopped or crashed."
    elif new := _critical(comparison.after) - _critical(comparison.before):
        effect, reason = Effect.WORSE, f"A limit is now near: {', '.join(sorted(new))}."
    figures = tuple(_figures(settings, comparison.before, comparison.after))
    return Judgement(effect, reason, *paces, comparison, figures)
