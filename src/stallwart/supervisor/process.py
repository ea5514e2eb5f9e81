"""The supervised command as a child process: the little that must work even if all watching fails."""

import contextlib
import os
import signal
import socket
import threading
import time

from stallwart.supervisor import launch, signals
from stallwart.supervisor.launch import InheritedState
from stallwart.supervisor.relay import Relay

ATTEMPT_VARIABLE = "STALLWART_ATTEMPT"
_OWN_SIGNAL_SECONDS = 1.5


class JobProcess:
    """Starts the command, with these changes to its environment. From then on, `wait` must run in the main thread."""

    def __init__(
        self, command: list[str], inherited: InheritedState, changes: dict[str, str], *, probe: bool = True
    ) -> None:
        self.command = command
        self.environment = inherited.environment | changes
        self.began_at = time.time()
        self.status: int | None = None
        """As a shell reports it."""
        self.ended = threading.Event()
        self.cancellation: tuple[signal.Signals, float] | None = None
        self.warning: tuple[signal.Signals, float] | None = None
        self.continued_at = 0.0
        self.raw_status: int | None = None
        self.server: socket.socket | None = None
        self.elder_children = inherited.elder_children
        environment = self.environment
        with contextlib.suppress(OSError):
            if probe:
                self.server, address = launch.open_probe_socket()
                environment = launch.with_probe(environment, address, command)
        self.sets_pythonpath = bool(environment.get("PYTHONPATH")) and not self.environment.get("PYTHONPATH")
        self.relay = Relay()
        descriptors: dict[int, int | None] = {target: stream.job_end for target, stream in self.relay.streams.items()}
        descriptors |= dict.fromkeys(inherited.closed_descriptors)
        with inherited.inherited_limits():
            self.pid = launch.spawn(command, environment, descriptors, inherited.signal_mask)
        self._forwarder = signals.Forwarder(self.pid)
        self.relay.start()

    def wait(self, abandoned: threading.Event) -> None:
        """Pass signals on until the command ends, or until it is `abandoned` as one that will not die."""
        while not self._collect(abandoned) and not abandoned.is_set():
            received = signals.wait_for(signals.HANDLED, 0.5)
            if received and received.si_signo != signal.SIGCHLD:
                self._pass_on(received)
        self._forwarder.close()

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        self._note(number)
        if number == signal.SIGCONT:
            self.continued_at = time.monotonic()
        if number == signal.SIGWINCH:
            # The terminal's own signal may have reached the job before its window had the new size.
            self.relay.resize()
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)
        else:
            self._forwarder.forward(received)

    def _collect(self, abandoned: threading.Event) -> bool:
        pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
        if pid and os.WIFSTOPPED(status):
            if os.WSTOPSIG(status) in signals.JOB_CONTROL:
                self.relay.drain()
                signals.stop_like_the_job(os.WSTOPSIG(status))
                self.continued_at = time.monotonic()
        elif pid:
            self.note_pending_signals()
            self.raw_status = os.waitstatus_to_exitcode(status)
            self.status = self.raw_status if self.raw_status >= 0 else 128 - self.raw_status
            if "SLURM_JOB_ID" in self.environment and self.status - 128 in signals.CANCELLING:
                self._await_own_signal(abandoned)
            self.ended.set()
        return self.ended.is_set()

    def _await_own_signal(self, abandoned: threading.Event) -> None:
        """Slurm signals one process after another, so the command may have died before our turn has come."""
        ended_at = time.monotonic()
        while not (self.cancellation or abandoned.wait(0.02)) and time.monotonic() < ended_at + _OWN_SIGNAL_SECONDS:
            if self.note_pending_signals() and self.cancellation:
                self.cancellation = self.cancellation[0], ended_at

    def note_pending_signals(self) -> bool:
        """Ctrl-C can end the job before we have seen our own copy of it. Say whether a signal to end has come."""
        before = self.cancellation
        while received := signals.wait_for(signals.CANCELLING | signals.WARNING, 0):
            self._note(received.si_signo)
        return self.cancellation != before

    def _note(self, number: int) -> None:
        if number in signals.CANCELLING and signal.getsignal(number) != signal.SIG_IGN:
            self.cancellation = (signal.Signals(number), time.monotonic())
        elif number in signals.WARNING:
            self.warning = (signal.Signals(number), time.monotonic())
