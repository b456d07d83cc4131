"""Sessions wait behind one that holds a heavyweight lock for long."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from ...activity.locks import Blockage, Link, is_notify_lock, long_ns, spells
from ...advice import Finding, Peak
from ...policy import SHORTEST_SECONDS, Nature, is_noticeable
from ...words import span
from .. import actions
from .._facts import Facts, describe
from .._signs import GAP_NS, About, Second, Signal

ABOUT = About("one session blocks others", Nature.STALL, "locks")
_MAX_FINDINGS = 5
_MAX_LINKS = 20
_MAX_HELD_UP = 100
_SLIVER_NS = 500_000_000


def signs(second: Second) -> Iterator[Signal]:
    """The seconds before and after have the first and the last part of a counted wait."""
    name, interval = second.facts.recording.header.wait_name, second.interval
    rows = (row for _, _, row in second.facts.activity.lock_rows)
    if ns := sum(long_ns(row) for row in rows if not is_notify_lock(name(row.event), row)):
        yield Signal(ns / 1e9, since_ns=interval.start_ns - 1, until_ns=interval.end_ns + 1)


def find(facts: Facts) -> Iterator[Finding]:
    """Of those that go on at one time, the costliest few."""
    at_once: Counter[tuple[int, int]] = Counter()
    for each in spells(facts.recording, facts.activity, GAP_NS):
        if (
            is_noticeable(each.long_ns / 1e9, SHORTEST_SECONDS)
            and each.links.keys() - facts.slot_creators.keys()  # those have their own finding
            and min(at_once[interval] for interval in each.long_by_interval) < _MAX_FINDINGS
        ):
            at_once.update(each.long_by_interval.keys())
            yield _finding(facts, each)


def _wanted(link: Link, key: tuple[int, ...]) -> tuple[str, str]:
    """The sort of lock, and words for this one."""
    of = f" of {link.relation}" if link.relation else ""
    match link.event.removeprefix("Lock:"):
        case "tuple":
            return "row", f"a row{of}"
        case "transactionid" if link.relation:
            return "row", f"a row{of}"
        case "transactionid":
            return "transaction", "that transaction to end, as for a row or a unique key of its"
        case "virtualxid":
            return "transaction", "that transaction to end, as CREATE INDEX CONCURRENTLY does"
        case "advisory":
            return (
                "advisory",
                f"advisory key {', '.join(map(str, key))}" if key else "an advisory key",
            )
        case "relation":
            return "table", f"table {link.relation}" if link.relation else "a table"
        case "extend":
            return "extension", f"to add pages to {link.relation or 'a table'}"
        case other:
            return other, link.relation or f"a lock of the type {other}"


def _finding(facts: Facts, blockage: Blockage) -> Finding:
    root, session, wait = blockage.root, blockage.session, blockage.wait
    links = sorted(blockage.links.values(), key=lambda link: root not in link.blockers)
    # Not everyone who waits for a row holds the lock that would tell its table.
    others = [link for link in links if link.pid != root] or links  # in a deadlock it waits too
    first = next((link for link in others if link.relation), others[0])
    who = {None: "A session that was not seen", 0: "A prepared transaction"}.get(
        root, f"PID {root}"
    )
    behind = sum(bool(root is not None and root not in link.blockers) for link in links)
    if root is None:
        action = actions.Action(
            "Record with a SQL connection, or see pg_blocking_pids(), to find the holder."
        )
    else:
        nearest = blockage.waiters.get(wait.pid) if wait else None
        action = actions.release_lock(facts.sightings, root, session, wait, nearest)
    waiter = blockage.waiters.get(first.pid)
    ended = session and facts.sightings.has_ended(session)
    if behind and first.mode == "AccessExclusiveLock" and not ended:
        action += actions.cancel_waiter(facts.sightings, waiter)
    replay = waiter and waiter.backend_type == "startup"
    victim = f"WAL replay (PID {first.pid})" if replay else f"PID {first.pid}"
    key = wait.advisory_key if wait else ()
    sort, wanted = _wanted(first, key)
    age = ""
    if session and session.seconds and session.seconds >= 1:
        age = f", {'open' if root else 'prepared'} for {span(session.seconds)},"
    blocker = None if root is None else actions.process_kind(facts.sightings, root, session)
    victims = tuple(text for text, _ in blockage.query_ns.most_common(5))
    long = [(start, end, ns) for (start, end), ns in blockage.long_by_interval.items()]
    worst = max(long, key=lambda each: each[2] / max(_SLIVER_NS, each[1] - each[0]))
    time = facts.recording.time
    return Finding(
        kind="lock_wait",
        seconds=blockage.ns / 1e9,
        pids=(root,) if root else (),
        queries=victims,
        culprit_queries=(session.query,) if session and session.query else (),
        victim_queries=victims,
        events=tuple(sorted(blockage.events)),
        held_up=tuple(link.pid for link in links[:_MAX_HELD_UP]),
        summary=f"{describe(session) if session else who}{age} blocked {victim}, which wanted "
        f"{wanted} ({first.mode}, {first.event})"
        + (f", and {len(others) - 1} more." if len(others) > 1 else "."),
        evidence={
            "relation": first.relation,
            "mode": first.mode,
            "lock": sort,
            "blocker": blocker and blocker.name.lower(),
            "longest_hold_seconds": blockage.longest_hold_seconds,
            "advisory_key": list(key) or None,
            "waits": facts.activity.count(blockage.count),
            "gid": session and session.gid,
            "transaction_seconds": session and session.seconds,
            "last_statement": session and session.query,
            "chain": [asdict(link) for link in links[:_MAX_LINKS]],
        },
        action=action.text,
        statements=action.statements,
        subject=f"PID {root}" if root else session.gid if session else None,
        start=time(min(start for start, _, _ in long)),
        end=time(max(end for _, end, _ in long)),
        peak=Peak(time(worst[1]), worst[2] / max(_SLIVER_NS, worst[1] - worst[0])),
    )
