"""The file format, which docs/recording.md describes. Released versions must stay readable."""

from ..model import COLUMNS

APPLICATION_ID = int.from_bytes(b"pgSo", "big")
FORMAT_VERSION = 4
SAMPLED = "sampled"  # in the column shed, for an interval with only samples
SUMMED = "summed"  # there too, for one that was exported from a history's minutes
EPISODES = "episodes"  # the kind of a note that holds a history's findings, as a JSON list
MAX_INTERVAL_EVENTS = 1 << 19
MAX_INTERVAL_ROWS = 1 << 17

SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE header (json TEXT NOT NULL, run INTEGER PRIMARY KEY);
CREATE TABLE seal (json TEXT NOT NULL, checksum INTEGER NOT NULL);
INSERT INTO seal VALUES ('', 0);
CREATE TABLE intervals (
    id INTEGER PRIMARY KEY, start_ns INTEGER NOT NULL, end_ns INTEGER NOT NULL,
    counters TEXT NOT NULL, lost_rows INTEGER NOT NULL, shed TEXT NOT NULL, run INTEGER NOT NULL,
    checksums TEXT NOT NULL
);
CREATE TABLE activity (
    interval INTEGER PRIMARY KEY REFERENCES intervals,
    row_keys BLOB NOT NULL, row_values BLOB NOT NULL
);
CREATE TABLE contexts (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE names (
    kind TEXT NOT NULL, database INTEGER NOT NULL, oid INTEGER NOT NULL, name TEXT NOT NULL
);
CREATE TABLE slru_events (
    interval INTEGER NOT NULL REFERENCES intervals, cache TEXT NOT NULL,
    reads INTEGER NOT NULL, writes INTEGER NOT NULL,
    read_ns INTEGER NOT NULL, write_ns INTEGER NOT NULL, lost INTEGER NOT NULL,
    {", ".join(f"{name} BLOB NOT NULL" for name in COLUMNS)},
    PRIMARY KEY (cache, interval)
);
CREATE TABLE slru_lookups (
    interval INTEGER NOT NULL REFERENCES intervals, cache TEXT NOT NULL,
    total INTEGER NOT NULL, stored INTEGER NOT NULL, lost INTEGER NOT NULL, pages BLOB NOT NULL,
    PRIMARY KEY (cache, interval)
);
CREATE TABLE frames (
    id INTEGER, caller INTEGER NOT NULL, name TEXT NOT NULL, run INTEGER, PRIMARY KEY (run, id)
) WITHOUT ROWID;
CREATE TABLE stack_sums (interval INTEGER PRIMARY KEY REFERENCES intervals, sums BLOB NOT NULL);
CREATE TABLE page_events (interval INTEGER PRIMARY KEY REFERENCES intervals, events BLOB NOT NULL);
CREATE TABLE samples (time_ns INTEGER NOT NULL, json TEXT NOT NULL, run INTEGER NOT NULL);
CREATE TABLE notes (
    time_ns INTEGER NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL, run INTEGER NOT NULL
);
"""
