"""A patched standby's snapshots are too wide for its summary, or for its sessions' caches."""

from collections.abc import Iterator
from dataclasses import asdict

from ...advice import Finding
from ...policy import Nature
from ...sizing.demands import demand_evidence, demand_sentence, visibility_demand
from .. import actions
from .._facts import Facts
from .._signs import About, Second, Signal

ABOUT = About(
    "this standby's snapshots are too wide for its caches",
    Nature.HAZARD,
    "standby snapshots",
    needs_exact=True,
)
_MIN_LOOKUPS_A_SECOND = 1000


def signs(second: Second) -> Iterator[Signal]:
    if second.facts.activity.total.csn_lookups >= _MIN_LOOKUPS_A_SECOND * second.seconds > 0:
        yield Signal(second.facts.cache_seconds("csnlog"))


def find(facts: Facts) -> Iterator[Finding]:
    report = facts.visibility
    if not report or report.lookups < _MIN_LOOKUPS_A_SECOND * max(1.0, facts.judged_seconds):
        return
    remedies = []
    if kb := report.recommended_summary_kb:
        remedies.append(
            f"Set csn_summary_size = '{kb >> 10}MB' and restart, to cover them for all sessions."
        )
        remedies.append(actions.where_to_set(facts.settings, "csn_summary_size"))
    if kb := report.recommended_cache_kb:
        remedies.append(
            f"With csn_cache_size = '{kb >> 10}MB', which needs no restart, a session keeps all "
            "that it has looked up. That helps a query that meets the same XIDs again."
        )
        remedies.append(actions.where_to_set(facts.settings, "csn_cache_size", kb))
    if not remedies:
        return
    demand = visibility_demand(facts.recording, report)
    remedies += [demand_sentence(demand), "Narrower snapshots would also help."]
    costliest = facts.activity.costliest(lambda usage: usage.csn_lookups)
    yield Finding(
        kind="standby_visibility",
        seconds=facts.cache_seconds("csnlog"),
        events=facts.cache_events("csnlog"),
        pids=(),
        queries=tuple(text for text, _ in costliest),
        summary=f"This standby's snapshots span up to {report.xid_span:,} XIDs. Its queries went "
        f"to pg_csnlog {report.lookups:,} times, and their caches dropped answers "
        f"{report.evictions_at_limit:,} times for lack of memory.",
        evidence=asdict(report) | demand_evidence(demand),
        action=" ".join([*filter(None, remedies), actions.end_on_primary(None).text]),
    )
