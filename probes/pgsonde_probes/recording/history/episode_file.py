"""A history's episode files, which keep findings and events after the measurements are gone.

An episode is a finding with its start and end. When the size limit removes a day's file (a volume),
its episodes and events move to an episode file.
"""

import sqlite3
from contextlib import closing
from typing import Any

from .files import File, seal

__all__ = ["EpisodeFile", "save_episodes"]

_ADD_EVENT = """INSERT INTO events
    SELECT ?1, ?2 WHERE NOT EXISTS (SELECT 1 FROM events WHERE time = ?1 AND json = ?2)"""


class EpisodeFile:
    """An open file of findings and events, saved from daily files that the size limit removed.

    Its `episodes` and `events` tables are the same as in those files.
    """

    def __init__(self, file: File) -> None:
        self._db = file.read()
        try:
            self.spans_ns: list[tuple[int, int]] = self.fetch("SELECT * FROM spans")
            """The start and end of each run that was recorded, in nanoseconds since 1970."""
        except sqlite3.Error:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def fetch(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()


def save_episodes(volume: File, target: File) -> None:
    """Copy the findings, events and recorded times from a day's file to `target`, and sync that.

    Repeating the call changes nothing, so a kill before `volume` is removed does no harm.
    """
    with closing(volume.read()) as db:
        query = (
            "SELECT origin_ns + first_ns, origin_ns + last_ns FROM runs WHERE first_ns < last_ns"
        )
        spans = db.execute(query).fetchall()
        events = db.execute("SELECT * FROM events ORDER BY rowid").fetchall()
        episodes = db.execute("SELECT * FROM episodes").fetchall()
    db = target.write()
    try:
        db.execute("PRAGMA synchronous = FULL")
        with db:
            db.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?)", spans)
            db.executemany(_ADD_EVENT, events)
            db.executemany("INSERT OR REPLACE INTO episodes VALUES (?, ?, ?, ?)", episodes)
    finally:
        seal(db)
