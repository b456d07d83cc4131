"""Many small multixacts, typically from a row lock, a savepoint and an update of that row."""

from collections.abc import Iterator

from ..advice import Finding
from ._facts import MULTIXACT_CACHES, Facts
from .multixact_member_growth import is_growing

_MIN_MULTIXACTS_A_SECOND = 100


def find(facts: Facts) -> Iterator[Finding]:
    multixacts, members = facts.multixact_rates
    if multixacts < _MIN_MULTIXACTS_A_SECOND or is_growing(facts):
        return
    queries, basis = facts.multixact_makers()
    sizing = facts.sizing(*MULTIXACT_CACHES)
    yield Finding(
        kind="multixact_churn",
        seconds=facts.cache_seconds(*MULTIXACT_CACHES),
        pids=(),
        queries=queries,
        summary=f"The server creates {multixacts:,.0f} multixacts a second"
        + (f", of {members / multixacts:.1f} members each." if members else "."),
        evidence={
            "multixacts_per_second": round(multixacts, 1),
            "members_per_second": members and round(members, 1),
            "statements_known_because": basis,
            **{f"{name}_reads": facts.slrus[name].counts.reads for name in MULTIXACT_CACHES},
        },
        action="A row gets a multixact when one (sub)transaction locks it and another locks or "
        "updates it. Drop the savepoint between FOR UPDATE and UPDATE, or drop the row lock. "
        + (f"The caches miss as well: {sizing}." if sizing else "Larger caches would not help."),
    )
