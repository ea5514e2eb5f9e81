"""Keeps the workarounds of one run: which are in force, and which is on trial."""

from dataclasses import dataclass

from stallwart.diagnosis import Workaround
from stallwart.recover.attempt import Attempt
from stallwart.recover.summary import verdict_on_workaround
from stallwart.recover.workarounds import has_helped, switches_for
from stallwart.watch.incidents import knowledge_for_a_job
from stallwart.watch.scribe import Case
from stallwart.watch.watcher import Watcher


@dataclass
class Trial:
    workaround: Workaround
    failed: Attempt
    case: Case | None
    needed: bool = False
    """It keeps an unfit GPU out, so it stays whatever becomes of the attempt."""


class Trials:
    def __init__(self, workarounds: list[Workaround]) -> None:
        self._workarounds = workarounds
        self.running: Trial | None = None
        self.proposed: Trial | None = None
        """For the next attempt, if there is one."""

    @property
    def changes(self) -> dict[str, str]:
        kept = (each for each in self._workarounds if each.helped is not False)
        return {name: value for each in kept for name, value in each.change.items()}

    def untried_switch(self, failed: Attempt, watcher: Watcher) -> Workaround | None:
        case, environment = watcher.scribe.last_case, watcher.job.child.environment
        switches = switches_for(failed, case.evidence.machine if case else None, knowledge_for_a_job()[0])
        unset = (each for each in switches if not each.change.keys() & environment.keys())  # the user's choice stands
        return next(filter(self._is_new, unset), None)

    def propose(self, trial: Trial) -> bool:
        """One change at a time, and each only once. One that is still on trial gets its attempt first."""
        accepted = self.proposed is None and (trial.needed or (self._is_new(trial.workaround) and not self._on_trial))
        self.proposed = trial if accepted else self.proposed
        return accepted

    @property
    def _on_trial(self) -> bool:
        return self.running is not None and not self.running.needed

    def begin(self) -> None:
        if self.proposed:
            self._workarounds.append(self.proposed.workaround)
            self.running, self.proposed = self.running if self._on_trial else self.proposed, None

    def judge(self, attempt: Attempt, watcher: Watcher, *, was_cancelled: bool) -> None:
        """An attempt that was cut short from outside shows nothing, and the trial goes on."""
        if (trial := self.running) is None:
            return
        helped = has_helped(trial.failed, attempt)
        if helped or not (was_cancelled or trial.needed or attempt.symptom == "killed"):
            self.running, trial.workaround.helped = None, helped
            watcher.job.voice.say(verdict_on_workaround(trial.workaround, trial.failed))
            if trial.case:
                watcher.scribe.reconsider(trial.case, trial.workaround)

    def _is_new(self, workaround: Workaround) -> bool:
        return all(each.change != workaround.change for each in self._workarounds)
