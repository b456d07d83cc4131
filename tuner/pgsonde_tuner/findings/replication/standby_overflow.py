"""A standby looks in pg_subtrans only while its snapshots have overflowed."""

from collections import Counter
from collections.abc import Iterator

from pgsonde_probes.recording.model import version

from ...activity import rates
from ...advice import Finding
from ...policy import Nature
from .. import actions
from .._facts import Facts
from .._signs import About, Second, Signal

ABOUT = About(
    "this standby's snapshots have overflowed", Nature.HAZARD, "subtransactions", needs_sql=True
)
_MIN_LOOKUPS_A_SECOND = 1000
_STRAY_SECONDS = 0.02


def signs(second: Second) -> Iterator[Signal]:
    """A statement reports its lookups when it ends, but traced reads show at once."""
    samples, name = second.facts.recording.polls, "subtransaction"
    if not (samples and samples[-1].in_recovery):
        return
    lookups = rates.stat_total(samples, name, lambda stat: stat.hits + stat.reads) or 0
    lookups = max(lookups, second.facts.recording.totals(name).reads)
    lookups -= samples[-1].next_xid - samples[0].next_xid
    seconds = second.facts.cache_seconds(name)
    if lookups >= _MIN_LOOKUPS_A_SECOND * min(1.0, second.seconds) > 0 or seconds > _STRAY_SECONDS:
        yield Signal(seconds)


def find(facts: Facts) -> Iterator[Finding]:
    recording, cache = facts.recording, facts.slrus["subtransaction"]
    samples = [sample for sample in recording.polls if sample.in_recovery]
    if not samples or "csnlog" in facts.slrus:
        return
    # Replay itself touches the cache up to once for each XID.
    lookups = (cache.hits or 0) + cache.counts.reads - (samples[-1].next_xid - samples[0].next_xid)
    if lookups < _MIN_LOOKUPS_A_SECOND * max(1.0, facts.judged_seconds):
        return
    ((xid, _),) = Counter(sample.snapshot_xmin for sample in samples).most_common(1)
    last = next(sample for sample in reversed(samples) if sample.snapshot_xmin == xid)
    span = (last.next_xid - (xid or 0)) % 2**32
    sizing = facts.sizing("subtransaction")
    action = actions.end_on_primary(xid)
    action += f"On this standby: {sizing}." if sizing else facts.no_resize("subtransaction")
    action += "A standby on pgsonde's patched 18 has snapshots that never overflow" + (
        "."
        if version(recording.header.major_version).has_csn_patch
        else "; it needs a primary on 18."
    )
    yield Finding(
        kind="standby_overflow",
        seconds=facts.cache_seconds("subtransaction"),
        events=facts.cache_events("subtransaction"),
        pids=(),
        queries=facts.who_pays("subtransaction"),
        summary="This standby's snapshots have overflowed, so its queries look up rows in "
        f"pg_subtrans. The cause is on the primary: XID {xid} is still open there, {span:,} XIDs "
        "old, and transactions since then have had many subtransactions.",
        evidence={
            "primary_xid": xid,
            "xid_span": span,
            "subtransaction_reads": cache.reads,
            "subtransaction_hits": cache.hits,
        },
        action=action.text,
        statements=action.statements,
    )
