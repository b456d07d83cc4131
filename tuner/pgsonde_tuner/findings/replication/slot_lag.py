"""A replication slot falls ever further behind, and keeps the WAL from being removed."""

from collections.abc import Iterator, Sequence

from pgsonde_probes.recording.model import POLLS, WAIT_TIME, Consumer, Poll

from ...evidence import ReplicationSlot
from ...words import amount, span
from .. import actions
from ..kind import Cost, Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations

KIND = FindingKind("a replication slot falls behind", Nature.HAZARD, "replication", {POLLS})
_LEAST_GROWTH_BYTES = 256 << 10
_LARGE_BYTES = 1 << 30
_SILENT_SECONDS = 12  # consumers reply every 10 s by default
_LEAST_POLLS = 4
_BUSY_SHARE = 0.7

_Seen = Sequence[tuple[Poll, Consumer]]


class Evidence(ReplicationSlot):
    logical: bool
    consumer: str | None
    slow: str | None
    lag_bytes: int | None
    retained_bytes: int | None
    lag_bytes_per_second: int
    free_disk_bytes: int | None
    safe_wal_bytes: int | None


def _is_behind(consumer: Consumer) -> bool:
    """Return whether a consumer is absent, has unsent WAL, or has stopped confirming."""
    return (
        consumer.pid is None
        or (consumer.unsent_bytes or 0) >= _LEAST_GROWTH_BYTES
        or (consumer.silent_seconds or 0) >= _SILENT_SECONDS
    )


def _blocked_seconds(data: Observations, pid: int | None) -> float:
    sender = data.activity.backends.get(pid or 0)
    return sender.seconds_in(data.seen_events("client:walsenderwritedata")) if sender else 0.0


def signals(data: IntervalObservations) -> Iterator[Signal]:
    if not (data.new_polls and (poll := data.new_polls[-1]).consumers):
        return
    earlier = data.recording.polls[0]
    before = {consumer.slot: consumer.lag_bytes or 0 for consumer in earlier.consumers}
    for consumer in poll.consumers:
        lag = consumer.lag_bytes or 0
        if lag >= _LARGE_BYTES or (lag > before.get(consumer.slot, 0) and _is_behind(consumer)):
            seconds = _blocked_seconds(data, consumer.pid)
            yield Signal(seconds, consumer.slot, earlier.time_ns)


def _keeps_growing(seen: _Seen) -> bool:
    lags, third = [consumer.lag_bytes or 0 for _, consumer in seen], max(1, len(seen) // 3)
    rises = min(lags[-third:]) > max(lags[:third]) and lags[-1] > lags[len(lags) // 2]
    return len(lags) >= _LEAST_POLLS and rises and lags[-1] - lags[0] >= _LEAST_GROWTH_BYTES


def _time_left(poll: Poll, consumer: Consumer, rate: float) -> tuple[float | None, str]:
    """Return the seconds until the disk or the slot's limit is full, and a sentence on that."""
    limits = [
        (room, what)
        for room, what in (
            (poll.wal_free_bytes, "the disk is full"),
            (consumer.safe_bytes, "max_slot_wal_keep_size is reached, and the slot is lost,"),
        )
        if room is not None
    ]
    if rate <= 0 or not limits or consumer.retained_bytes is None:
        return None, ""
    room, what = min(limits)
    return max(0, room) / rate, f" At this rate {what} in {span(max(0, room) / rate)}."


def _who_is_slow(data: Observations, seen: _Seen) -> tuple[str | None, str]:
    """Return which side of the slot is too slow, if that is known, and a sentence on it."""
    consumer = seen[-1][1]
    if (
        consumer.pid is None
        and len(seen) > 1
        and seen[len(seen) // 2][1].position != consumer.position
    ):
        return "consumer", "Its consumer reads it only now and then."
    if consumer.pid is None:
        return "nobody", "Nobody was reading it."
    name = " at ".join(filter(None, [consumer.application or "unnamed", consumer.client]))
    if not data.is_available(WAIT_TIME):
        return None, f"Its consumer is {name}."
    sender, blocked = (
        data.activity.backends.get(consumer.pid),
        _blocked_seconds(data, consumer.pid),
    )
    busy = data.load(sender.seconds - blocked) if sender else 0.0
    what = "decoder" if consumer.logical else "walsender"
    if busy >= _BUSY_SHARE:
        return what, f"Its {what} is busy {min(1, busy):.0%} of the time, and can't keep up."
    return "consumer", (
        f"Its consumer, {name}, is slow or stuck, and not the {what}, which is busy {busy:.0%} of "
        "the time."
    )


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    polls = data.recording.polls
    seen = [(s, each) for s in polls for each in s.consumers if each.slot == data.subject]
    if not seen:
        return
    growing = _keeps_growing(seen)
    if not growing:  # the slot may have caught up at the very end
        seen = seen[: 1 + max(range(len(seen)), key=lambda at: (seen[at][1].lag_bytes or 0, at))]
        growing = _keeps_growing(seen)
    (first, earliest), (poll, consumer) = seen[0], seen[-1]
    if not growing and (consumer.lag_bytes or 0) < _LARGE_BYTES:
        return
    grown = (consumer.lag_bytes or 0) - (earliest.lag_bytes or 0)
    rate = grown * 1e9 / (poll.time_ns - first.time_ns) if growing else 0.0
    left, forecast = _time_left(poll, consumer, rate)
    slow, who = _who_is_slow(data, seen)
    kept = consumer.retained_bytes
    summary = f"{'Logical' if consumer.logical else 'Physical'} slot {consumer.slot} is "
    summary += f"{amount(consumer.lag_bytes or 0)} behind"
    summary += f", and {amount(rate)} more per second. " if rate else ". "
    summary += (
        "The WAL that it needs is gone." if kept is None else f"It keeps {amount(kept)} of WAL."
    )
    newest = data.whole.polls[-1]
    now = next((each for each in newest.consumers if each.slot == consumer.slot), None)
    if now and 2 * (now.lag_bytes or 0) >= (consumer.lag_bytes or 0):
        action = actions.free_slot(consumer, slow)
    else:
        action, left = actions.Action("It has since caught up or been dropped."), None
    yield Diagnosis(
        cost=Cost(_blocked_seconds(data, consumer.pid)),
        seconds_left=left,
        pids=(consumer.pid,) if consumer.pid else (),
        summary=f"{summary}{forecast} {who}",
        evidence=Evidence(
            slot=consumer.slot,
            logical=consumer.logical,
            consumer=consumer.application,
            slow=slow,
            lag_bytes=consumer.lag_bytes,
            retained_bytes=kept,
            lag_bytes_per_second=round(rate),
            free_disk_bytes=poll.wal_free_bytes,
            safe_wal_bytes=consumer.safe_bytes,
        ),
        action=action,
    )
