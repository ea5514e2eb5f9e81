"""What happens between two attempts, and the summary after the last."""

import signal
import time

from stallwart.diagnosis import RunReport
from stallwart.machine.interpreter import find_python, job_python
from stallwart.recover import policy, readiness, workarounds
from stallwart.recover.account import account_of, ended_on_purpose
from stallwart.recover.attempt import Attempt, seconds_lost
from stallwart.recover.summary import announce_workaround, summarise
from stallwart.recover.trials import Trial, Trials
from stallwart.terminal.text import duration
from stallwart.watch import signals
from stallwart.watch.settings import Settings
from stallwart.watch.watcher import Watcher


class GiveUp(Exception):
    """With the reason."""


class Recovery:
    def __init__(self, settings: Settings, report: RunReport) -> None:
        self._settings = settings
        self._report = report
        self._attempts: list[Attempt] = []
        self.trials = Trials(report.workarounds)

    def try_again(self, watcher: Watcher, status: int) -> bool:
        """Take the account of an attempt, and say whether all is ready for another."""
        self._attempts.append(account_of(watcher, status))
        purpose = ended_on_purpose(watcher)
        self.trials.judge(self._attempts[-1], watcher, was_cancelled=purpose is not None)
        say = watcher.job.voice.say
        try:
            if status:
                self._prepare(watcher, purpose)
                say(f"restarting: attempt {len(self._attempts) + 1} of at most {self._settings.max_restarts + 1}")
                return True
        except GiveUp as reason:
            self._report.gave_up = str(reason)
            say(f"not restarting: {reason}")
        self._report.seconds = self._attempts[-1].ended_at - self._attempts[0].began_at
        self._report.seconds_lost = seconds_lost(self._attempts)
        for line in summarise(self._attempts, self._report) if len(self._attempts) > 1 else ():
            say(line)
        return False

    def _prepare(self, watcher: Watcher, purpose: str | None) -> None:
        gpus = self._check(watcher, purpose)
        if hopeless := self._choose_workaround(watcher):
            raise GiveUp(hopeless)
        self._get_ready(watcher, gpus, pause=True)
        self._begin(watcher)

    def _check(self, watcher: Watcher, purpose: str | None) -> list[int]:
        """Return the GPUs of the next attempt."""
        if purpose:
            raise GiveUp(purpose)
        if len(self._attempts) > self._settings.max_restarts:
            raise GiveUp(f"--max-restarts {self._settings.max_restarts} is used up")
        watcher.job.tree.refresh()
        if survivors := watcher.job.tree.alive():
            raise GiveUp(f"{survivors[0].name} (pid {survivors[0].pid}) of this attempt is still there")
        return self._prepare_gpus(watcher) if self._attempts[-1].uses_gpu else []

    def _choose_workaround(self, watcher: Watcher) -> str | None:
        """Return the reason why, with none to try, a restart is of no use."""
        last = self._attempts[-1]
        switch = self.trials.untried_switch(last, watcher)
        if switch and self._settings.workarounds:
            self.trials.propose(Trial(switch, last, watcher.scribe.last_case))
        reason = None if self.trials.proposed else policy.reason_to_give_up(self._attempts)
        return f"{reason}. With --workarounds, {switch.text} would be tried" if reason and switch else reason

    def _get_ready(self, watcher: Watcher, gpus: list[int], *, pause: bool) -> None:
        last = self._attempts[-1]
        self._test_gpus(watcher, gpus)
        if seconds := policy.pause_before_next(self._attempts) if pause and not self.trials.proposed else 0:
            watcher.job.voice.say(f"the last attempt did not get to train; waiting {duration(seconds)}")
            self._pause(seconds)
        if port := readiness.busy_port(last, self._pause):
            raise GiveUp(f"another program holds port {port}")
        readiness.remove_stale_stores(last)
        self._pause(0)

    def _begin(self, watcher: Watcher) -> None:
        if self.trials.proposed:
            watcher.job.voice.say(announce_workaround(self.trials.proposed.workaround, self._attempts[-1]))
        self.trials.begin()

    def _prepare_gpus(self, watcher: Watcher) -> list[int]:
        """Return the GPUs of the next attempt."""
        last, telemetry = self._attempts[-1], watcher.job.telemetry
        if problem := readiness.wait_for_gpu_memory(last, telemetry, self._pause):
            raise GiveUp(problem)
        faults = {index: fault for index, fault in readiness.reported_faults(telemetry).items() if index in last.gpus}
        bad = next(iter(faults), workarounds.gpu_that_keeps_failing(self._attempts, telemetry))
        return self._replace(watcher, last.gpus, bad, faults.get(bad)) if bad is not None else last.gpus

    def _replace(self, watcher: Watcher, gpus: list[int], bad: int, fault: str | None) -> list[int]:
        """Put a spare in the place of a GPU, if that is allowed. With a `fault` there is no going on without one."""
        job, last = watcher.job, self._attempts[-1]
        hint = ""
        if found := workarounds.spare_for(bad, last, job.child.environment, job.telemetry):
            workaround, spare = found
            if not self._settings.workarounds:
                hint = f". With --workarounds, GPU {spare} would take its place"
            elif self.trials.propose(Trial(workaround, last, watcher.scribe.last_case, needed=fault is not None)):
                return [spare if index == bad else index for index in gpus]
        if fault:
            raise GiveUp(f"GPU {bad} is unfit: {fault}{hint}")
        return gpus

    def _test_gpus(self, watcher: Watcher, indices: list[int]) -> None:
        """Loading PyTorch takes seconds, so this is kept for faults that cast doubt on a GPU."""
        job, last = watcher.job, self._attempts[-1]
        if not (last.uses_gpu and (policy.casts_doubt_on_gpu(last) or indices != last.gpus)):
            return
        gpus = [gpu for gpu in job.telemetry.gpus if gpu.index in indices]
        python = job_python(job.child.command, job.child.environment) or find_python(None)
        failed, untested = readiness.test_gpus(gpus, python, self._pause)
        if untested or not gpus:
            job.voice.say("the GPUs could not be tested before the restart; `stallwart doctor --active` says why")
        elif not failed:
            job.voice.say(f"GPU {','.join(str(gpu.index) for gpu in gpus)} passed a short test computation")
        for bad, fault in failed.items():
            spares = set(self._replace(watcher, indices, bad, fault)) - set(indices)
            self._test_gpus(watcher, sorted(spares))

    def _pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while received := signals.wait_for(signals.CANCELLING | signals.WARNING, max(0, end - time.monotonic())):
            if signal.getsignal(received.si_signo) != signal.SIG_IGN:
                self._report.cancelled_by = signal.Signals(received.si_signo).name
                raise GiveUp(f"{self._report.cancelled_by} has arrived")
