"""A listener reads the NOTIFY queue only between transactions, and until then it can't shrink."""

from collections.abc import Iterator

from pgsonde_probes.recording.model import LONG_QUEUE_PAGES, PAGE_BYTES

from ...activity.notify_queue import backlog
from ...advice import Finding
from ...policy import Nature
from .. import actions
from .._facts import Facts, describe
from .._signs import About, Second, Signal

ABOUT = About(
    "a listener keeps the NOTIFY queue from emptying", Nature.HAZARD, "NOTIFY", needs_sql=True
)
_SUSPECTS_NAMED = 5


def signs(second: Second) -> Iterator[Signal]:
    if any((poll.notify_queue_pages or 0) >= LONG_QUEUE_PAGES for poll in second.polls):
        yield Signal(second.facts.cache_seconds("notify"))


def find(facts: Facts) -> Iterator[Finding]:
    if (queue := backlog(facts.recording)) is None:
        return
    listener, suspects = queue.listener, queue.suspects[:_SUSPECTS_NAMED]
    summary = (
        f"The NOTIFY queue did not shrink for {queue.seconds:.0f} s. It reached "
        f"{queue.pages * PAGE_BYTES / 2**20:,.1f} MB, {queue.pages / queue.limit_pages:.2%} of its "
        f"limit, and grew by {queue.pages_per_second * PAGE_BYTES / 1024:,.0f} kB a second."
    )
    if listener:
        sign = "keeps being woken as a listener is"
        sign = "is the listener that is furthest behind" if queue.was_seen_behind else sign
        summary += (
            f" {describe(listener)} has been in a transaction for {listener.seconds or 0:.0f} s, "
            f"and {sign}. A listener reads nothing until that ends."
        )
    if queue.drained:
        action = actions.Action("The queue has since shrunk. Keep listeners out of transactions.")
    elif listener:
        action = actions.end_transaction(facts.sightings, listener.pid, listener)
        action += "When the queue is full, every transaction that notifies fails."
    else:
        action = actions.Action(
            "Which listener is behind was not seen. Look for one that is in a transaction, or "
            "whose client has stopped reading. Once the queue is half full, the server's log "
            "names it."
        )
        if suspects:
            action += f"In a transaction all that time: {'; '.join(map(describe, suspects))}."
    action += "notify_buffers won't help."
    yield Finding(
        kind="notify_queue_stuck",
        seconds=facts.cache_seconds("notify"),
        events=facts.cache_events("notify"),
        pids=(listener.pid,) if listener and listener.pid else (),
        seconds_left=(queue.limit_pages - queue.pages) / queue.pages_per_second
        if queue.pages_per_second and not queue.drained
        else None,
        culprit_queries=(listener.query,) if listener and listener.query else (),
        queries=facts.who_pays("notify"),
        summary=summary,
        evidence={
            "queue_bytes": queue.pages * PAGE_BYTES,
            "queue_usage": queue.pages / queue.limit_pages,
            "queue_bytes_per_second": round(queue.pages_per_second * PAGE_BYTES),
            "transaction_seconds": listener and listener.seconds,
            "other_open_transactions": [session.pid for session in suspects],
        },
        action=action.text,
        statements=action.statements,
    )
