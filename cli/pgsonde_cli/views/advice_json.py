"""Advice for a program. Scripts depend on these keys: add to them, never rename or remove."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pgsonde_tuner import Advice, CacheAdvice
from pgsonde_tuner.activity.causes import multixact_creators
from pgsonde_tuner.activity.locks import Blockage
from pgsonde_tuner.activity.summary import Tally, Usage, Who, by_dimension, ranked_queries

from .decoding import slot_json

__all__ = ["advice_json"]

_MAX_LISTED = 2000


def advice_json(advice: Advice) -> dict[str, Any]:
    """The object that `advise --format json` prints. Its keys are a released interface."""
    header, oldest = advice.header, advice.oldest_transaction
    activity = advice.activity
    queries = ranked_queries(activity) if "queries" in header.features else []
    backends = sorted(
        activity.backends.items(), key=lambda b: -b[1].wait_seconds - b[1].cpu_ns / 1e9
    )
    return {
        "server": {
            "host": header.host,
            "data_directory": header.data_directory,
            "pid": header.postmaster_pid,
            "major_version": header.major_version,
            "version": advice.server_version,
            "in_recovery": advice.in_recovery,
        },
        "started_at": header.started_at,
        "seconds": advice.seconds,
        "complete": advice.complete,
        "measured": ["slru_io", *header.features, *(["sql"] if advice.has_sql else [])],
        "run": advice.run,
        "runs": [asdict(run) for run in advice.runs],
        "shed_seconds": advice.shed_seconds,
        "lost_events": advice.lost_events,
        "notes": advice.notes,
        "xids_per_second": advice.xids_per_second,
        "oldest_transaction": asdict(oldest) if oldest else None,
        "slrus": {
            name: _cache(cache) | {"read_histogram_us": _histogram(activity.read_latency[name])}
            for name, cache in advice.slrus.items()
        },
        "changes": [asdict(change) for change in advice.changes],
        "findings": [asdict(finding) for finding in advice.findings],
        **_cpu(activity.total, "waits" in header.features),
        "waits": _waits(activity.total.waits),
        "idle_waits": _waits(activity.idle),
        "queries": [_query(usage) for usage in queries[:_MAX_LISTED]],
        "backends": [
            {"pid": pid, **_who(usage), **_cpu(usage, "waits" in header.features), **_usage(usage)}
            for pid, usage in backends[:_MAX_LISTED]
        ],
        "attribution": {
            dimension: [
                {
                    "name": name,
                    "slru_reads": usage.reads.total(),
                    "wait_seconds": usage.wait_seconds,
                }
                for name, usage in by_dimension(activity, dimension).items()
            ]
            for dimension in Who._fields[1:]
        },
        "blockers": [_blockage(blockage) for blockage in advice.blockages[:_MAX_LISTED]],
        "slots": [slot_json(slot, header) for slot in advice.slots[:_MAX_LISTED]],
        "visibility_cache": asdict(advice.visibility) if advice.visibility else None,
        "overflows": [asdict(event) for event in advice.overflows[:_MAX_LISTED]]
        if "overflow_events" in header.features
        else None,
        "multixact_creators": [_creator(u) for u in multixact_creators(activity)[:_MAX_LISTED]]
        if "multixact_creation" in header.features
        else None,
    }


def _cpu(usage: Usage, traced: bool) -> dict[str, float | None]:
    times = {"cpu_seconds": usage.cpu_ns, "run_queue_seconds": usage.queued_ns}
    return {key: ns / 1e9 if traced else None for key, ns in times.items()}


def _histogram(tally: Tally) -> dict[str, int]:
    """Keyed by each bucket's upper edge in microseconds."""
    return {str(2 << bucket): count for bucket, count in enumerate(tally.histogram) if count}


def _waits(tallies: Mapping[str, Tally]) -> list[dict[str, Any]]:
    return [
        {"event": event, "count": t.count, "seconds": t.seconds, "histogram_us": _histogram(t)}
        for event, t in sorted(tallies.items(), key=lambda item: -item[1].ns)
    ]


def _who(usage: Usage) -> dict[str, str | None]:
    return {key: value for key, value in usage.who._asdict().items() if key != "text"}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "slru_reads": usage.reads.total(),
        "slru_reads_by_cache": usage.reads,
        "slru_seconds": usage.io_seconds,
        "wait_seconds": usage.wait_seconds,
        "waits": _waits(usage.waits),
    }


def _query(usage: Usage) -> dict[str, Any]:
    query_id = next(iter(usage.query_ids)) if len(usage.query_ids) == 1 else None
    return {"query_id": query_id, "text": usage.who.text or "", **_who(usage), **_usage(usage)}


def _creator(usage: Usage) -> dict[str, Any]:
    counts = {"multixacts": usage.multixacts_created, "members": usage.members_created}
    return {"text": usage.who.text or "", **_who(usage), **counts}


def _blockage(blockage: Blockage) -> dict[str, Any]:
    return {
        "pid": blockage.root,
        "session": blockage.session and asdict(blockage.session),
        "waits": blockage.count,
        "seconds": blockage.ns / 1e9,
        "chain": [asdict(link) for link in blockage.links.values()][:_MAX_LISTED],
    }


def _cache(cache: CacheAdvice) -> dict[str, Any]:
    advised = cache.recommendation
    return {
        "setting": cache.cache.setting,
        "configurable": cache.configurable,
        "auto_sized": cache.auto_sized,
        "current_buffers": cache.current_buffers,
        "hits": cache.hits,
        "reads": cache.counts.reads,
        "writes": cache.counts.writes,
        "read_seconds": cache.counts.read_ns / 1e9,
        "write_seconds": cache.counts.write_ns / 1e9,
        "lost_events": cache.counts.lost,
        "growth_pages_per_second": cache.growth_pages_per_second,
        "verdict": cache.verdict,
        "reason": cache.reason,
        "recommended_buffers": advised and advised.point.buffers,
        "needed_buffers": advised and advised.needed_buffers,
        "memory_bytes": advised and advised.memory_bytes,
        "limited_by_max_memory": advised and advised.limited_by_max_memory,
        "survives_transaction_seconds": advised and advised.survives_seconds,
        "needs_restart": advised is not None,
        "curve": [asdict(point) for point in cache.curve],
    }
