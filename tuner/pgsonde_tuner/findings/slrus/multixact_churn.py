"""Many small multixacts: rows that two transactions, or subtransactions, hold at once."""

import re
from collections.abc import Iterator, Sequence

from ...advice import Finding
from ...policy import Nature
from .._facts import MULTIXACT_CACHES, Facts
from .._signs import About
from .multixact_member_growth import MIN_MULTIXACTS_A_SECOND, burst_factor, is_growing, signs

__all__ = ["find", "signs"]

ABOUT = About("shared row locks make many multixacts", Nature.HAZARD, "multixacts")


def _cause(facts: Facts, makers: Sequence[str]) -> str:
    """From the statements that were seen, of the applications that make the multixacts."""
    applications = {who[1:] for who in facts.activity.queries if who.text in makers}
    texts = [who.text for who in facts.activity.queries if who.text and who[1:] in applications]

    def ran(pattern: str) -> bool:
        return any(re.search(pattern, text, re.IGNORECASE) for text in texts)

    causes = []
    if ran(r"\bFOR (NO KEY )?UPDATE\b"):
        # Only statements that wait or do I/O are recorded, and a SAVEPOINT seldom does.
        causes.append(
            "These sessions ran both FOR UPDATE and SAVEPOINT."
            if ran(r"(^|; ?)SAVEPOINT\b")
            else "These sessions ran FOR UPDATE; whether they use subtransactions was not seen."
        )
        causes.append("If one starts between a row's lock and its update, drop it or the lock.")
    if ran(r"\bFOR (KEY )?SHARE\b"):
        causes.append(
            "These sessions take shared row locks. Take fewer, or hold them more briefly."
        )
    return " ".join(causes) or (
        "Which row locks these are was not seen. Look at those that these statements take, also "
        "in functions and foreign key checks, and hold them more briefly."
    )


def find(facts: Facts) -> Iterator[Finding]:
    multixacts, members = facts.multixact_rates
    if multixacts < MIN_MULTIXACTS_A_SECOND * burst_factor(facts) or is_growing(facts):
        return
    queries, basis = facts.multixact_makers()
    sizing = facts.sizing(*MULTIXACT_CACHES)
    yield Finding(
        kind="multixact_churn",
        seconds=facts.cache_seconds(*MULTIXACT_CACHES),
        events=facts.cache_events(*MULTIXACT_CACHES),
        pids=(),
        queries=queries,
        culprit_queries=() if basis.startswith("they") else queries,
        summary=f"The server creates {multixacts:,.0f} multixacts a second"
        + (f", of {members / multixacts:.1f} members each." if members else "."),
        evidence={
            "multixacts_per_second": round(multixacts, 1),
            "members_per_second": members and round(members, 1),
            "statements_known_because": basis,
            **{f"{name}_reads": facts.slrus[name].reads for name in MULTIXACT_CACHES},
        },
        action="A row gets a multixact when one (sub)transaction locks it and another locks or "
        f"updates it. {_cause(facts, queries)} "
        + (f"The caches miss as well: {sizing}." if sizing else facts.no_resize(*MULTIXACT_CACHES)),
    )
