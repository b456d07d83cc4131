"""Advice for a program. Scripts depend on these keys: add to them, never rename or remove."""

from dataclasses import asdict
from typing import Any

from pgsonde_tuner import Advice, CacheAdvice

__all__ = ["advice_json"]


def advice_json(advice: Advice) -> dict[str, Any]:
    header, oldest = advice.header, advice.oldest_transaction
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
        "measured": ["slru_io", "sql"] if advice.has_sql else ["slru_io"],
        "lost_events": advice.lost_events,
        "notes": advice.notes,
        "xids_per_second": advice.xids_per_second,
        "oldest_transaction": asdict(oldest) if oldest else None,
        "slrus": {name: _cache(cache) for name, cache in advice.slrus.items()},
        "findings": [],
        "waits": [],
        "queries": [],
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
