"""Rows in the one shape that BPF programs give them, for building ticks and comparing tables."""

from collections import namedtuple
from dataclasses import replace
from types import SimpleNamespace

from pgsonde_probes.recording.model import (
    HISTOGRAM_BYTES,
    ROW_FIELDS,
    SLRU_READS,
    TABLES,
    WAITS,
    kernel_tables,
)

Kind = SimpleNamespace(**dict(table.kernel[:2] for table in TABLES.values() if table.kernel))
Row = namedtuple("Row", ROW_FIELDS)


def row(kind, **fields):
    return Row(*[0] * 11, b"")._replace(kind=kind, **fields)


def kernel_rows(interval):
    """Return the rows that would give an interval's tables. This undoes kernel_tables()."""
    rows = []
    for table in (table for table in TABLES.values() if table.kernel):
        for typed in interval.rows(table):
            fields = {table.kernel.fields.get(k, k): v for k, v in typed._asdict().items()}
            fields["histogram"] = fields.get("histogram", 0).to_bytes(HISTOGRAM_BYTES, "little")
            if table is WAITS:
                fields["object"] |= fields.pop("slow_path_locks")
            client = fields.pop("client", 0)
            if interval.is_rollup and table in (WAITS, SLRU_READS):
                fields["blocker"] = client
            rows.append(row(table.kernel.number, **fields))
    return rows


def with_rows(tick, rows, **blobs):
    """Return the tick with these rows in place of its own, and with these blobs."""
    return replace(tick, interval=replace(tick.interval, tables=kernel_tables(rows), blobs=blobs))


def slru_blobs(columns):
    """Return an interval's blobs, given each cache's columns by name."""
    return {f"{cache} {name}": data for cache, own in columns.items() for name, data in own.items()}
