"""Puts together the advice for a whole recording."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pgsonde_probes.recording.model import (
    ALL_CACHES,
    MAX_BUFFERS,
    Recording,
    Transaction,
    at_last_sizes,
    resizes,
)

from . import policy
from .activity import rates
from .activity.causes import overflows
from .activity.locks import blockages
from .activity.notify_queue import backlog
from .activity.slots import SlotReport
from .activity.summary import Activity, StatementKey
from .advice import Advice, CacheAdvice, Change, CurvePoint, Finding, Recommendation, Verdict
from .buffer_advice import Buffers, Limit
from .causes import arrange
from .episodes.describer import Describer, facts_of
from .episodes.stored import overlapping
from .episodes.tracker import Tracker
from .findings import Facts, actions
from .outlook import outlook
from .sizing import rules
from .sizing.agreement import disagreements
from .sizing.allowance import Allowance
from .sizing.budget import share_memory
from .sizing.buffers import size_buffers
from .sizing.curve import FIRST_DOUBLINGS, Curve
from .sizing.demands import slots_within_budget, visibility_within_budget, within_budget
from .sizing.estimate import with_estimates
from .sizing.partial import buffers_for_range, slrus_for_range
from .sizing.untraced import from_statistics
from .words import UNSEEN

__all__ = ["advise", "advise_with_sizes", "gap_notes", "size_caches"]

_RUNS_LISTED = 5
_ONLY_EXACT = {
    *("decoding", "decoding_events", "overflow_events", "multixact_creation"),
    *("csn_lookups", "csn_evictions", "data_reads"),
}
_Decision = Recommendation | tuple[Verdict, str]
_JUST_RESIZED = Verdict.INSUFFICIENT_DATA, "A cache was resized at the very end of this window."
_UNTRUSTED = Verdict.INSUFFICIENT_DATA, "The trace disagrees with pg_stat_slru."


def advise(recording: Recording, at: Sequence[int] = (), max_memory: int | None = None) -> Advice:
    """`at` adds sizes to each curve. `max_memory` limits the sum of all advised sizes, in bytes."""
    slrus = size_caches(recording, [size for size in at if size <= MAX_BUFFERS], max_memory)
    slrus = slrus_for_range(recording, slrus)
    buffers = buffers_for_range(recording, size_buffers(recording, slrus, at, max_memory))
    return advise_with_sizes(recording, slrus, buffers=buffers, max_memory=max_memory)


def size_caches(
    recording: Recording, at: Sequence[int] = (), max_memory: int | None = None
) -> dict[str, CacheAdvice]:
    """The costly part, which a live view repeats less often than the rest."""
    allowance = Allowance.of(recording, max_memory)
    whole, recording = recording, at_last_sizes(recording)
    if whole.intervals and not recording.intervals:
        return {
            n: _cache_advice(recording, n, None, _JUST_RESIZED, at) for n in whole.header.caches
        }
    only_sums = recording.episodes is not None and not recording.unbroken("slru_io").intervals
    if recording.is_all_sampled or only_sums:
        caches = (_cache_advice(recording, n, None, None, ()) for n in recording.header.caches)
        counted = {each.cache.name: from_statistics(each, recording) for each in caches}
        only_sql = recording.header.only_sql and recording.polls
        return with_estimates(counted, recording, allowance) if only_sql else counted
    recording = recording.unbroken("slru_io")  # a replay across a gap would miss its evictions
    curves = {
        name: Curve(recording, name, current, at)
        for name in recording.header.caches
        if (current := recording.header.caches[name].buffers)
    }
    untrusted = disagreements(recording)
    curves = {name: curve for name, curve in curves.items() if name not in untrusted}
    decisions = _decide(recording, curves, allowance) | dict.fromkeys(untrusted, _UNTRUSTED)
    return {
        name: _with_memory_limit(
            _cache_advice(recording, name, curves.get(name), decisions.get(name), at), allowance
        )
        for name in recording.header.caches
    }


def _with_memory_limit(cache: CacheAdvice, allowance: Allowance) -> CacheAdvice:
    """Add to the reason for a larger size that memory limits it, or that the limits are unknown."""
    if not (growth := cache.growth):
        return cache
    reason, (_, limit) = cache.reason, allowance.for_slrus()
    if growth.point.buffers < growth.needed_buffers and limit is not Limit.MAX_MEMORY:
        reason += f" It needs {growth.needed_buffers:,}, but {limit.words} doesn't allow that."
    return replace(cache, reason=f"{reason} {allowance.caveat}".strip())


def _findings(facts: Facts, tracker: Tracker, allowance: Allowance) -> tuple[Finding, ...]:
    recording = facts.recording
    if recording.episodes is not None:
        found = overlapping(recording.episodes, *recording.span)
    else:
        tracker.feed(recording, facts.activity if len(recording.intervals) == 1 else None)
        describer = Describer(recording, facts.slrus, facts, facts.buffers)
        stretches = sorted(tracker.stretches, key=lambda each: (each.start_ns, each.end_ns))
        found = [finding for each in stretches for finding in describer.describe(each)]
    return arrange(within_budget(found, allowance))


def advise_with_sizes(
    recording: Recording,
    slrus: Mapping[str, CacheAdvice],
    tracker: Tracker | None = None,
    buffers: Buffers = Buffers(),  # noqa: B008
    max_memory: int | None = None,
) -> Advice:
    """Everything but sizing, whose result is given. A live view keeps one tracker for a run."""
    if recording.is_all_sampled:
        features = tuple(name for name in recording.header.features if name not in _ONLY_EXACT)
        recording = replace(recording, header=replace(recording.header, features=features))
    facts = facts_of(recording, slrus, buffers)
    allowance = Allowance.of(recording, max_memory).after_slrus(slrus).after_buffers(buffers)
    activity = facts.activity
    last = recording.polls[-1] if recording.polls else None
    version = last.settings.get("server_version") if last else None
    findings = _findings(facts, tracker or Tracker(), allowance)
    slots = slots_within_budget(facts.slots, allowance, findings)
    return Advice(
        header=recording.header,
        seconds=recording.seconds,
        complete=recording.complete,
        has_sql=last is not None,
        server_version=version.value if version else None,
        in_recovery=last.in_recovery if last else None,
        lost_events=sum(interval.lost_events for interval in recording.intervals),
        xids_per_second=rates.xids_per_second(recording.polls),
        oldest_transaction=_oldest(recording),
        slrus=slrus,
        notes=_notes(recording, findings),
        activity=activity,
        blockages=tuple(blockages(recording, activity)),
        overflows=overflows(recording),
        findings=findings,
        slots=slots,
        visibility=visibility_within_budget(recording, facts.visibility, allowance),
        shed_seconds=_shed_seconds(recording),
        run=recording.run,
        runs=tuple(recording.runs),
        changes=(
            *_resizes(recording, slrus),
            *actions.buffer_changes(last, buffers),
            *_decoding_memory(recording, slots, findings),
        ),
        sql_note=_sql_note(recording),
        cache_seconds=at_last_sizes(recording).unbroken("slru_io").seconds or recording.seconds,
        span=recording.span,
        gaps=tuple((recording.time(start), recording.time(end)) for start, end in recording.gaps),
        summed=recording.is_summed,
        outlook=outlook(recording, activity, findings, slrus, buffers),
        buffers=buffers,
        calls=_calls(recording, activity),
    )


def _calls(recording: Recording, activity: Activity) -> dict[StatementKey, tuple[float, float]]:
    looks = [sample for sample in recording.polls if sample.statements]
    listed = {use.query_id for sample in looks for use in sample.statements}
    return {
        who: counted
        for who, usage in activity.queries.items()
        if usage.query_ids & listed and (counted := rates.calls(looks, usage.query_ids))
    }


def _resizes(recording: Recording, slrus: Mapping[str, CacheAdvice]) -> Iterator[Change]:
    last = recording.polls[-1] if recording.polls else None
    for cache in slrus.values():
        if cache.verdict is Verdict.RESIZE and cache.recommendation:
            buffers, restart = (
                cache.recommendation.point.buffers,
                cache.recommendation.needs_restart,
            )
            yield actions.change_setting(last, cache.cache.setting, str(buffers), restart)


def _decoding_memory(
    recording: Recording, slots: Sequence[SlotReport], findings: Sequence[Finding]
) -> Iterator[Change]:
    """Of the slots that get their value from one place, the neediest decides."""
    last = recording.polls[-1] if recording.polls else None
    short = {f.evidence["slot"] for f in findings if f.evidence.get("recommended_work_mem_kb")}
    sizes = {
        (None if slot.sets_own_memory else slot.override, slot.sets_own_memory): kb
        for slot in sorted(slots, key=lambda slot: slot.recommended_memory_kb or 0)
        if slot.name in short and (kb := slot.recommended_memory_kb)
    }
    for (override, own), kb in sizes.items():
        value = f"'{kb >> 10}MB'"
        yield actions.change_setting(last, "logical_decoding_work_mem", value, False, override, own)


def _sql_note(recording: Recording) -> str | None:
    notes = [n for n in recording.notes if n.kind in ("no_sql", "sql_lost", "sql_restored")]
    return notes[-1].text if notes and notes[-1].kind != "sql_restored" else None


def _decide(
    recording: Recording, curves: Mapping[str, Curve], allowance: Allowance
) -> dict[str, _Decision]:
    bar = rules.worth_a_restart(recording)
    least = rules.threshold(recording, bar)
    decisions: dict[str, _Decision] = {}
    needed, wanted = {}, {}
    for name, curve in curves.items():
        if name == "notify" and backlog(recording):
            reason = "A listener keeps the queue from being emptied, which no size cures."
            decisions[name] = Verdict.KEEP, reason
            continue
        own = min(least, policy.NOTICEABLE_LOAD) if rules.reloads(recording, name) else least
        if objection := rules.objection(recording, curve, own):
            decisions[name] = objection
            if objection[0] is Verdict.KEEP and (smaller := rules.smaller_size(recording, curve)):
                enough, size = smaller
                decisions[name] = _recommend(recording, curve, size, enough, False)
            continue
        needed[name] = curve.smallest_sufficient(MAX_BUFFERS)
        growth = rules.growth_pages_per_second(recording, curve)
        wanted[name] = min(ALL_CACHES[name].max_buffers, rules.with_headroom(needed[name], growth))
        if needed[name] <= (limit := recording.header.caches[name].limit or 0):
            wanted[name] = min(wanted[name], limit)  # headroom is not worth a restart

    most_bytes, bound = allowance.for_slrus()
    sizes = dict(wanted)
    if sum(size * ALL_CACHES[name].buffer_bytes for name, size in sizes.items()) > most_bytes:
        sizes = share_memory(curves, needed, wanted, most_bytes)
    saved = {}
    for name, size in sizes.items():
        curve = curves[name]
        if curve.current < size < needed[name]:
            size = sizes[name] = curve.smallest_sufficient(size)
        saved[name] = rules.saved_load(recording, curve, curve.counts.reads - curve.reads(size))

    restart = sum(saved.values()) >= bar
    for name, size in sizes.items():
        by_reload = size <= (recording.header.caches[name].limit or 0)
        worth = rules.worth(recording, name)
        if (restart and saved[name] >= rules.WORTH_ADDING * bar) or (
            by_reload and saved[name] >= policy.NOTICEABLE_LOAD
        ):
            capped = size < wanted[name] and bound is Limit.MAX_MEMORY
            decisions[name] = _recommend(recording, curves[name], size, needed[name], capped)
        elif size < needed[name]:
            reason = f"It needs {needed[name]:,} buffers; what fits within {bound.words}"
            decisions[name] = Verdict.KEEP, f"{reason} is not {worth} {allowance.unknown}".strip()
        else:
            decisions[name] = Verdict.KEEP, f"The reads that it could avoid are not {worth}"
    return decisions


def _recommend(
    recording: Recording, curve: Curve, size: int, needed: int, limited_by_max_memory: bool
) -> Recommendation:
    cache = recording.header.cache(curve.cache)
    entries = size * cache.entries_per_page
    rate = rates.entries_per_second(recording.polls, cache)
    return Recommendation(
        point=curve.point(size),
        needed_buffers=needed,
        memory_bytes=size * cache.buffer_bytes,
        extra_memory_bytes=(size - curve.current) * cache.buffer_bytes,
        limited_by_max_memory=limited_by_max_memory,
        holds_entries=entries or None,
        survives_seconds=entries / rate if rate else None,
        needs_restart=size > (recording.header.caches[curve.cache].limit or 0),
    )


def _points(curve: Curve, extra: Sequence[int]) -> tuple[CurvePoint, ...]:
    """The halvings, the current size, the doublings until the curve is flat, and the extra ones."""
    floor = curve.reads(MAX_BUFFERS)
    falling = sum(curve.reads(size) > floor for size in curve.doublings)
    doublings = curve.doublings[: max(FIRST_DOUBLINGS, falling + 1)]
    return tuple(map(curve.point, sorted({*curve.halvings, curve.current, *doublings, *extra})))


def _cache_advice(
    recording: Recording,
    name: str,
    curve: Curve | None,
    decision: _Decision | None,
    at: Sequence[int],
) -> CacheAdvice:
    cache, state = recording.header.cache(name), recording.header.caches[name]
    counts = recording.totals(name)
    recommendation = None
    if isinstance(decision, Recommendation):
        recommendation = decision
        avoided = counts.reads - (decision.point.predicted_reads or 0)
        gain = f"{decision.point.buffers:,} buffers would avoid {avoided:,} of its "
        gain += f"{counts.reads:,} reads."
        verdict, reason = Verdict.RESIZE, gain
        if decision.extra_memory_bytes < 0:
            reason = (
                f"It is larger than this window needed: {decision.point.buffers:,} buffers would "
                f"have had {decision.point.predicted_reads:,} reads, against {counts.reads:,}."
            )
        elif not state.banked:
            verdict = Verdict.NOT_CONFIGURABLE
            reason = (
                f"This server has no {cache.setting} setting. On pgsonde's patched 15, or on "
                f"PostgreSQL 17 or later, {gain}"
            )
        if name == "notify" and all(s.notify_queue_pages is None for s in recording.polls):
            reason += " The queue was not measured: first rule out a listener in a transaction."
        at = [*at, recommendation.point.buffers]
    else:
        verdict, reason = decision or (
            Verdict.INSUFFICIENT_DATA,
            "Its size is unknown. Record as root, or with a SQL connection.",
        )
    setting = recording.settings.get(cache.setting)
    return CacheAdvice(
        cache=cache,
        current_buffers=state.buffers,
        configurable=state.banked,
        # The server fills in an automatic size as a default, or as an override of an explicit 0.
        auto_sized=bool(cache.auto_sized and setting and setting.source in ("default", "override")),
        counts=counts,
        hits=rates.hits(recording.polls, name),
        entries_per_second=rates.entries_per_second(recording.polls, cache),
        growth_pages_per_second=rules.growth_pages_per_second(recording, curve) if curve else 0.0,
        curve=_points(curve, at) if curve else tuple(map(CurvePoint, sorted(set(at)))),
        verdict=verdict,
        reason=reason,
        recommendation=recommendation,
    )


def _oldest(recording: Recording) -> Transaction | None:
    writers = (t for sample in recording.polls for t in sample.oldest if t.xid_age is not None)
    return max(writers, key=lambda t: (t.xid_age or 0, t.seconds or 0), default=None)


def _shed_seconds(recording: Recording) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for interval in recording.intervals:
        for name in interval.shed:
            seconds[name] += (interval.end_ns - interval.start_ns) / 1e9
    return dict(seconds)


def gap_notes(recording: Recording) -> Iterator[str]:
    """What of this window can't be trusted, and what of the file or the activity it leaves out."""
    if recording.doubt:
        yield recording.doubt
    yield from map(str, disagreements(recording).values())
    if others := [run for run in recording.runs if run.number != recording.run]:
        nearest = sorted(others, key=lambda run: abs(run.number - recording.run))[:_RUNS_LISTED]
        listed = "; ".join(
            f"run {r.number} has {r.seconds:.0f} s and {r.reads:,} SLRU reads" for r in nearest
        )
        yield (
            f"The server restarted or crashed while it was recorded. This is run {recording.run} "
            f"of {len(recording.runs)}. --run shows another: {listed}."
        )
    if gaps := recording.gaps:
        seconds = sum(end - start for start, end in gaps) / 1e9
        places = "one gap" if len(gaps) == 1 else f"{len(gaps):,} gaps"
        yield f"Nothing was recorded for {seconds:,.0f} s, in {places}. Rates leave that time out."
    if recording.is_summed:
        yield "This is from sums of whole minutes, which have no figures for single processes."
    sized = at_last_sizes(recording).unbroken("slru_io").seconds
    if changes := list(resizes(recording)):
        listed = "; ".join(
            f"{each.cache} from {each.before} to {each.after} buffers after "
            f"{(each.time_ns - recording.intervals[0].start_ns) / 1e9:.0f} s"
            for each in changes[-_RUNS_LISTED:]
        )
        yield (
            f"The server resized {listed}. The caches' figures are those of the {sized:.0f} s "
            "since. --to shows an earlier size."
        )
    caches = f"the caches' figures those of {sized:.0f} s with no gap"
    if recording.header.only_sql and recording.is_all_sampled:
        yield f"This is from SQL alone, which can't see {UNSEEN}."
    elif recording.is_all_sampled:
        yield "Only samples were taken, so no wait was counted and no cache was sized."
    elif sampled := recording.sampled_seconds:
        yield (
            f"Only samples were taken for {sampled:.0f} s, so the number of waits is not known. "
            "SLRU I/O, latencies, decoding and probe points are those of the other "
            f"{recording.seconds - sampled:.0f} s{f', and {caches}' if sized else ''}."
        )
    elif sized and (gaps or recording.is_summed):
        yield f"The other figures are those of the whole range, and {caches}."
    for name, seconds in _shed_seconds(recording).items():
        note = f"To stay under its CPU limit, pgsonde did not trace {name} for {seconds:.0f} s."
        if recording.header.only_sql:
            note = f"The server did not answer for {seconds:.0f} s, so rates and times are too low."
        if name == "slru_io" and sized:
            note += f" The caches' figures are those of {sized:.0f} s with no gap."
        yield note


def _notes(recording: Recording, findings: Sequence[Finding]) -> tuple[str, ...]:
    notes = [*gap_notes(recording), *(note.text for note in recording.notes)]
    start, end = recording.span
    if any(each.start < start - 1 or each.end > end + 1 for each in findings):
        notes.append("A finding reaches outside this range. Its figures are those of its episode.")
    if not recording.complete:
        notes.append("The recorder was killed or still runs; this covers what it had stored.")
    notes += [
        f"A change to {name} is already waiting for a restart."
        for name, setting in recording.settings.items()
        if name.endswith("_buffers") and setting.pending_restart
    ]
    return tuple(dict.fromkeys(notes))
