"""A patched standby's snapshots span more XIDs than csn_summary_size or csn_cache_size covers."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import PROBE_POINTS, WAIT_TIME

from ...evidence import CsnSizes, MemoryDemand
from ...sizing.demands import demand_evidence, demand_sentence, visibility_demand
from .. import actions
from ..kind import Diagnosis, FindingKind, Nature, Signal
from ..observations import IntervalObservations, Observations
from ..slru_cost import slru_cost, slru_seconds

KIND = FindingKind(
    "this standby's snapshots are too wide for its caches",
    Nature.HAZARD,
    "standby snapshots",
    {WAIT_TIME, PROBE_POINTS},
)
_MIN_LOOKUPS_PER_SECOND = 1000


class Evidence(CsnSizes, MemoryDemand):
    lookups: int
    evictions: int
    evictions_at_limit: int
    xid_span: int | None
    cache_kb: int | None
    summary_kb: int | None


def signals(data: IntervalObservations) -> Iterator[Signal]:
    if data.activity.total.csn_lookups >= _MIN_LOOKUPS_PER_SECOND * data.recording.seconds > 0:
        yield Signal(slru_seconds(data, "csnlog"))


def diagnose(data: Observations) -> Iterator[Diagnosis]:
    report = data.visibility
    if not report or report.lookups < _MIN_LOOKUPS_PER_SECOND * max(1.0, data.judged_seconds):
        return
    remedies = []
    if kb := report.recommended_summary_kb:
        remedies.append(
            f"Set csn_summary_size = '{kb >> 10}MB' and restart, to cover them for all sessions."
        )
        remedies.append(actions.where_to_set(data.recording.settings, "csn_summary_size"))
    if kb := report.recommended_cache_kb:
        remedies.append(
            f"With csn_cache_size = '{kb >> 10}MB', which needs no restart, a session keeps all "
            "that it has looked up. That helps a query that meets the same XIDs again."
        )
        remedies.append(actions.where_to_set(data.recording.settings, "csn_cache_size", kb))
    if not remedies:
        return
    demand = visibility_demand(data.recording, report)
    remedies += [demand_sentence(demand), "Narrower snapshots would also help."]
    costliest = data.activity.costliest(lambda usage: usage.csn_lookups)
    yield Diagnosis(
        cost=slru_cost(data, "csnlog"),
        queries=tuple(text for text, _ in costliest),
        summary=f"This standby's snapshots span up to {report.xid_span:,} XIDs. Its queries went "
        f"to pg_csnlog {report.lookups:,} times, and their caches dropped answers "
        f"{report.evictions_at_limit:,} times for lack of memory.",
        evidence=Evidence(
            lookups=report.lookups,
            evictions=report.evictions,
            evictions_at_limit=report.evictions_at_limit,
            xid_span=report.xid_span,
            cache_kb=report.cache_kb,
            summary_kb=report.summary_kb,
            recommended_cache_kb=report.recommended_cache_kb,
            recommended_summary_kb=report.recommended_summary_kb,
            **demand_evidence(demand),
        ),
        action=" ".join([*filter(None, remedies), actions.end_on_primary(None).text]),
    )
