"""Gives the job each signal exactly once, as if we were not there.

The job shares our process group, so Ctrl-C, `kill -- -PGID` and Slurm reach it directly; a signal sent to us alone has
to be passed on. The two look alike to the receiver. A witness tells them apart: an idle child that blocks every signal,
and in which one that went to everybody therefore stays pending.
"""

import contextlib
import ctypes
import os
import signal
import struct
import subprocess
import time

from stallwart.collect import procfs

CANCELLING = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})
JOB_CONTROL = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
WARNING = frozenset({signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU})
"""How schedulers say that the time is nearly up."""
_OTHERS = (
    signal.SIGURG,
    signal.SIGPWR,
    signal.SIGIO,
    signal.SIGPROF,
    signal.SIGVTALRM,
    signal.SIGCONT,
    signal.SIGWINCH,
)
_REAL_TIME = range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
HANDLED: frozenset[int] = CANCELLING | JOB_CONTROL | WARNING | {*_OTHERS, *_REAL_TIME, signal.SIGCHLD}
_FROM_TERMINAL = 0x80  # SI_KERNEL
_WITNESS_SECONDS = 0.05
_LIBC = ctypes.CDLL(None)
_SHELLS = ("bash", "zsh", "ksh")


def wait_for(numbers: frozenset[int], seconds: float) -> signal.struct_siginfo | None:
    """Take one of these blocked signals, if it comes in time.

    Python's own `sigtimedwait` returns uninitialised memory if the process was stopped beyond the timeout, as by
    `scontrol suspend`.
    """
    mask = struct.pack("=Q120x", sum(1 << (number - 1) for number in numbers))
    details, timeout = ctypes.create_string_buffer(128), struct.pack("@ll", int(seconds), int(seconds % 1 * 1e9))
    if _LIBC.sigtimedwait(mask, details, timeout) < 0:
        return None
    number, error, code = struct.unpack_from("@iii", details)
    return signal.struct_siginfo((number, code, error, 0, 0, 0, 0))


class Forwarder:
    """The signals in `HANDLED` must be blocked in every thread; the witness inherits that."""

    def __init__(self, job: int) -> None:
        self._job = job
        self._witness = _start_witness()

    def forward(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        with contextlib.suppress(OSError):
            to_everybody = self._witnessed(number) or (received.si_code == _FROM_TERMINAL and not _is_hang_up(number))
            if not to_everybody or os.getpgid(self._job) != os.getpgrp():
                os.kill(self._job, number)

    def _witnessed(self, number: int) -> bool:
        end = time.monotonic() + _WITNESS_SECONDS  # a scheduler signals the processes one after another
        while self._witness:
            pending = int(procfs.fields(f"/proc/{self._witness.pid}/status").get("ShdPnd", "0"), 16)
            if pending >> (number - 1) & 1:
                if not signal.sigpending() - {signal.SIGCHLD}:  # else it is still needed for the next one
                    self.close()
                    self._witness = _start_witness()
                return True
            if time.monotonic() > end:
                break
            time.sleep(0.005)
        return False

    def close(self) -> None:
        witness, self._witness = self._witness, None
        if witness:
            witness.kill()
            witness.communicate()


def _is_hang_up(number: int) -> bool:
    """A terminal that closes tells only the session's leader, which we may be."""
    return number in (signal.SIGHUP, signal.SIGCONT) and os.getsid(0) == os.getpid()


def _start_witness() -> "subprocess.Popen[bytes] | None":
    try:
        quiet = subprocess.DEVNULL
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/")
    except OSError:
        return None


def die_like_the_job(number: int) -> None:
    """A shell leaves its loop on Ctrl-C only if the command died of it. It shows the same status either way."""
    with contextlib.suppress(OSError):
        if number == signal.SIGINT and os.path.basename(os.readlink(f"/proc/{os.getppid()}/exe")) in _SHELLS:
            signal.signal(number, signal.SIG_DFL)
            stop_like_the_job(number)


def stop_like_the_job(number: int) -> None:
    """Stop, so that the shell sees what it would have seen of the job. Returns on SIGCONT."""
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})
