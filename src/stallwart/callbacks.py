"""Tells the parts that record, alert and rescue what happens in a run. An error of theirs stays with them."""

import importlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from stallwart.policy.settings import RunSettings

if TYPE_CHECKING:
    from stallwart.diagnosis import RunReport
    from stallwart.evidence.bundle import Evidence
    from stallwart.supervisor.incidents import IncidentRecord
    from stallwart.supervisor.monitor import JobMonitor

_MODULES = ("supervisor.rescue", "bisect.callback", "report.callback", "history.callback", "alerts.callback")
"""Each has `follow(run) -> Follower | None`. Every run imports them, so they import little themselves."""


def new_run_id() -> str:
    # Containers that start together have the same pid, and may share a home directory.
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{os.urandom(2).hex()}"


@dataclass(kw_only=True)
class Run:
    command: list[str]
    settings: RunSettings
    environment: Mapping[str, str]
    """As the user gave it, without workarounds or the probe."""
    id: str = field(default_factory=new_run_id)
    began_at: float = field(default_factory=time.time)
    shared_folder: Path | None = None
    """Of this run of a job that has several supervisors. It is set once they have found each other."""


class Callback:
    """The job is not watched while a call lasts, so whatever may be slow belongs in a thread or a child."""

    def status_updated(self, monitor: "JobMonitor") -> None:
        """About once a second, in the watcher's thread."""

    def add_evidence(self, monitor: "JobMonitor", evidence: "Evidence") -> None:
        """Before an incident's final diagnosis."""

    def incident_reported(self, monitor: "JobMonitor", case: "IncidentRecord") -> None:
        """Once for each incident that was printed and saved."""

    def attempt_ended(self, monitor: "JobMonitor", status: int) -> None:
        """In the main thread, before any restart."""

    def run_ended(self, report: "RunReport") -> None:
        """In the main thread. It is the only call if the command ended at once or could not start."""


class CallbackList:
    def __init__(self, run: Run, on_error: Callable[[str, BaseException], None]) -> None:
        self.run = run
        self._on_error = on_error
        self._callbacks: dict[str, Callback] | None = None
        self._failed: set[str] = set()
        self._loading = threading.Lock()

    def tell(self, event: Callable[[Callback], None]) -> None:
        for name, callback in self._load().items():
            try:
                event(callback)
            except Exception as error:  # noqa: BLE001 - the job is still watched without it
                self._complain(name, error)

    def _load(self) -> dict[str, Callback]:
        with self._loading:
            if self._callbacks is None:
                self._callbacks = {}
                for name in _MODULES:
                    try:
                        if callback := importlib.import_module(f"stallwart.{name}").follow(self.run):
                            self._callbacks[name] = callback
                    except Exception as error:  # noqa: BLE001
                        self._complain(name, error)
            return self._callbacks

    def _complain(self, name: str, error: BaseException) -> None:
        if name not in self._failed:
            self._failed.add(name)
            self._on_error(name, error)
