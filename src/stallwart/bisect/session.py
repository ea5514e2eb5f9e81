"""Carries out a search: trial after trial, until there is an answer, the time is up or someone interrupts."""

import time
from collections.abc import Callable

from stallwart.bisect import runner
from stallwart.bisect.journal import SearchJournal
from stallwart.bisect.plan import Plan
from stallwart.bisect.progress import Baseline
from stallwart.bisect.records import Ending, Outcome, Reach, Trial
from stallwart.bisect.search import BisectSettings, Move, Search
from stallwart.bisect.switches import Switch
from stallwart.settings import DEFAULT_HANG_TIMEOUT

_IDLE_BASELINES = 3


class BisectSession:
    """Runs the trials that a `Search` asks for, and saves each in the journal."""

    def __init__(self, settings: BisectSettings, plan: Plan, journal: SearchJournal) -> None:
        self.settings, self.plan, self.journal = settings, plan, journal
        self.trials = journal.contents.trials
        self.search = Search(journal.contents.seed, settings.min_rate, plan.is_narrower, plan.are_alike)
        self.interrupted_by: int | None = None
        """A signal's handler sets it."""
        self.survivors: list[int] = []
        self._deadline = time.monotonic() + settings.budget
        self._count(self.trials)

    @property
    def baselines(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.switch is None]

    def run(self, before_trial: Callable[[Move], None], after_trial: Callable[[Trial], None]) -> Ending:
        self.survivors = runner.end_leftovers(self.journal.directory)
        while isinstance(move := self._next(), Move):
            before_trial(move)
            if trial := self._try(move):
                self.trials.append(trial)
                self.journal.save()
                self._count([trial])
                after_trial(trial)
        self.journal.contents.finished = move not in ("out_of_time", "interrupted", "blocked")
        self.journal.save()
        return move

    def _count(self, trials: list[Trial]) -> None:
        """Tell the search of these trials, and of the order of switches that follows from all so far."""
        for trial in trials:
            self.search.record(Move(trial.phase, trial.switch, trial.candidate), failed=trial.counts_as_failed)
        self.switches = self.plan.arrange(self.baselines)
        self.search.order = [switch.name for switch in self.switches if not switch.skipped]

    def _next(self) -> Move | Ending:
        if [trial.outcome for trial in self.baselines[-_IDLE_BASELINES:]] == ["ended_early"] * _IDLE_BASELINES:
            return "no_work_left"
        move = self.search.next()
        if move != "cured" and self.trials and self.trials[-1].outcome == "ended_early":
            move = Move("baseline")  # was that the switch, or has a checkpoint left no work to do?
        return (self._reason_to_stop() or move) if isinstance(move, Move) else move

    def _reason_to_stop(self) -> Ending | None:
        if self.interrupted_by:
            return "interrupted"
        if self.survivors:
            return "blocked"
        return "out_of_time" if time.monotonic() >= self._deadline else None

    def _try(self, move: Move) -> Trial | None:
        """Run one trial. Return None if it was interrupted, and so does not count."""
        switch = self.plan.switches[move.switch] if move.switch else None
        number = len(self.trials) + 1
        directory = self.journal.directory / f"trial-{number}"
        baseline = Baseline(self.baselines, self.settings.hang_timeout or DEFAULT_HANG_TIMEOUT)

        def should_cut(reach: Reach, elapsed: float) -> runner.Cut | None:
            if self._reason_to_stop():
                return "abandoned"
            if baseline.has_outlasted(reach, elapsed):
                return "outlasted"
            return "too_slow" if baseline.is_too_slow(elapsed) else None

        if self.settings.reset:
            runner.reset(self.settings.reset, self.journal.directory / "reset.log", self._reason_to_stop)
        if self._reason_to_stop():
            return None
        result = runner.run_trial(self.settings, switch, directory, should_cut)
        self.survivors = result.survivors
        # A scheduler's signal reaches the job as well, and may have ended it before we looked.
        if result.cut == "abandoned" or self.interrupted_by:
            return None
        return Trial(
            number=number,
            phase=move.phase,
            switch=move.switch,
            change=switch.change if switch else None,
            candidate=move.candidate,
            outcome=_outcome(result, switch, baseline),
            began_at=result.began_at,
            seconds=round(result.seconds, 3),
            exit_status=result.exit_status,
            failure=result.failure,
            reach=result.reach,
            step_seconds=result.step_seconds,
            first_printed=result.first_printed,
            probe_notes=result.probe_notes,
            output=f"{directory.name}/{runner.OUTPUT_FILE}",
        )


def _outcome(result: runner.TrialResult, switch: Switch | None, baseline: Baseline) -> Outcome:
    if switch and switch.in_pytorch and switch.name not in result.probe_notes:
        return "not_applied"
    if result.failure:
        return baseline.judge_failure(result.failure) if switch else "failed"
    if result.cut:
        return "too_slow" if result.cut == "too_slow" else "passed"
    return baseline.judge_finished(result.reach)
