"""The machine of a recipe: its files, and an NVML that follows what the jobs do."""

import json
import shutil
import threading

import psutil

from tests.doctor.described import lay_out


class Driver:
    """Shows each job's use of a card (see jobs/cards.py) until its process has ended."""

    def __init__(self, directory, fake_nvml):
        self.root = directory / "machine"
        self._directory, self._fake_nvml = directory, fake_nvml
        self._names, self._version, self._uuid = [], None, None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow)
        self._thread.start()

    def install(self, gpus, driver="550.54.14", files=(), uuid="GPU-card{}", **machine):
        """The stand-ins for CUDA of doctor and of stress each expect their own form of `uuid`."""
        files = {"sys/module/nvidia/version": driver, **dict(files)}
        for index, name in enumerate(gpus):
            information = f"Model: {name}\nGPU UUID: {uuid.format(index)}\n"
            files[f"proc/driver/nvidia/gpus/0000:{0x21 + index:02x}:00.0/information"] = information
        shutil.rmtree(self.root, ignore_errors=True)
        lay_out(self.root, gpus=gpus, driver=driver, files=files, **machine)
        self._version, self._uuid, self._names = driver, uuid, gpus

    def remove(self):
        self._ended.set()
        self._thread.join()

    def _follow(self):
        shown = None
        while not self._ended.wait(0.1):
            gpus = [self._card(index, name) for index, name in enumerate(self._names)]
            if shown != (shown := {"gpus": gpus, "nvmlSystemGetDriverVersion": self._version}):
                self._fake_nvml(**shown)

    def _card(self, index, name):
        file = self._directory / f"card{index}.json"
        use = json.loads(file.read_text()) if file.exists() else {}
        use = use if use and _is_alive(use["pid"]) else {}
        return {
            "GetName": name,
            "GetUUID": self._uuid.format(index),
            "GetPciInfo": {"domain": 0, "bus": 0x21 + index, "device": 0},
            "GetTemperature": 60,
            "GetPowerUsage": 1000 * use.get("watts", 20),
            "GetEnforcedPowerLimit": 350_000,
            "GetUtilizationRates": {"gpu": use.get("utilisation", 0), "memory": 0},
            "GetMemoryInfo": {"used": bool(use) << 32, "total": 24 << 30},
            "GetComputeRunningProcesses": [{"pid": use["pid"], "usedGpuMemory": 1 << 32}] if use else [],
        }


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
