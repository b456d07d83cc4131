"""Writes the rows of one table to one file, as Parquet or as JSON lines."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import encode

Columns = Mapping[str, Any]
"""The type of each column, by its name. Any value can be None.

A `datetime` column holds seconds since 1970, and a `Raw` column holds encoded JSON.
"""
Row = Sequence[Any]


def _write_parquet(path: Path, columns: Columns, rows: Sequence[Row]) -> None:
    # Imported here, so that only an export to Parquet loads the library.
    from arro3.core import Array, DataType, Table, list_array
    from arro3.io import write_parquet

    types = {int: DataType.int64(), float: DataType.float64(), bool: DataType.bool()}

    def array(kind: Any, values: Sequence[Any]) -> Array:
        if kind is datetime:
            micros = [None if time is None else round(time * 1e6) for time in values]
            return array(int, micros).cast(DataType.timestamp("us", tz="UTC"))
        if kind == list[int]:
            offsets = Array([0, *accumulate(map(len, values))], DataType.int32())
            return list_array(offsets, array(int, list(chain.from_iterable(values))))
        if kind is Raw:
            values = [None if text is None else bytes(text).decode() for text in values]
        return Array(values, types.get(kind, DataType.string()))

    by_column = zip(*rows, strict=True) if rows else [()] * len(columns)
    arrays = list(map(array, columns.values(), by_column))
    with path.open("wb") as file:
        write_parquet(Table.from_arrays(arrays, names=list(columns)), file, compression="zstd(3)")


def _write_json_lines(path: Path, columns: Columns, rows: Sequence[Row]) -> None:
    times = [name for name, kind in columns.items() if kind is datetime]
    with path.open("wb") as file:
        for row in rows:
            line = dict(zip(columns, row, strict=True))
            line |= {name: datetime.fromtimestamp(line[name], UTC) for name in times if line[name]}
            file.write(encode(line) + b"\n")


class Format(NamedTuple):
    """A file format for tables."""

    suffix: str
    write: Callable[[Path, Columns, Sequence[Row]], None]


FORMATS = {
    "parquet": Format(".parquet", _write_parquet),
    "json": Format(".jsonl", _write_json_lines),
}
