"""Decides which alerts are sent and when. No call here blocks: threads talk to the notifier process."""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from stallwart.alerts.message import Alert, Receivers
from stallwart.alerts.prometheus import Metrics
from stallwart.callbacks import Callback, Run
from stallwart.diagnosis import Incident, RunReport
from stallwart.policy.settings import is_trial
from stallwart.privacy import gate
from stallwart.supervisor import signals
from stallwart.supervisor.launch import HELPER_VARIABLE
from stallwart.terminal.stderr import say
from stallwart.util.process import python_running
from stallwart.util.text import printable

if TYPE_CHECKING:
    from stallwart.supervisor.incidents import IncidentRecord
    from stallwart.supervisor.monitor import JobMonitor

LAST_WAIT_SECONDS = 5.0


class AlertCallback(Callback):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._monitor: JobMonitor | None = None
        self._told: list[Incident] = []
        self._spoke_last = False
        self._dispatch = NotifierClient(run, self._say)
        self._metrics = Metrics(run, self._say) if run.settings.prometheus else None

    def status_updated(self, monitor: "JobMonitor") -> None:
        self._monitor = monitor
        if self._metrics:
            self._metrics.note_progress(monitor.job)

    def incident_reported(self, monitor: "JobMonitor", case: "IncidentRecord") -> None:
        self._monitor = monitor
        self._told.append(case.incident)
        self._spoke_last = case.spoken_here
        if case.spoken_here:
            self._send(case.incident, str(case.folder.absolute()) if case.folder else None)

    def attempt_ended(self, monitor: "JobMonitor", status: int) -> None:
        self.status_updated(monitor)
        for incident in monitor.reporter.incidents:  # a bare exit status is an incident that is not printed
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
        if self._monitor and not self._monitor.job.child.ended.is_set():
            self._monitor.job.console.say(text)
        else:
            say(text)


class NotifierClient:
    def __init__(self, run: Run, say: Callable[[str], None]) -> None:
        self._receivers = Receivers(urls=run.settings.notify, command=run.settings.on_incident)
        self._environment = {**run.environment, HELPER_VARIABLE: str(os.getpid())}
        self._say = say
        self._said: set[str] = set()
        self._alerts: queue.SimpleQueue[Alert | None] = queue.SimpleQueue()
        self._delivery: threading.Thread | None = None
        self._threads: list[threading.Thread] = []
        if self._receivers.urls:  # given no alert, a courier only checks the URLs
            nothing: queue.SimpleQueue[Alert | None] = queue.SimpleQueue()
            nothing.put(None)
            self._start(nothing)

    def send(self, alert: Alert) -> None:
        if self._receivers.urls or (self._receivers.command and alert.incident):
            if not self.is_delivering:
                self._alerts = queue.SimpleQueue()
                self._delivery = self._start(self._alerts)
            self._alerts.put(alert)

    def finish(self) -> None:
        self._alerts.put(None)

    @property
    def is_delivering(self) -> bool:
        return self._delivery is not None and self._delivery.is_alive()

    @property
    def is_done(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _start(self, alerts: "queue.SimpleQueue[Alert | None]") -> threading.Thread:
        thread = threading.Thread(target=self._employ_a_courier, args=(alerts,), name="alerts", daemon=True)
        self._threads.append(thread)
        thread.start()
        return thread

    def _employ_a_courier(self, alerts: "queue.SimpleQueue[Alert | None]") -> None:
        # An exception that left this thread would end the watching.
        try:
            courier = subprocess.Popen(
                python_running("stallwart.alerts.notifier"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment,
                start_new_session=True,
            )
            threading.Thread(target=self._feed, args=(courier, alerts), name="alerts", daemon=True).start()
        except (OSError, RuntimeError) as error:
            self._say(f"no alert can be sent: {error}")
            return
        assert courier.stdout
        with courier.stdout:
            for line in courier.stdout:
                if (complaint := line.decode(errors="replace").strip()) not in self._said:
                    self._said.add(complaint)
                    self._say(complaint)
        if status := courier.wait():
            self._say(f"an alert may be lost: the process that sends them ended with status {status}")

    def _feed(self, courier: "subprocess.Popen[bytes]", alerts: "queue.SimpleQueue[Alert | None]") -> None:
        assert courier.stdin
        with contextlib.suppress(OSError), courier.stdin:
            order: Receivers | Alert | None = self._receivers
            while order:
                # Unlike msgspec, json takes the lone surrogates of a path that is not UTF-8.
                courier.stdin.write(json.dumps(msgspec.to_builtins(order)).encode() + b"\n")
                courier.stdin.flush()
                order = alerts.get()


def follow(run: Run) -> Callback | None:
    settings = run.settings
    if is_trial(run.environment) or not (settings.notify or settings.on_incident or settings.prometheus):
        return None

    return AlertCallback(run)
