"""So much WAL is written that checkpoints follow each other, and each makes the WAL larger."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import PAGE_BYTES

from ...advice import Finding
from ...policy import Nature
from ...words import amount, span
from .. import actions
from .._facts import Facts
from .._signs import About, Second, Signal
from .._toll import WaitCost, held_up, holds_up, spelled, toll

ABOUT = About("max_wal_size forces checkpoints too often", Nature.HAZARD, "WAL", needs_sql=True)
_OFTEN_SECONDS = 30  # the default of checkpoint_warning
_USUAL_SECONDS = 300  # and of checkpoint_timeout
_WORTH_RAISING = 1.25
_LEAST_CHECKPOINTS = 2


def _allowance(facts: Facts) -> tuple[int, float] | None:
    """max_wal_size, and how much WAL that allows between two checkpoints."""
    size, spread = facts.number("max_wal_size"), facts.settings.get("checkpoint_completion_target")
    if not (size and spread) or facts.recording.polls[-1].in_recovery:
        return None
    return size << 20, (size << 20) / (1 + float(spread.value))


def _image_share(facts: Facts) -> float:
    """At most: a page's free space is left out, and it may be compressed."""
    return min(
        1.0, (facts.grown("page_images") or 0) * PAGE_BYTES / (facts.grown("wal_bytes") or 1)
    )


def _waits(facts: Facts) -> WaitCost:
    """They are this kind's cost only if most of the WAL is there because of the checkpoints."""
    events = spelled(facts, "io:walsync", "io:walwrite", "lwlock:walwrite", "lwlock:walinsert")
    return toll(facts, events) if 2 * _image_share(facts) >= 1 else WaitCost()


def signs(second: Second) -> Iterator[Signal]:
    facts = second.facts
    if (allowed := _allowance(facts)) and (
        facts.rate("wal_bytes") or 0
    ) * _OFTEN_SECONDS >= allowed[1]:
        yield Signal(_waits(facts).seconds)


def _affordable_mb(size: int, needed: float, free: int) -> int | None:
    """It leaves half of the free space. None if that is too little to make a difference."""
    advised = int(min(needed, size + free / 2))
    return advised >> 20 if advised >= _WORTH_RAISING * size else None


def find(facts: Facts) -> Iterator[Finding]:
    count, written = facts.grown("checkpoints_requested") or 0, facts.grown("wal_bytes") or 0
    if (
        not (allowed := _allowance(facts))
        or min(count, 2 * written / allowed[1]) < _LEAST_CHECKPOINTS
    ):
        return
    (size, between), rate, paid = allowed, facts.rate("wal_bytes") or 0.0, _waits(facts)
    apart, needed = (
        1 / (facts.rate("checkpoints_requested") or 1),
        rate * _USUAL_SECONDS * size / between,
    )
    rooms = [each.wal_free_bytes for each in facts.recording.polls if each.wal_free_bytes]
    action = (
        f"Raise max_wal_size, which takes only a reload. At this rate {amount(needed)} would put "
        "checkpoints five minutes apart. The disk has to hold whatever you set"
        f"{f', and has {amount(rooms[-1])} free' if rooms else ''}, and recovery from a crash "
        f"takes longer. {actions.where_to_set(facts.settings, 'max_wal_size')}"
    )
    yield Finding(
        kind="checkpoint_pressure",
        seconds=paid.seconds,
        cpu_seconds=paid.cpu_seconds,
        pids=(),
        queries=paid.queries,
        events=paid.events,
        held_up=held_up(facts, paid),
        summary=f"At {amount(rate)} of WAL a second, the {amount(size)} of max_wal_size force a "
        f"checkpoint every {span(apart)}. After each, a page's first change logs the whole page. "
        f"Such pages are up to {_image_share(facts):.0%} of the WAL.",
        evidence={
            "checkpoints": count,
            "seconds_apart": round(apart, 2),
            "max_wal_size_bytes": size,
            "advised_max_wal_size_mb": _affordable_mb(size, needed, rooms[-1]) if rooms else None,
            "wal_bytes_per_second": round(rate),
            "page_images_per_second": round(facts.rate("page_images") or 0),
            "holds_sessions_up": holds_up(facts, paid),
        },
        action=f"{action.strip()} Never turn off full_page_writes.",
    )
