"""Sessions wait behind one that holds a heavyweight lock for long."""

from collections.abc import Iterator
from dataclasses import asdict

from ..advice import Finding
from ..locks import Blockage
from ._facts import Facts, describe, how_to_end

_MIN_SECONDS = 0.25
_MAX_FINDINGS = 5
_MAX_LINKS = 20


def find(facts: Facts) -> Iterator[Finding]:
    lasting = [
        each
        for each in facts.blockages
        if each.long_ns / 1e9 >= _MIN_SECONDS
        and each.links.keys() - facts.slot_creators.keys()  # those have their own finding
    ]
    return map(_finding, lasting[:_MAX_FINDINGS])


def _finding(blockage: Blockage) -> Finding:
    root, session = blockage.root, blockage.session
    links = sorted(blockage.links.values(), key=lambda link: root not in link.blockers)
    # Not everyone who waits for a row holds the lock that would tell its table.
    first = next((link for link in links if link.relation), links[0])
    who = {None: "A session that was not seen", 0: "A prepared transaction"}.get(
        root, f"PID {root}"
    )
    behind = sum(bool(root is not None and root not in link.blockers) for link in links)
    if root is None:
        action = "Record with a SQL connection, or see pg_blocking_pids(), to find the holder."
    elif session:
        action = f"{how_to_end(root, session.gid)}, if it still blocks."
    else:
        action = "Shorten the time that it holds this lock."
    if behind and first.mode == "AccessExclusiveLock":
        action += f" Cancelling PID {first.pid} frees the queue; give such DDL a lock_timeout."
    return Finding(
        kind="lock_wait",
        seconds=blockage.ns / 1e9,
        pids=(root,) if root else (),
        queries=tuple(text for text, _ in blockage.query_ns.most_common(5)),
        summary=f"{describe(session) if session else who} blocked PID {first.pid}, which wanted "
        f"{first.mode} ({first.event}){f' on {first.relation}' if first.relation else ''}"
        + (f", and {len(links) - 1} more." if len(links) > 1 else "."),
        evidence={
            "relation": first.relation,
            "mode": first.mode,
            "waits": blockage.count,
            "gid": session and session.gid,
            "transaction_seconds": session and session.seconds,
            "last_statement": session and session.query,
            "chain": [asdict(link) for link in links[:_MAX_LINKS]],
        },
        action=action,
    )
