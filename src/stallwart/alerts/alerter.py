"""Decides what is sent, and when."""

import signal
import socket
import time
from typing import TYPE_CHECKING

from stallwart.alerts.dispatch import Dispatch
from stallwart.alerts.metrics import Metrics
from stallwart.alerts.orders import Alert
from stallwart.diagnosis import Incident, RunReport
from stallwart.privacy import gate
from stallwart.terminal.stderr import say
from stallwart.terminal.text import printable
from stallwart.watch import signals
from stallwart.watch.followers import Follower, Run

if TYPE_CHECKING:
    from stallwart.watch.scribe import Case
    from stallwart.watch.watcher import Watcher

LAST_WAIT_SECONDS = 5.0


class Alerter(Follower):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._watcher: Watcher | None = None
        self._told: list[Incident] = []
        self._spoke_last = False
        self._dispatch = Dispatch(run, self._say)
        self._metrics = Metrics(run, self._say) if run.settings.prometheus else None

    def keep_up(self, watcher: "Watcher") -> None:
        self._watcher = watcher
        if self._metrics:
            self._metrics.note_progress(watcher.job)

    def incident_told(self, watcher: "Watcher", case: "Case") -> None:
        self._watcher = watcher
        self._told.append(case.incident)
        self._spoke_last = case.spoken_here
        if case.spoken_here:
            self._send(case.incident, str(case.folder.absolute()) if case.folder else None)

    def attempt_ended(self, watcher: "Watcher", status: int) -> None:
        self.keep_up(watcher)
        for incident in watcher.scribe.incidents:  # a bare exit status is an incident that is not printed
            if self._speaks_for_the_job and not any(incident is told for told in self._told):
                self._send(incident, None)
        self._told.clear()

    def run_ended(self, report: RunReport) -> None:
        is_news = self._run.settings.max_restarts or not report.incidents
        if report.exit_status and not report.cancelled_by and is_news and self._speaks_for_the_job:
            self._dispatch.send(self._alert(None, None, report))
        if self._metrics:
            self._metrics.finish(report)
        self._dispatch.finish()
        # Signals are blocked here, and whoever sends one will not wait.
        end = time.monotonic() + LAST_WAIT_SECONDS
        while not self._is_done and time.monotonic() < end and not signal.sigpending() & signals.CANCELLING:
            time.sleep(0.01)
        if self._dispatch.is_delivering:
            self._say("an alert is still on its way, and is left to arrive in the background")

    @property
    def _speaks_for_the_job(self) -> bool:
        return self._spoke_last or not self._run.shared_folder

    @property
    def _is_done(self) -> bool:
        return self._dispatch.is_done and (self._metrics is None or self._metrics.is_done)

    def _send(self, incident: Incident, folder: str | None) -> None:
        if self._metrics:
            self._metrics.note_incident(incident)
        self._dispatch.send(self._alert(incident, folder, None))

    def _alert(self, incident: Incident | None, folder: str | None, ending: RunReport | None) -> Alert:
        return Alert(
            run_id=self._run.id,
            host=socket.gethostname(),
            command=[printable(word) for word in gate.clean_command(self._run.command)],
            incident=gate.clean(incident),  # the courier has not seen the job's output
            folder=folder,
            exit_status=ending.exit_status if ending else None,
            attempts=ending.attempts if ending else 1,
            gave_up=gate.clean(ending.gave_up) if ending else None,
        )

    def _say(self, text: str) -> None:
        if self._watcher and not self._watcher.job.child.ended.is_set():
            self._watcher.job.voice.say(text)
        else:
            say(text)
