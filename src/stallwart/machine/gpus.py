"""Collects the driver and its GPUs: from NVML on a live machine, else from the driver's files."""

import re
import time

import psutil

from stallwart.evidence.machine import Gpu, GpuPair, GpuUser, Machine, NvmlFailure
from stallwart.machine.files import Files
from stallwart.machine.nvml import Nvml, NvmlUnavailable

_EXIT_SECONDS = 0.6
_WORKER = re.compile(r"multiprocessing[.-](?:spawn|fork)|--local[-_]rank|^pt_data_worker|^VLLM::|^ray::")


def read_module(files: Files, machine: Machine) -> None:
    for path in ("/proc/driver/nvidia/version", "/sys/module/nvidia/version"):
        if version := re.search(r"(?<![\w.])\d{3}\.\d{1,3}(?:\.\d{1,3})?(?![\w.])", files.line(path) or ""):
            machine.module_versions[path] = version[0]
    machine.driver = next(iter(machine.module_versions.values()), None)


def read_gpu_files(files: Files, machine: Machine) -> None:
    for index, path in enumerate(files.glob("/proc/driver/nvidia/gpus/*/information")):
        fields = dict(re.findall(r"^([\w ]+):[ \t]*(\S.*)$", files.text(path, 1 << 14) or "", re.MULTILINE))
        name, uuid = fields.get("Model"), fields.get("GPU UUID")
        machine.gpus.append(Gpu(index=index, name=name, uuid=uuid, pci_address=path.split("/")[-2].lower()))


def read_live_gpus(files: Files, machine: Machine, deadline: float) -> None:
    with Nvml() as nvml:
        try:
            identities = nvml.gpus(deadline)
            machine.gpus = [Gpu(index=gpu.index, name=gpu.name, pci_address=gpu.pci_address) for gpu in identities]
            machine.gpus = nvml.ask("nvml_health.gpus", list[Gpu], deadline)
            machine.pairs = nvml.ask("nvml_health.pairs", list[GpuPair], deadline)
            driver = nvml.ask("nvml_health.driver", dict[str, str], deadline)
            machine.driver, machine.driver_cuda = driver["version"], driver.get("cuda")
            _describe_users(files, machine, nvml, deadline)
        except NvmlUnavailable as failure:
            machine.nvml_failure = NvmlFailure(state=failure.state, reason=str(failure), code=failure.code)
            # These files take the driver's locks too, and a thread that is stuck there would outlive the command.
            if failure.state != "hung" and not machine.gpus:
                read_gpu_files(files, machine)


def _describe_users(files: Files, machine: Machine, nvml: Nvml, deadline: float) -> None:
    users = [user for gpu in machine.gpus for user in gpu.users or []]
    for user in users if files.shows_every_process() else ():
        _describe(user)
    if any(user.state in ("zombie", "gone") for user in users):
        time.sleep(_EXIT_SECONDS)  # one that is just ending looks the same
        holders = {process.pid for process in nvml.processes(deadline)}
        for gpu in machine.gpus:
            gpu.users = gpu.users and [user for user in gpu.users if user.pid in holders]


def _describe(user: GpuUser) -> None:
    try:
        process = psutil.Process(user.pid)
        user.name, status = process.name(), process.status()
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
            user.state = "zombie" if status == psutil.STATUS_ZOMBIE else "stopped"
        else:
            user.state = "orphan" if is_orphaned_worker(process) else "running"
    except psutil.NoSuchProcess:
        user.state = "gone"
    except psutil.Error:
        user.state = "running"


def is_orphaned_worker(process: psutil.Process) -> bool:
    """A job under nohup has also lost its parent, but only a worker is useless without one."""
    parent = process.parent()
    if parent is not None and parent.pid != 1 and parent.name() != "systemd":
        return False
    return bool(_WORKER.search(" ".join(process.cmdline()))) or "TORCHELASTIC_RUN_ID" in process.environ()
