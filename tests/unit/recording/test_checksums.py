"""Damage to a recording is an error, or changes nothing that a reader gets."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from pgsonde_probes.recording import open_recording
from pgsonde_probes.recording.model import RecordingError
from pgsonde_probes.recording.store.writer import Writer
from tests.helpers.support import refusal
from tests.helpers.ticks import HEADER, SECONDS, tick

TABLES = "activity contexts frames header intervals names notes samples slru_events slru_lookups"
TABLES = [*TABLES.split(), "stack_sums"]


def contents(recording):
    store = recording.store
    return [
        replace(recording, store=None),
        [events.columns for events in recording.events("notify")],
        [(store.rows(i), store.lookups(i, "notify")) for i in recording.intervals],
        [store.stack_sums(interval) for interval in recording.intervals],
        [store.context(number) for number in range(2 * SECONDS + 4)],
        store.frames(),
    ]


def everything(path):
    with open_recording(path, 1) as first, open_recording(path) as last:
        return contents(first), contents(last)


@pytest.fixture
def path(tmp_path):
    with closing(Writer(tmp_path / "r.sonde", HEADER)) as writer:
        for run in range(2):
            if run:
                writer.begin_run(replace(HEADER, postmaster_pid=2))
            for second in range(SECONDS):
                writer.append(tick(second, run))
        writer.mark_complete()
    return writer.path


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        assert db.execute(statement).rowcount


def test_what_was_written_is_read(path):
    recording, columns, rows, sums, contexts, frames = everything(path)[1]
    ticks = [tick(second, 1) for second in range(SECONDS)]
    assert (recording.run, recording.complete, recording.header.postmaster_pid) == (2, True, 2)
    assert recording.polls == [each.polls[0] for each in ticks]
    assert recording.notes == [each.notes[0] for each in ticks]
    assert sorted(recording.names.values()) == ["t2", "t3", "t4", "t5"]
    assert columns == [each.columns["notify"] for each in ticks]
    assert rows == [(each.rows, each.lookups["notify"]) for each in ticks]
    assert sums == [each.stacks.sums for each in ticks]
    assert (sum(map(bool, contexts)), len(frames)) == (2 * SECONDS, SECONDS)


@pytest.mark.slow
@pytest.mark.parametrize("flips", [1000, pytest.param(50_000, marks=pytest.mark.full)])
@pytest.mark.slow
def test_a_flipped_bit_is_an_error_or_changes_nothing(path, flips):
    """Every bit of the format's version, and others wherever the file is not blank."""
    original, expected, random, refused = path.read_bytes(), everything(path), Random(flips), 0
    used = [at for at in range(len(original)) if any(original[max(0, at - 2) : at + 3])]
    places = [(63, bit) for bit in range(8)]
    places += [(random.choice(used), random.randrange(8)) for _ in range(flips)]
    for at, bit in places:
        path.write_bytes(original[:at] + bytes([original[at] ^ 1 << bit]) + original[at + 1 :])
        try:
            assert everything(path) == expected, (at, bit)
        except RecordingError:
            refused += 1
    assert refused > flips / 2


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("end", ["min", "max"])
def test_a_lost_row(path, table, end):
    key = "id" if table == "frames" else "oid" if table == "names" else "rowid"
    execute(path, f"DELETE FROM {table} WHERE {key} = (SELECT {end}({key}) FROM {table})")
    with pytest.raises(RecordingError, match="damaged"):
        everything(path)


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("slru_events", "page"),
        ("slru_lookups", "pages"),
        ("activity", "row_values"),
        ("stack_sums", "sums"),
        ("contexts", "json"),
    ],
)
def test_a_valid_piece_in_the_wrong_place(path, table, column):
    other = f"(SELECT {column} FROM {table} LIMIT 1)"
    other = "replace(json, 'TABLE', 'TABLU')" if table == "contexts" else other
    execute(path, f"UPDATE {table} SET {column} = {other}")
    with pytest.raises(RecordingError, match=f"wrong checksum in the table {table}"):
        everything(path)


def test_the_error_names_the_part(path):
    path.write_bytes(path.read_bytes().replace(b'"buffers":32', b'"buffers":22', 1))
    assert "damaged (wrong checksum in the table header)" in refusal("advise", path)


def test_a_reader_keeps_its_view_while_the_file_grows(tmp_path):
    with closing(Writer(path := tmp_path / "r.sonde", HEADER)) as writer:
        for second in range(SECONDS):
            with open_recording(shutil.copy(path, tmp_path / "copy")) as copy:
                expected = contents(copy)
            with open_recording(path) as recording:
                writer.append(tick(second))
                assert contents(recording) == expected
                assert (len(recording.intervals), recording.complete) == (second, False)
