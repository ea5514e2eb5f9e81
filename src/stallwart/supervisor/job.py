"""A running job with everything that watches it."""

import contextlib
import os
import threading
import time

import psutil

from stallwart.collect import procfs
from stallwart.collect.gpus import Telemetry
from stallwart.collect.listener import Listener
from stallwart.collect.observer import Observer
from stallwart.collect.progress import ProgressTracker
from stallwart.collect.tree import ProcessTree
from stallwart.policy.settings import DEFAULT_HANG_TIMEOUT, RunSettings
from stallwart.supervisor.console import JobConsole
from stallwart.supervisor.launch import HELPER_VARIABLE, PROBE_VARIABLE
from stallwart.supervisor.process import JobProcess

_TELEMETRY_DELAY = 1.0
_UNCLAIMED_SECONDS = 10.0


class Job:
    def __init__(self, child: JobProcess, settings: RunSettings, given_up: threading.Event) -> None:
        self.child = child
        self.settings = settings
        self.given_up = given_up
        """We have ended the job, as far as it can be ended."""
        self.console = JobConsole(child.relay)
        self.progress = ProgressTracker()
        self.telemetry = Telemetry()
        self.tree = ProcessTree(child.pid, adopts=self._is_orphan_of_job)
        self.tree.recall(child.pid, os.getpid(), os.path.basename(child.command[0]), time.time(), python=False)
        self._own_command = psutil.Process().cmdline()
        self._zombies: dict[int, float] = {}
        self.listener = Listener(child.server, self.tree, self.progress)
        self.observer = Observer(self.tree, self.telemetry, self.listener, procfs.descriptor_target(os.getpid(), 0))

    @property
    def hang_timeout(self) -> float:
        return self.settings.hang_timeout or max(DEFAULT_HANG_TIMEOUT, 2 * self.progress.longest_pause)

    def start_listening(self) -> None:
        threading.Thread(target=self.listener.serve, name="listener", daemon=True).start()
        threading.Thread(target=self.telemetry.follow, args=(_TELEMETRY_DELAY,), name="nvml", daemon=True).start()

    def close(self) -> None:
        self.telemetry.close()
        self.listener.close()

    def _is_orphan_of_job(self, pid: int) -> bool:
        try:
            process = psutil.Process(pid)
            command = process.cmdline()
            if not command or command == self._own_command:  # a helper that has not called exec yet
                return False
            environment = process.environ()
        except psutil.AccessDenied:  # no helper of ours hides its environment
            return not self.child.elder_children
        except psutil.Error:
            return False
        if environment.get(HELPER_VARIABLE) == str(os.getpid()):
            return False
        # A shell that ran `exec stallwart` has left us children of its own.
        return not self.child.elder_children or f"-{os.getpid()}-" in environment.get(PROBE_VARIABLE, "")

    def collect_orphans(self) -> None:
        """Collect adopted processes that have ended. A helper is left to the code that waits for it."""
        members = {member.pid for member in self.tree.everyone()}
        dead = self.tree.dead_children() - {self.child.pid}
        self._zombies = {pid: self._zombies.get(pid, time.monotonic()) for pid in dead}
        for pid, since in self._zombies.items():
            if pid in members or time.monotonic() - since > _UNCLAIMED_SECONDS:
                with contextlib.suppress(ChildProcessError):
                    if (collected := os.waitpid(pid, os.WNOHANG))[0]:
                        self.tree.record_status(pid, os.waitstatus_to_exitcode(collected[1]))
