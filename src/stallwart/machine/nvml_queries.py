"""The everyday NVML queries. They run in the worker and return plain data in the shapes of `evidence.gpu`."""

import functools
import time
from typing import Any

import pynvml

Row = dict[str, Any]
FAULT_CODES = frozenset({8, 14, 15, 16})  # insufficient power, corrupt InfoROM, GPU lost, reset required
_XID_EVENT = 0x8
_SLOWDOWN = 1


class Device:
    """One GPU. A refused call gives None; one that shows the GPU to be sick also sets `fault`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.fault: str | None = None
        self.handle = self._call("nvmlDeviceGetHandleByIndex", index)

    def read(self, name: str, *arguments: object) -> Any:
        """Call `nvmlDevice<name>` on this GPU."""
        return None if self.handle is None else self._call(f"nvmlDevice{name}", self.handle, *arguments)

    def _call(self, name: str, *arguments: object) -> Any:
        function = getattr(pynvml, name, None)  # older bindings lack the newer calls
        try:
            value = function(*arguments) if function else None
        except pynvml.NVMLError as error:
            if error.value in FAULT_CODES:
                self.fault = str(error)
            return None
        return value.decode() if isinstance(value, bytes) else value


def devices() -> list[Device]:
    return [Device(index) for index in range(pynvml.nvmlDeviceGetCount())]


def gpus() -> list[Row]:
    return [
        {
            "index": device.index,
            "uuid": device.read("GetUUID"),
            "name": device.read("GetName"),
            "pci_address": _pci_address(device.read("GetPciInfo")),
            "memory_total": getattr(device.read("GetMemoryInfo"), "total", None),
        }
        for device in devices()
    ]


def _pci_address(info: Any) -> str | None:
    return None if info is None else f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"


def samples() -> list[Row]:
    return [_sample(device) for device in devices()]


def _sample(device: Device) -> Row:
    rates = device.read("GetUtilizationRates")
    reasons = device.read("GetCurrentClocksEventReasons")
    return {
        "index": device.index,
        "time": time.time(),
        "utilisation": getattr(rates, "gpu", None),
        "memory_utilisation": getattr(rates, "memory", None),
        "memory_used": getattr(device.read("GetMemoryInfo"), "used", None),
        "power_watts": _watts(device.read("GetPowerUsage")),
        "power_limit_watts": _watts(device.read("GetEnforcedPowerLimit")),
        "temperature": device.read("GetTemperature", 0),
        "clock_event_reasons": device.read("GetCurrentClocksThrottleReasons") if reasons is None else reasons,
        "fault": device.fault,
    }


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def processes() -> list[Row]:
    return [
        {"index": device.index, "pid": process.pid, "memory_used": process.usedGpuMemory}
        for device in devices()
        for process in device.read("GetComputeRunningProcesses") or []
    ]


@functools.cache
def _xid_subscription() -> Any:
    events = pynvml.nvmlEventSetCreate()
    for device in devices():
        if (device.read("GetSupportedEventTypes") or 0) & _XID_EVENT:
            device.read("RegisterEvents", _XID_EVENT, events)
    return events


def new_xids() -> list[Row]:
    events = _xid_subscription()
    found = []
    for _ in range(1000):  # a storm must not use up the caller's deadline
        try:
            event = pynvml.nvmlEventSetWait_v2(events, 0)
        except pynvml.NVMLError:
            break
        try:
            index = pynvml.nvmlDeviceGetIndex(event.device)
        except pynvml.NVMLError:
            index = None
        found.append({"index": index, "time": time.time(), "xid": event.eventData})
    return found


def slowdown_temperatures() -> list[int | None]:
    return [device.read("GetTemperatureThreshold", _SLOWDOWN) for device in devices()]


def gpus_that_report_xids() -> list[int]:
    return [device.index for device in devices() if (device.read("GetSupportedEventTypes") or 0) & _XID_EVENT]
