"""What a recording knows of a session, beyond the one sample that a finding met it in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pgsonde_probes.recording.model import Poll, Recording, Transaction

from .summary import Activity

__all__ = ["SYNC_REP", "SessionIndex"]

SYNC_REP = "IPC:SyncRep"
_WRITERS_LISTED = 5  # every sample has that many of the oldest XIDs
_LONG_SYNC_REP_SECONDS = 0.1


def _sessions(sample: Poll) -> Iterator[Transaction]:
    yield from (*sample.oldest, *sample.longest_open, *sample.involved)


def _identity(session: Transaction) -> tuple[object, ...]:
    if session.xact_start:
        return session.pid, session.backend_start, session.xact_start
    return session.pid, session.xid, session.state_change


@dataclass(frozen=True)
class SessionIndex:
    """Looks a session up across all of a recording's samples."""

    recording: Recording
    activity: Activity

    @cached_property
    def _latest(self) -> dict[tuple[object, ...], tuple[Transaction, Poll]]:
        samples = self.recording.polls
        return {_identity(s): (s, sample) for sample in samples for s in _sessions(sample)}

    def latest(self, session: Transaction) -> Transaction:
        """The same transaction, when SQL last saw it."""
        return self._latest.get(_identity(session), (session,))[0]

    def sample(self, session: Transaction) -> Poll | None:
        """The last that has it."""
        return self._latest.get(_identity(session), (None, None))[1]

    def leader(self, worker: Transaction) -> Transaction | None:
        """The session that a parallel worker works for, if SQL saw it."""
        sample = self.sample(worker)
        sessions = _sessions(sample) if sample and worker.leader_pid else ()
        return next((s for s in sessions if s.pid == worker.leader_pid != worker.pid), None)

    def has_ended(self, session: Transaction) -> bool:
        """Whether the last sample proves it, which it can only for a transaction with an XID."""
        xid, samples = self.latest(session).xid, self.recording.polls
        if not xid or not samples or self.sample(session) is samples[-1]:
            return False
        listed = [each.xid for each in samples[-1].oldest if each.xid]
        older = sum((xid - other) % 2**32 < 2**31 for other in listed)
        return xid not in listed and older < _WRITERS_LISTED

    def waits_for_standby(self, pid: int, session: Transaction | None) -> bool:
        """Where SQL gave no wait event, the traced waits of that process decide."""
        if session and session.backend_start:
            return session.wait_event == SYNC_REP
        backend = self.activity.backends.get(pid)
        tally = backend.waits.get(SYNC_REP) if backend else None
        return bool(tally and tally.seconds >= _LONG_SYNC_REP_SECONDS * max(1, tally.count))

    def backend_type(self, pid: int) -> str | None:
        """As tracing saw it."""
        backend = self.activity.backends.get(pid)
        return backend.who.backend_type if backend else None
