"""Watches temperature, power, throttling, Xids and error counters while the tests run."""

import threading
from pathlib import Path
from typing import TypeVar

import psutil

from stallwart.diagnose.stress.health import POWER_CAP
from stallwart.evidence.gpu import GpuSample, XidEvent
from stallwart.evidence.machine import Gpu, Machine, blank_machine
from stallwart.evidence.stress import GpuRecord, HostRecord
from stallwart.machine.files import Files
from stallwart.machine.host import read_system
from stallwart.machine.nvml import Nvml, NvmlUnavailable
from stallwart.stress.settings import StressSettings

_CPU_SENSORS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")
_HOTTEST_CPU = 105
T = TypeVar("T")
INTERVAL = 0.5
DEFAULT_TEMPERATURE_LIMIT = 95
LEAST_NVML_DEADLINE = 5.0
_THROTTLES = {
    0x4: POWER_CAP,
    0x8: "hardware slowdown",
    0x20: "thermal throttling",
    0x40: "thermal emergency slowdown",
    0x80: "power brake",
}


def cpu_temperature() -> tuple[int, int] | None:
    """Return the reading and the limit of the CPU sensor that is nearest its limit."""
    try:
        chips = psutil.sensors_temperatures()
    except (OSError, ValueError):
        return None
    sensors = [sensor for chip in _CPU_SENSORS for sensor in chips.get(chip, [])]
    # On some Ryzens Tctl is the fan's control value, up to 27 degrees above the real Tdie.
    sensors = [sensor for sensor in sensors if sensor.label == "Tdie"] or sensors
    readings = [(round(sensor.current), round(sensor.critical or _HOTTEST_CPU)) for sensor in sensors]
    return max(readings, key=lambda reading: reading[0] - reading[1], default=None)


class SensorMonitor:
    """Samples the sensors on a thread of its own, since NVML can take seconds while a GPU is busy.

    A state must show in two samples in a row: a change of clocks sets a slowdown flag briefly, and sensors glitch.
    """

    def __init__(self, settings: StressSettings, root: Path = Path("/")) -> None:
        self._settings, self._files = settings, Files(root)
        self._nvml, self._lock, self._done = Nvml(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._first_host = self._read_host()
        self._first_counts: dict[int, Gpu] = {}
        self._limits: dict[int, int] = {}
        self.host = HostRecord(name=self._first_host.host, memory_total=self._first_host.memory_total)
        self.gpus: dict[int, GpuRecord] = {}
        self.latest: dict[int, GpuSample] = {}
        self.cpu_temperature: int | None = None
        self.nvml_failure: NvmlUnavailable | None = None

    @property
    def alarm(self) -> str | None:
        """Why the run must stop, if it must."""
        if self.host.overheated_at or any(record.overheated_at for record in self.gpus.values()):
            return "overheating"
        has_hung = self._first_counts and self.nvml_failure and self.nvml_failure.state == "hung"
        return "the loss of NVML" if has_hung else None

    def read_gpus(self) -> list[Gpu]:
        """Return every GPU's state now, and bring the counters of the watched ones up to date."""
        gpus = self._ask("nvml_health.gpus", list[Gpu]) or []
        for gpu in gpus:
            if (record := self.gpus.get(gpu.index)) and (first := self._first_counts.get(gpu.index)):
                record.fault = record.fault or gpu.fault
                for counter in ("ecc_corrected", "ecc_uncorrected", "pcie_replays"):
                    if getattr(first, counter) is not None and getattr(gpu, counter) is not None:
                        setattr(record, counter, max(0, getattr(gpu, counter) - getattr(first, counter)))
        return gpus

    def start(self, records: list[GpuRecord], first_counts: list[Gpu]) -> None:
        self.gpus = {record.identity.index: record for record in records}
        self._first_counts = {gpu.index: gpu for gpu in first_counts if gpu.index in self.gpus}
        if self._first_counts:
            slowdowns = self._ask("nvml_stress.slowdown_temperatures", list[int | None]) or []
            self._limits = {index: limit for index, limit in enumerate(slowdowns) if limit and 70 <= limit <= 110}
            for index in self._ask("nvml_stress.gpus_that_report_xids", list[int]) or []:
                if index in self.gpus:
                    self.gpus[index].xids = []
            self._ask("nvml_queries.new_xids", list[XidEvent])
        self._thread.start()

    def finish(self) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._first_counts:
            self._sample_gpus()
            self.read_gpus()
        self._nvml.close()
        before, after = self._first_host.memory_controllers, self._read_host().memory_controllers
        if before and after:
            self.host.ecc_corrected = max(0, sum(c.corrected for c in after) - sum(c.corrected for c in before))
            self.host.ecc_uncorrected = max(0, sum(c.uncorrected for c in after) - sum(c.uncorrected for c in before))

    def _read_host(self) -> Machine:
        machine = blank_machine("live")
        read_system(self._files, machine)
        return machine

    def _ask(self, query: str, result: type[T]) -> T | None:
        with self._lock:
            try:
                return self._nvml.ask(query, result, max(LEAST_NVML_DEADLINE, self._settings.hang_timeout))
            except NvmlUnavailable as failure:
                self.nvml_failure = failure
                return None

    def _watch(self) -> None:
        while not self._done.is_set():
            self._sample_cpu()
            if self._first_counts:
                self._sample_gpus()
            self._done.wait(INTERVAL)

    def _sample_cpu(self) -> None:
        if reading := cpu_temperature():
            temperature, limit = reading
            # Modern CPUs run at their limit by design; only one that cannot hold it is overheating.
            if min(temperature, self.cpu_temperature or 0) > limit:
                self.host.overheated_at = limit
            self.cpu_temperature = temperature
            self.host.peak_temperature = max(temperature, self.host.peak_temperature or 0)

    def _sample_gpus(self) -> None:
        for sample in self._ask("nvml_queries.samples", list[GpuSample]) or []:
            if record := self.gpus.get(sample.index):
                self._note(record, sample, self.latest.get(sample.index))
                self.latest[sample.index] = sample
        for event in self._ask("nvml_queries.new_xids", list[XidEvent]) or []:
            if event.index is not None and (record := self.gpus.get(event.index)):
                record.xids = [*(record.xids or []), event.xid]

    def _note(self, record: GpuRecord, sample: GpuSample, previous: GpuSample | None) -> None:
        record.samples += 1
        record.fault = record.fault or sample.fault
        record.power_limit_watts = sample.power_limit_watts or record.power_limit_watts
        if sample.temperature is not None:
            record.peak_temperature = max(sample.temperature, record.peak_temperature or 0)
        if sample.power_watts is not None:
            record.peak_power_watts = max(sample.power_watts, record.peak_power_watts or 0)
        if previous is None:
            return
        limit = self._settings.max_temperature or self._limits.get(sample.index, DEFAULT_TEMPERATURE_LIMIT)
        if min(sample.temperature or 0, previous.temperature or 0) >= limit:
            record.overheated_at = limit
        lasting = (sample.clock_event_reasons or 0) & (previous.clock_event_reasons or 0)
        for flag, reason in _THROTTLES.items():
            if lasting & flag and sample.utilisation != 0:
                seconds = record.throttled_seconds.get(reason, 0.0) + max(0.0, sample.time - previous.time)
                record.throttled_seconds[reason] = round(seconds, 2)
