"""The steps of `tune`, in an order that leaves the journal true wherever they are cut off."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pgsonde_probes.errors import PgsondeError
from pgsonde_probes.recording import open_recording
from pgsonde_probes.sql.configure import Configuration, Key
from pgsonde_tuner import advise
from pgsonde_tuner.findings import actions
from pgsonde_tuner.tuning.judgement import Effect, judge
from pgsonde_tuner.tuning.proposals import Proposal, proposals

from ..live.capture import capture
from ..params.options import Target
from ..views.tuning import Line, Outcome, Report
from ..views.words import say
from .journal import KEPT, UNDOING, UNDONE, WRITING, WRITTEN, Entry, Journal, Step

__all__ = ["Procedure"]

_SETTLE_SECONDS = 2.0  # for a larger cache to fill
_NEXT = "pgsonde tune --verify measures it, and pgsonde tune --undo takes it back"


def _key(proposal: Proposal) -> Key:
    change = proposal.change
    return Key(change.name, change.takes != "reconnect", change.role, change.database)


def _line(step: Step, status: str, note: str = "") -> Line:
    key = step.key
    return Line(key.name, key.role, key.database, step.before, step.after, step.takes, status, note)


class Procedure:
    """For one server, whose journal is open."""

    def __init__(self, target: Target, journal: Journal, seconds: float) -> None:
        self._target, self._journal, self._seconds = target, journal, seconds
        self._server = target.find()
        self._configuration = Configuration(self._server, target.conninfo)
        self._before = journal.folder / "first.sonde"
        self._proposals: list[Proposal] = []
        self.report = Report(journal.path)

    def propose(self, stage: bool) -> None:
        """Records, and fills in the report. It changes nothing."""
        if self._journal.last(WRITING, UNDOING):
            raise PgsondeError("an earlier tune was cut off in the middle; run pgsonde tune --undo")
        report = self.report
        report.owner = self._configuration.owner()
        self._configuration.errors()  # a role that may not do what follows fails here, at once
        if not self._record(self._before):
            raise PgsondeError("the recording was cut short, so nothing was changed")
        with open_recording(self._before) as recording:
            report.advice = advise(recording)
            self._proposals = proposals(recording, report.advice)
        for each in self._proposals:
            change, status, note = each.change, "proposed", each.reason
            if report.owner and change.takes != "reconnect":
                status = "owned"
            elif each.by_hand:
                status, note = (
                    "by_hand",
                    f"{note} {change.step}: {change.statement or change.assignment}",
                )
            elif self._configuration.stored(_key(each)) == change.value:
                status = "waiting"
            elif change.takes == "restart" and not stage:
                status = "not_staged"
            scope = change.name, change.role, change.database
            report.lines.append(
                Line(*scope, each.current, change.value, change.takes, status, note)
            )
        changes = [each.change for each in self._proposals]
        report.notes += filter(None, [actions.way_back(self._server.major_version, changes)])
        if self._journal.last(WRITTEN):
            report.notes.append(f"An earlier change has not been judged. {_NEXT}.")
        report.outcome = Outcome.PROPOSED if report.lines else Outcome.NOTHING

    def apply(self, chosen: Callable[[Line], bool]) -> None:
        """Makes those changes. Any that a reload puts in effect are judged before the others."""
        steps = [
            Step(key := _key(each), self._configuration.stored(key), line.after, line.takes)
            for each, line in zip(self._proposals, self.report.lines, strict=True)
            if chosen(line)
        ]
        if not steps:
            return
        self._check_files(steps)
        now = [step for step in steps if step.takes == "reload"]
        later = [step for step in steps if step.takes != "reload"]
        self._journal.entries.append(entry := Entry(time.time(), ()))
        self._before.replace(self._journal.baseline(entry))
        self.report.outcome = Outcome.WAITING
        if now:
            self._write(entry, now)
            time.sleep(min(_SETTLE_SECONDS, self._seconds))
            self._judge(entry, now)
        if later and self.report.outcome in (Outcome.WAITING, Outcome.KEPT):
            self._check_files(later)
            self._write(entry, later)
            self._report(later, "waiting")

    def verify(self) -> None:
        """Judges the newest changes that have not been."""
        if not (entry := self._journal.last(WRITING, WRITTEN, UNDOING)):
            raise PgsondeError("there is nothing to verify: every change has been judged or undone")
        if entry.having(WRITING, UNDOING):
            raise PgsondeError("an earlier tune was cut off in the middle; run pgsonde tune --undo")
        ready, self.report.outcome = [], Outcome.WAITING
        for step in entry.having(WRITTEN):
            if self._configuration.stored(step.key) != step.after:
                self._journal.mark([step], UNDONE)
                self._report([step], "left", "Somebody has changed it since.")
            elif self._configuration.is_in_effect(step.key):
                ready.append(step)
            else:
                self._report([step], "waiting")
        if ready:
            self._judge(entry, ready)
        elif not entry.having(WRITTEN):
            self.report.outcome = Outcome.NOTHING

    def undo(self) -> None:
        """Takes back the newest run that still stands."""
        if not (entry := self._journal.last(WRITING, WRITTEN, KEPT, UNDOING)):
            raise PgsondeError(f"there is nothing to undo: {self._journal.path} has no change left")
        self._restore(entry.having(WRITING, WRITTEN, KEPT, UNDOING))
        self.report.outcome = Outcome.UNDONE

    def _record(self, path: Path) -> bool:
        """Whether it ran for the whole time."""
        recorder, _ = capture(self._target, path, self._seconds, (), overwrite=True)
        return recorder.seconds >= self._seconds

    def _check_files(self, steps: Sequence[Step]) -> None:
        """A reload applies everything in the files, not only our change."""
        if not any(step.key.system for step in steps):
            return
        if errors := self._configuration.errors():
            raise PgsondeError(f"the server would ignore a reload, so tune stops here: {errors[0]}")
        if edited := self._configuration.edited_files():
            raise PgsondeError(
                f"{edited[0]} has been edited since the server read it, and tune's reload would "
                "apply that too. Reload the server yourself, or take the edit back, and try again"
            )

    def _write(self, entry: Entry, steps: list[Step]) -> None:
        entry.steps += tuple(steps)
        self._journal.mark(steps, WRITING)
        try:
            for step in steps:
                say(f"Setting {step.key.name} to {step.after}.")
                self._configuration.write(step.key, step.after)
            if any(step.key.system for step in steps):
                self._configuration.reload()
            for step in steps:
                if step.takes == "reload":
                    self._configuration.await_resize(step.key)
        except PgsondeError as error:
            say(f"That failed: {error}.")
            self._restore(steps)
            raise PgsondeError(f"{error}. The old values are back") from None
        self._journal.mark(steps, WRITTEN)

    def _judge(self, entry: Entry, steps: list[Step]) -> None:
        after, baseline = self._journal.folder / "after.sonde", self._journal.baseline(entry)
        if not self._record(after) and self._server.is_unchanged():
            raise PgsondeError(f"the recording was cut short, and the change is in effect. {_NEXT}")
        with open_recording(baseline) as first, open_recording(after) as second:
            judgement = judge(first, second, [step.key.name for step in steps])
        self.report.judgement = judgement
        if judgement.effect is Effect.WORSE:
            say(f"{judgement.reason} Putting the old values back.")
            self._restore(steps)
            self.report.outcome = Outcome.ROLLED_BACK
        elif judgement.effect is Effect.UNKNOWN:
            self._report(steps, "applied")
            self.report.outcome = Outcome.UNVERIFIED
        else:
            self._journal.mark(steps, KEPT)
            after.replace(baseline)  # for the steps that are still to come in effect
            self._report(steps, "kept")
            self.report.outcome = Outcome.KEPT

    def _restore(self, steps: list[Step]) -> None:
        """It can be repeated. A value that is neither ours nor the old one is somebody else's."""
        configuration = self._configuration
        was_ours = any(step.state in (WRITING, UNDOING) for step in steps)
        self._journal.mark(steps, UNDOING)
        for file in configuration.edited_files():
            if not (was_ours and file.endswith("/postgresql.auto.conf")):
                self.report.notes.append(f"The reload also applied somebody's edit of {file}.")
        self.report.notes += [
            f"The server ignores reloads: {each}" for each in configuration.errors()
        ]
        for step in reversed(steps):
            now = configuration.stored(step.key)
            if now not in (step.before, step.after):
                self._report(
                    [step], "left", f"Somebody has changed it since, to {now or 'not set'}."
                )
                continue
            if now != step.before:
                say(f"Putting {step.key.name} back.")
                configuration.write(step.key, step.before)
            self._report([step], "restored")
        if any(step.key.system for step in steps):
            configuration.reload()
        self._journal.mark(steps, UNDONE)

    def _report(self, steps: Sequence[Step], status: str, note: str = "") -> None:
        for step in steps:
            self.report.update(_line(step, status, note))
