"""A replication slot falls ever further behind, and keeps the WAL from being removed."""

from collections.abc import Iterator, Sequence

from pgsonde_probes.recording.model import Consumer, Poll

from ...advice import Finding
from ...policy import Nature
from ...words import amount, span
from .. import actions
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import spelled

ABOUT = About("a replication slot falls behind", Nature.HAZARD, "replication", needs_sql=True)
_LEAST_GROWTH_BYTES = 256 << 10
_LARGE_BYTES = 1 << 30
_SILENT_SECONDS = 12  # consumers reply every 10 s by default
_LEAST_POLLS = 4
_BUSY = 0.7  # of the walsender's time

_Seen = Sequence[tuple[Poll, Consumer]]


def _is_behind(consumer: Consumer) -> bool:
    """One that takes all that it is sent, and confirms it now and then, is not."""
    return (
        consumer.pid is None
        or (consumer.unsent_bytes or 0) >= _LEAST_GROWTH_BYTES
        or (consumer.silent_seconds or 0) >= _SILENT_SECONDS
    )


def _blocked_seconds(facts: Facts, pid: int | None) -> float:
    sender = facts.activity.backends.get(pid or 0)
    return sender.seconds_in(spelled(facts, "client:walsenderwritedata")) if sender else 0.0


def signs(second: Second) -> Iterator[Signal]:
    if not (second.polls and (poll := second.polls[-1]).consumers):
        return
    earlier = second.facts.recording.polls[0]
    before = {consumer.slot: consumer.lag_bytes or 0 for consumer in earlier.consumers}
    for consumer in poll.consumers:
        lag = consumer.lag_bytes or 0
        if lag >= _LARGE_BYTES or (lag > before.get(consumer.slot, 0) and _is_behind(consumer)):
            seconds = _blocked_seconds(second.facts, consumer.pid)
            yield Signal(seconds, consumer.slot, earlier.time_ns)


def _keeps_growing(seen: _Seen) -> bool:
    lags, third = [consumer.lag_bytes or 0 for _, consumer in seen], max(1, len(seen) // 3)
    rises = min(lags[-third:]) > max(lags[:third]) and lags[-1] > lags[len(lags) // 2]
    return len(lags) >= _LEAST_POLLS and rises and lags[-1] - lags[0] >= _LEAST_GROWTH_BYTES


def _outlook(sample: Poll, consumer: Consumer, rate: float) -> tuple[float | None, str]:
    limits = [
        (room, what)
        for room, what in (
            (sample.wal_free_bytes, "the disk is full"),
            (consumer.safe_bytes, "max_slot_wal_keep_size is reached, and the slot is lost,"),
        )
        if room is not None
    ]
    if rate <= 0 or not limits or consumer.retained_bytes is None:
        return None, ""
    room, what = min(limits)
    return max(0, room) / rate, f" At this rate {what} in {span(max(0, room) / rate)}."


def _who_is_slow(facts: Facts, seen: _Seen) -> tuple[str | None, str]:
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
    if "waits" not in facts.recording.header.features:
        return None, f"Its consumer is {name}."
    sender, blocked = (
        facts.activity.backends.get(consumer.pid),
        _blocked_seconds(facts, consumer.pid),
    )
    busy = facts.load(sender.seconds - blocked) if sender else 0.0
    what = "decoder" if consumer.logical else "walsender"
    if busy >= _BUSY:
        return what, f"Its {what} is busy {min(1, busy):.0%} of the time, and can't keep up."
    return "consumer", (
        f"Its consumer, {name}, is slow or stuck, and not the {what}, which is busy {busy:.0%} of "
        "the time."
    )


def find(facts: Facts) -> Iterator[Finding]:
    samples = facts.recording.polls
    seen = [(s, each) for s in samples for each in s.consumers if each.slot == facts.subject]
    if not seen:
        return
    growing = _keeps_growing(seen)
    if not growing:  # it may have caught up at the very end
        seen = seen[: 1 + max(range(len(seen)), key=lambda at: (seen[at][1].lag_bytes or 0, at))]
        growing = _keeps_growing(seen)
    (first, earliest), (sample, consumer) = seen[0], seen[-1]
    if not growing and (consumer.lag_bytes or 0) < _LARGE_BYTES:
        return
    grown = (consumer.lag_bytes or 0) - (earliest.lag_bytes or 0)
    rate = grown * 1e9 / (sample.time_ns - first.time_ns) if growing else 0.0
    left, outlook = _outlook(sample, consumer, rate)
    slow, who = _who_is_slow(facts, seen)
    kept = consumer.retained_bytes
    summary = f"{'Logical' if consumer.logical else 'Physical'} slot {consumer.slot} is "
    summary += f"{amount(consumer.lag_bytes or 0)} behind"
    summary += f", and {amount(rate)} more each second. " if rate else ". "
    summary += (
        "The WAL that it needs is gone." if kept is None else f"It keeps {amount(kept)} of WAL."
    )
    newest = facts.sightings.recording.polls[-1]
    now = next((each for each in newest.consumers if each.slot == consumer.slot), None)
    if now and 2 * (now.lag_bytes or 0) >= (consumer.lag_bytes or 0):
        action = actions.free_slot(consumer, slow)
    else:
        action, left = actions.Action("It has since caught up or been dropped."), None
    yield Finding(
        kind="slot_lag",
        seconds=_blocked_seconds(facts, consumer.pid),
        seconds_left=left,
        pids=(consumer.pid,) if consumer.pid else (),
        queries=(),
        summary=f"{summary}{outlook} {who}",
        evidence={
            "slot": consumer.slot,
            "logical": consumer.logical,
            "consumer": consumer.application,
            "slow": slow,
            "lag_bytes": consumer.lag_bytes,
            "retained_bytes": kept,
            "lag_bytes_per_second": round(rate),
            "free_disk_bytes": sample.wal_free_bytes,
            "safe_wal_bytes": consumer.safe_bytes,
        },
        action=action.text,
        statements=action.statements,
        subject=consumer.slot,
    )
