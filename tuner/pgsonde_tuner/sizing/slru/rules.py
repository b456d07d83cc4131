"""The rules that turn one cache's curve into a verdict and a size. docs/sizing.md gives reasons."""

from pgsonde_probes.recording.model import ALL_CACHES, MAX_BUFFERS, Cache, Recording

from ... import policy
from ...activity import rates
from ...activity.summary import summarise
from ...advice import Verdict
from ..window import MAX_LOST_SHARE, MIN_SECONDS, TOO_SHORT, no_load
from .curve import Curve, round_up

__all__ = [
    "WORTH_ADDING",
    "growth_pages_per_second",
    "objection",
    "reloads",
    "saved_load",
    "smaller_size",
    "threshold",
    "with_headroom",
    "worth",
    "worth_a_restart",
]

MIN_READS = 100
MAX_UNSETTLED_SHARE = 0.1
WORTH_ADDING = 0.1
"""Of what is worth a restart, once there is to be one."""
BUSIEST_SECONDS = 60.0
HEADROOM_SECONDS = 600.0
MAX_HEADROOM_FACTOR = 4
HARMLESS_READS_A_SECOND = 1
SHRINK_MARGIN = 2


def _busiest(recording: Recording, *caches: str) -> tuple[float, int]:
    """Seconds of reading a second in the busiest minute, or in a shorter whole, and its end."""
    span_ns = min(recording.seconds, BUSIEST_SECONDS) * 1e9
    costs = [
        (interval.end_ns, sum(interval.counts[c].read_ns for c in caches if c in interval.counts))
        for interval in recording.intervals
        if interval.counts
    ]
    first, total, most = 0, 0, (0, 0)
    for end_ns, read_ns in costs:
        total += read_ns
        while end_ns - costs[first][0] > span_ns:
            total -= costs[first][1]
            first += 1
        most = max(most, (total, end_ns))
    return most[0] / span_ns if span_ns else 0.0, most[1]


def _read_load(recording: Recording, cache: str) -> float:
    return _busiest(recording, cache)[0]


def worth_a_restart(recording: Recording) -> float:
    """The seconds of reading a second whose saving the policy would call costly to go without.

    A read also holds up those who wait for its cache's locks, which counts for as much again at
    most. Time in the queue for a CPU is left out: a read has its share of that as of the rest.
    """
    load, end_ns = _busiest(recording, *ALL_CACHES)
    if load < WORTH_ADDING * policy.least_costly_load(0):
        return policy.least_costly_load(0)
    minute = recording.between(end_ns - round(BUSIEST_SECONDS * 1e9), end_ns)
    total = summarise(minute).total
    locks = [event for event in total.waits if event.endswith(("SLRU", "Buffer"))]
    waited = total.seconds_in(locks) / minute.seconds
    active = total.unqueued_seconds / minute.seconds
    counted = min(load, waited)
    return policy.least_costly_load(active - waited + counted) * load / (load + counted)


def reloads(recording: Recording, cache: str) -> bool:
    """Whether a reload can make that cache larger."""
    state = recording.header.caches[cache]
    return (state.limit or 0) > (state.buffers or 0)


def worth(recording: Recording, cache: str) -> str:
    """The end of a sentence, on a gain that is too small."""
    return f"worth a {'change' if reloads(recording, cache) else 'restart'}."


def saved_load(recording: Recording, curve: Curve, avoided_reads: int) -> float:
    """The seconds a second that avoiding so many reads would save."""
    return avoided_reads / max(1, curve.counts.reads) * _read_load(recording, curve.cache)


def threshold(recording: Recording, bar: float) -> float:
    """What one cache must save. One restart serves all, so together they may clear a lower bar."""
    total = sum(_read_load(recording, cache) for cache in ALL_CACHES)
    return WORTH_ADDING * bar if total >= bar else bar


def objection(recording: Recording, curve: Curve, least: float) -> tuple[Verdict, str] | None:
    """Why not to grow this cache; None if that would save `least` seconds a second or more."""
    reads, lost = curve.counts.reads, curve.counts.lost
    unknown = Verdict.INSUFFICIENT_DATA
    if not recording.intervals:
        return unknown, "Its reads were not traced in this window."
    if lost > MAX_LOST_SHARE * (reads + curve.counts.writes):
        return unknown, f"{lost:,} of its events were lost, too many to replay. Record again."
    if doubt := no_load(recording):
        return unknown, doubt

    if saved_load(recording, curve, reads) < least:
        if recording.seconds < MIN_SECONDS:
            return unknown, TOO_SHORT
        if not reads:
            return Verdict.KEEP, "It had no reads, so a larger size would gain nothing."
        return Verdict.KEEP, (
            f"Its reads took {curve.counts.read_ns / 1e9:.3f} s in all; "
            f"avoiding them is not {worth(recording, curve.cache)}"
        )
    if curve.current >= ALL_CACHES[curve.cache].max_buffers:
        return Verdict.KEEP, "It is at the 1 GB limit. Only a narrower range of pages would help."
    if reads < MIN_READS:
        return (
            unknown,
            f"Its reads were slow, but {reads} are too few to size it. Record for longer.",
        )

    avoidable = reads - curve.reads(MAX_BUFFERS)
    if saved_load(recording, curve, avoidable) < least:
        if saved_load(recording, curve, avoidable + curve.profile.read_once) >= least:
            return unknown, (
                f"{curve.profile.read_once:,} of its pages were read only once: either a single "
                "scan, which no size helps, or a working set too wide for this window. "
                "Record for longer."
            )
        return (
            Verdict.KEEP,
            "Even the largest size would avoid too few reads to be "
            f"{worth(recording, curve.cache)}",
        )
    if 2 * curve.profile.read_twice > MAX_UNSETTLED_SHARE * avoidable:
        return unknown, (
            "Its pages were only beginning to repeat, so the working set may be much wider than "
            "this window showed. Record for longer."
        )
    return None


def growth_pages_per_second(recording: Recording, curve: Curve) -> float:
    """New pages count as growth only as far as old ones stay in use."""
    if not recording.seconds:
        return 0.0
    profile = curve.profile
    return max(0, min(profile.created, 2 * (profile.late - profile.early))) / recording.seconds


def with_headroom(needed: int, growth: float) -> int:
    """The needed size plus ten minutes of growth, which is in pages a second."""
    return round_up(min(needed + growth * HEADROOM_SECONDS, needed * MAX_HEADROOM_FACTOR))


def _default_size(recording: Recording, cache: Cache) -> int:
    """At least what the server would choose by itself. Without SQL, the most that it could."""
    if not cache.auto_sized:
        return 32
    shared = recording.settings.get("shared_buffers")
    if shared is None:
        return 1024
    patched_floor = min(256, int(shared.value) // 256) if cache.name == "commit_timestamp" else 32
    return round_up(max(32, patched_floor, min(1024, int(shared.value) // 512)))


def smaller_size(recording: Recording, curve: Curve) -> tuple[int, int] | None:
    """What an oversized cache needs, and that with headroom. None unless it would free half."""
    if (curve.lookups or 0) < MIN_READS or recording.seconds < MIN_SECONDS:
        return None
    if (autosize := recording.settings.get("slru_autosize")) and autosize.value == "on":
        return None
    cache = ALL_CACHES[curve.cache]
    harmless = int(HARMLESS_READS_A_SECOND * recording.seconds)
    needed = curve.smallest_with(curve.counts.reads + harmless)
    # In a window where most pages turned up just once, much of the working set is still unseen.
    point = curve.point(needed)
    if (point.predicted_reads or 0) - (
        point.min_reads or 0
    ) > harmless + MAX_UNSETTLED_SHARE * needed:
        return None
    created = rates.stat_total(recording.polls, cache.name, lambda stat: stat.zeroed)
    if created is None:
        return None
    size = round_up(SHRINK_MARGIN * needed + created / recording.seconds * HEADROOM_SECONDS)
    size = max(size, _default_size(recording, cache))
    return (needed, size) if 2 * size <= curve.current else None
