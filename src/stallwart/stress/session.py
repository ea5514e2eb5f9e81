"""Runs the phases of a stress run, each in its own worker processes, while the sensors are monitored."""

import contextlib
import random
import socket
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from stallwart.diagnose.machine import busy_reason
from stallwart.evidence.machine import Gpu
from stallwart.evidence.stress import Skipped, StressEvidence, StressTest, UnfinishedRun
from stallwart.stress import resources
from stallwart.stress.child import WorkerProcess
from stallwart.stress.monitor import SensorMonitor
from stallwart.stress.resources import WAIT_OR_FORCE, GpuSelection, named_gpus
from stallwart.stress.settings import CORES, Phase, StressSettings, plan_round
from stallwart.util.files import state_home, sync, write_whole

TICK = 0.1
SETTLING_SECONDS = 2.0
GPU_WORKER_BYTES = 3072 * resources.MIB
"""What PyTorch, CUDA and the transfer buffers take of the host, for each GPU."""
_OTHER_PYTHON = "Name a Python that has a CUDA build of PyTorch with --python; `stallwart doctor` checks the set-up."
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class StressSession:
    """One stress run. `show` is called many times a second, and may read the public attributes."""

    def __init__(self, settings: StressSettings, show: Callable[["StressSession"], None] = lambda _: None) -> None:
        self.settings, self._show = settings, show
        self.monitor = SensorMonitor(settings)
        self.evidence = StressEvidence(started_at=time.time(), self_test=settings.self_test)
        self.phase: Phase | None = None
        self.children: list[WorkerProcess] = []
        self._selection = GpuSelection(settings)
        self._marker = PhaseMarker()
        self._seconds_done = 0.0
        self._released_at: float | None = None

    @property
    def seconds_done(self) -> float:
        if self.phase is None or self._released_at is None:
            return self._seconds_done
        return self._seconds_done + min(self.phase.seconds, time.monotonic() - self._released_at)

    def stop(self, reason: str) -> None:
        """End the run soon, with the results so far. Safe in a signal handler."""
        self.evidence.stopped = self.evidence.stopped or reason

    def run(self) -> StressEvidence:
        evidence, started = self.evidence, time.monotonic()
        resources.allow_many_files()
        evidence.unfinished = self._marker.unfinished_run()
        try:
            first_counts = self._choose_gpus() if self.settings.gpu_tests else []
            self.monitor.start(self._selection.records, first_counts)
            tests = tuple(test for test in self.settings.tests if self._selection.ordinals or test == "host-memory")
            phases, rounds = plan_round(tests, self.settings.seconds)
            for phase in (phase for _ in range(rounds) for phase in phases):
                if evidence.stopped or not (self._selection.ordinals or "host-memory" in tests):
                    break
                self._run_phase(phase)
        finally:
            self.monitor.finish()
        self._marker.end()
        evidence.seconds = time.monotonic() - started
        return self._complete()

    def _complete(self) -> StressEvidence:
        evidence = self.evidence
        evidence.gpus, evidence.host = self._selection.records, self.monitor.host
        evidence.skipped += self._selection.skipped
        if failure := self.monitor.nvml_failure:
            evidence.nvml_trouble = str(failure)
            evidence.driver_hang = str(failure) if failure.state == "hung" else evidence.driver_hang
        accounted = {(test, run.gpu) for run in evidence.runs for test in run.tests}
        accounted |= {(skip.test, skip.gpu) for skip in evidence.skipped}
        for test in self.settings.tests:
            gpus: list[int | None] = [] if test == "host-memory" else list(self._selection.ordinals)
            if not gpus and all(other != test for other, _ in accounted):
                gpus = [None]
            reason = f"not reached: the run was stopped by {evidence.stopped}"
            evidence.skipped += [Skipped(test=test, gpu=g, reason=reason) for g in gpus if (test, g) not in accounted]
        return evidence

    def _choose_gpus(self) -> list[Gpu]:
        selection, gpus, failure = self._selection, self.monitor.read_gpus(), self.monitor.nvml_failure
        if failure and (failure.state == "hung" or (failure.state == "absent" and not self.settings.force)):
            selection.skip(
                None,
                f"no NVIDIA driver answers ({str(failure).removeprefix('NVML: ')})",
                "`stallwart doctor` says why, if there is a GPU.",
            )
            return []
        if gpus:
            named_gpus(self.settings.gpus, gpus)  # a mistyped name is reported before the wait for PyTorch
        lister = self._start_worker((), seed=0)
        self._supervise([lister])
        if lister.ending == "finished":
            gpus = self._settled_gpus(busy_reason) or gpus
            selection.add(lister.report.cards, gpus)
        elif lister.ending != "stopped":
            selection.skip(None, f"{self.settings.python}: {lister.reason}", _OTHER_PYTHON)
        if lister.ending == "hung":
            self.evidence.driver_hang = f"CUDA made {lister.reason}"
        selection.add_faulty(gpus)
        return gpus

    def _settled_gpus(self, is_busy: Callable[[Gpu], object]) -> list[Gpu]:
        """NVML goes on showing a process, and above all its load, for a moment after it has ended."""
        give_up = time.monotonic() + SETTLING_SECONDS
        while True:
            gpus = self.monitor.read_gpus()
            if not any(map(is_busy, gpus)) or self.evidence.stopped or time.monotonic() >= give_up:
                return gpus
            time.sleep(5 * TICK)

    def _run_phase(self, phase: Phase) -> None:
        gpu_tests = tuple(test for test in phase.tests if test != "host-memory")
        if gpu_tests:
            self._skip_newly_used_gpus()
        ordinals = dict(self._selection.ordinals) if gpu_tests else {}
        if gpu_tests and not ordinals:
            self._seconds_done += phase.seconds
            return
        self.phase = phase
        self._marker.begin(phase.name)
        seed, room, replays = random.getrandbits(32), resources.memory_room(), self._replays(ordinals)
        children = [self._gpu_child(gpu_tests, phase, seed, gpu, room // len(ordinals)) for gpu in ordinals]
        if "host-memory" in phase.tests:
            children += self._host_children(phase, seed, room - GPU_WORKER_BYTES * len(ordinals))
        self._supervise(children, least_room=room // 20)
        runs, after = [child.result() for child in children], self._replays(ordinals)
        for run in runs:
            if run.gpu in replays and run.gpu in after:
                run.pcie_replays = after[run.gpu] - replays[run.gpu]
        self.evidence.runs += runs
        self._seconds_done, self._released_at = self._seconds_done + phase.seconds, None
        for child in children:
            if child.gpu is not None and child.ending == "hung":
                self._selection.skip(child.gpu, "not run, as the GPU hung in an earlier test")

    def _replays(self, gpus: Collection[int]) -> dict[int, int]:
        states = self.monitor.read_gpus() if gpus else []
        return {gpu.index: gpu.pcie_replays for gpu in states if gpu.pcie_replays is not None}

    def _skip_newly_used_gpus(self) -> None:
        """A job may start in the hours of a long run. Only the process list shows that: the load is our own."""

        def is_taken(gpu: Gpu) -> bool:
            return bool(gpu.users) and gpu.index in self._selection.ordinals

        if self.settings.force or not self.evidence.runs:
            return
        for gpu in filter(is_taken, self._settled_gpus(is_taken)):
            self._selection.skip(gpu.index, "refused, as another process has begun to use it", WAIT_OR_FORCE)
            self.monitor.gpus[gpu.index].shared = True

    def _start_worker(self, tests: tuple[StressTest, ...], gpu: int | None = None, **more: object) -> WorkerProcess:
        settings, phase = self.settings, self.phase or Phase("", (), 0)
        orders = {"tests": tests, "seconds": phase.seconds, "together": len(phase.tests) > 1}
        python = sys.executable if "host-memory" in tests else settings.python
        return WorkerProcess(python, {**orders, "plant": settings.self_test, **more}, settings.hang_timeout, gpu)

    def _gpu_child(self, tests: tuple[StressTest, ...], phase: Phase, seed: int, gpu: int, room: int) -> WorkerProcess:
        # A GPU without memory of its own takes the host's, which the host's workers need when they run too.
        shared = room // 10 if len(phase.tests) > 1 else int(room * resources.SHARE_OF_ROOM)
        host = min(room // 3, self.settings.host_bytes or room)
        ordinal = self._selection.ordinals[gpu]
        return self._start_worker(tests, gpu, seed=seed, ordinal=ordinal, host_bytes=host, shared_bytes=shared)

    def _host_children(self, phase: Phase, seed: int, room: int) -> list[WorkerProcess]:
        cores = resources.usable_cores()
        shares = resources.share_out(room, cores, self.settings.host_bytes)
        if not shares:
            reason = f"only {max(0, room) // resources.MIB} MiB of memory is available"
            self.evidence.skipped += [Skipped(test="host-memory", reason=reason)] * (phase.name == "host-memory")
            return []
        if phase.name == CORES:
            return [self._start_worker(("host-memory",), seed=seed, cores=cores)]
        cache = resources.cache_bytes(list(shares))
        cache = cache and cache // len(shares)
        return [
            self._start_worker(("host-memory",), seed=seed + number, core=core, host_bytes=share, cache_bytes=cache)
            for number, (core, share) in enumerate(shares.items())
        ]

    def _supervise(self, children: list[WorkerProcess], least_room: int = 0) -> None:
        self.children = children
        try:
            last_tick = time.monotonic()
            while any(child.ending is None for child in children):
                time.sleep(TICK)
                # If this process was suspended, so may the workers have been: that is no hang.
                waited, last_tick = min(1.0, time.monotonic() - last_tick), time.monotonic()
                for child in children:
                    child.poll(waited)
                self._stop_or_release(children, least_room)
                self._show(self)
        finally:
            WorkerProcess.close_all(children)
            self.children = []

    def _stop_or_release(self, children: list[WorkerProcess], least_room: int) -> None:
        if alarm := self.monitor.alarm:
            self.stop(alarm)
        is_short_of_memory = resources.memory_room() < least_room
        for child in children:
            if self.evidence.stopped:
                child.stop()
            elif is_short_of_memory and child.gpu is None:
                child.stop("the memory was given back, as other programs came to need it")
        if self.phase and self._released_at is None and not any(child.is_starting for child in children):
            self._released_at = time.monotonic()
            for child in children:
                child.release()


class _Entry(msgspec.Struct):
    schema: int
    boot: str
    run: UnfinishedRun


class PhaseMarker:
    """Records the current phase on disk, so that the next run can report a freeze. I/O errors are ignored."""

    def __init__(self) -> None:
        self._path = state_home() / "stress" / f"running-on-{socket.gethostname()}.json"

    def unfinished_run(self) -> UnfinishedRun | None:
        """Return the run that the machine's last restart cut off. One that was merely killed does not count."""
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            entry = msgspec.json.decode(self._path.read_bytes(), type=_Entry)
            if entry.schema == 1 and entry.boot != _BOOT_ID.read_text():
                return entry.run
        return None

    def begin(self, phase: str) -> None:
        with contextlib.suppress(OSError):
            entry = _Entry(1, _BOOT_ID.read_text(), UnfinishedRun(phase=phase, phase_began_at=time.time()))
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._path, msgspec.json.encode(entry), durably=True)

    def end(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
            sync(self._path.parent)
