"""Logical replication slots, as text and as JSON."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from pgsonde_probes.recording.model import (
    HISTORIC_SNAPSHOTS,
    SPILL_FILES,
    Coverage,
    Dataset,
    Recording,
)
from pgsonde_tuner import Advice
from pgsonde_tuner.activity.decoder import Spill
from pgsonde_tuner.activity.slots import SlotReport
from pgsonde_tuner.words import amount, duration

from ..printing import plain
from ..terminal import indented, table

__all__ = ["ONLY_PATCHED", "details", "slot_event", "slot_json", "slot_line", "slots"]

ONLY_PATCHED = (
    "Only the patched build shows the committed array's size, snapshots built, streams by XID, "
    "changes of state, and a spilled subtransaction's top-level XID."
)
_MAX_XIDS = 20


def _largest_spills(slot: SlotReport) -> list[tuple[int, Spill]]:
    return sorted(slot.decoder.spill_by_xid.items(), key=lambda item: -item[1].bytes)[:_MAX_XIDS]


def slot_json(slot: SlotReport, coverage: Callable[[Dataset], Coverage]) -> dict[str, Any]:
    """Return a slot's report as JSON. Scripts depend on these keys."""
    decoder, latest = slot.decoder, slot.latest
    traced = {
        "cpu_seconds": decoder.cpu_seconds,
        "cpu_seconds_by_phase": {phase: ns / 1e9 for phase, ns in decoder.cpu_ns.most_common()},
        "wait_seconds": slot.wait_seconds,
        "spill_bytes": decoder.spill.bytes,
        "spill_files": decoder.spill.files,
        "spill_seconds": decoder.spill.ns / 1e9 or decoder.seconds_in("spilling"),
        "spilled_changes": decoder.spilled_changes,
        "spilled_change_bytes": decoder.spilled_change_bytes,
        "spilled_snapshot_bytes": decoder.spilled_snapshot_bytes,
        "spills": [
            {
                "xid": xid or None,
                "top_level": s.top_level or None,
                "bytes": s.bytes,
                "files": s.files,
            }
            for xid, s in _largest_spills(slot)
        ],
    }
    streams = decoder.streamed_bytes.most_common(_MAX_XIDS)
    probed = {
        "snapshots_built": decoder.snapshots,
        "committed_xids": decoder.most_committed_xids if decoder.snapshots else None,
        "streams": [{"xid": xid, "bytes": count} for xid, count in streams],
        "states": decoder.states[-_MAX_XIDS:],
    }
    return {
        "slot": slot.name,
        "pids": sorted(decoder.pids | ({latest.pid} if latest and latest.pid else set()))[:100],
        **{
            key: getattr(latest, key, None)
            for key in ("plugin", "database", "lag_bytes", "retained_bytes")
        },
        "lag_bytes_per_second": slot.lag_bytes_per_second,
        "reported_spill_bytes": slot.reported_spill_bytes,
        "reported_stream_bytes": slot.reported_stream_bytes,
        "reported_total_bytes": slot.reported_total_bytes,
        "work_mem_kb": slot.memory_kb,
        "recommended_work_mem_kb": slot.recommended_memory_kb,
        **(traced if coverage(SPILL_FILES).is_available else dict.fromkeys(traced)),
        **(probed if coverage(HISTORIC_SNAPSHOTS).is_available else dict.fromkeys(probed)),
    }


def slot_event(slot: SlotReport, recording: Recording) -> dict[str, Any]:
    """Return a slot's report on one interval, as an event of `trace decoding`."""
    start = recording.header.started_at + recording.intervals[0].start_ns / 1e9
    return {"time": start, "seconds": recording.seconds, **slot_json(slot, recording.coverage)}


def _shares(seconds: dict[str, float]) -> str:
    total = sum(seconds.values())
    return ", ".join(f"{k} {v / total:.0%}" for k, v in seconds.items() if v >= total / 50)


def _spills(fields: dict[str, Any], limit: int) -> str:
    largest = ((spill["xid"], amount(spill["bytes"])) for spill in fields["spills"][:limit])
    return ", ".join(f"XID {xid} {each}" if xid else f"others {each}" for xid, each in largest)


def details(fields: dict[str, Any]) -> Iterator[str]:
    """Yield phrases on what a slot's decoder did, from the result of `slot_json`."""
    if fields["cpu_seconds"]:
        yield f"CPU {duration(fields['cpu_seconds'])}: {_shares(fields['cpu_seconds_by_phase'])}"
    if (waited := sum((fields["wait_seconds"] or {}).values())) >= 0.01:
        yield f"waits {duration(waited)}: {_shares(fields['wait_seconds'])}"
    if fields["spill_bytes"]:
        files = f"{amount(fields['spill_bytes'])}, {fields['spill_files']:,} new files"
        yield f"spilled {files}: {_spills(fields, 3)}"
    if fields["spilled_snapshot_bytes"]:
        yield f"{amount(fields['spilled_snapshot_bytes'])} of that is snapshots"
    if fields["committed_xids"]:
        built = f"{fields['snapshots_built']:,} snapshots"
        yield f"built {built} of up to {fields['committed_xids']:,} committed XIDs"
    if fields["streams"]:
        streams = (f"XID {s['xid']} {amount(s['bytes'])}" for s in fields["streams"][:3])
        yield f"streamed {', '.join(streams)}"
    elif fields["reported_stream_bytes"]:
        yield f"streamed {amount(fields['reported_stream_bytes'])}"
    if fields["states"]:
        yield f"became {', '.join(dict.fromkeys(fields['states']))}"


def _lag(count: int | None) -> str:
    return "?" if count is None else amount(max(0, count))


def slot_line(event: dict[str, Any]) -> str:
    """Return a slot's event as the line that `trace decoding` prints."""
    time = f"{datetime.fromtimestamp(event['time'], UTC):%H:%M:%S}"
    work = "; ".join(details(event)) or ("not traced" if event["cpu_seconds"] is None else "idle")
    return plain(f"{time} {event['slot']} lag {_lag(event['lag_bytes'])}  {work}")


def slots(advice: Advice, limit: int) -> Iterator[RenderableType]:
    """Yield a table of the first `limit` slots, and details of those that did any work."""
    shown = [slot_json(slot, advice.coverage) for slot in advice.slots[:limit]]
    rows = table("*slot", "plugin", ">PID", ">lag", ">change/s", ">WAL kept", ">memory")
    for fields in shown:
        trend = fields["lag_bytes_per_second"]
        rows.add_row(
            plain(fields["slot"]),
            plain(fields["plugin"] or "?")[:16],
            str(fields["pids"][-1]) if fields["pids"] else "",
            _lag(fields["lag_bytes"]),
            f"{'-' if trend < 0 else '+'}{amount(int(abs(trend)))}" if trend else "",
            _lag(fields["retained_bytes"]),
            amount(1024 * fields["work_mem_kb"]) if fields["work_mem_kb"] else "?",
        )
    yield rows
    for fields in shown:
        if lines := list(details(fields)):
            yield Text(plain(fields["slot"]), "bold")
            yield from (indented(plain(line)) for line in lines)
    if advice.has(SPILL_FILES) and not advice.has(HISTORIC_SNAPSHOTS):
        yield Text(ONLY_PATCHED, "dim")
