"""Takes the snapshot of a machine."""

import copy
import functools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from stallwart.diagnose.knowledge import Knowledge, load_knowledge
from stallwart.errors import UserError
from stallwart.evidence.machine import Machine, blank_machine
from stallwart.machine import gpus, host, kernel_log, limits, nccl_files, pci, software
from stallwart.machine.files import Files, named_root
from stallwart.util.background import BackgroundCall

NVML_DEADLINE = 6.0
DEADLINE = 12.0

Collector = Callable[[Machine], None]


def take_snapshot(
    *,
    environment: Mapping[str, str] | None = None,
    python: str | None = None,
    root: Path | None = None,
    knowledge: Knowledge | None = None,
    nvml_deadline: float = NVML_DEADLINE,
    deadline: float = DEADLINE,
) -> Machine:
    """Describe this machine as a job with this environment (by default, ours) and interpreter would find it.

    With `root`, only the files under it are read. STALLWART_MACHINE_ROOT does that too, but keeps the environment.
    What has not been read after `deadline` seconds is left out.
    """
    environment = ({} if root else os.environ) if environment is None else environment
    root = root or named_root()
    if root and not os.path.isdir(root):
        raise UserError(f"{root} is not a directory")
    files, knowledge = Files(root or Path("/")), knowledge or load_knowledge()
    machine = blank_machine("root" if root else "live")
    machine.taken_at = time.time()
    if root:
        nccl_files.read_login_environment(files, machine)
    machine.environment |= nccl_files.steering_variables(environment)
    machine.sources = {name: origin for name, origin in machine.sources.items() if name not in environment}
    host.read_system(files, machine)
    gpus.read_module(files, machine)
    homes = nccl_files.described_homes(files) if root else nccl_files.live_homes(environment)

    collectors: dict[str, Collector] = {
        "the PCI bus": lambda part: pci.read_pci(files, part),
        "the WSL settings": lambda part: host.read_wsl_settings(files, part),
        "the NCCL files": lambda part: nccl_files.read_nccl_files(files, part, homes),
        "the network": lambda part: nccl_files.read_network(files, part),
        "the libraries": lambda part: software.read_system_software(files, part, environment),
        "the limits": lambda part: limits.read_limits(files, part),
        "the build locks": lambda part: limits.read_build_locks(files, part, environment, homes),
    }
    if root:
        collectors["the GPUs"] = lambda part: gpus.read_gpu_files(files, part)
        collectors["the kernel log"] = lambda part: kernel_log.read_log_files(files, part, knowledge)
        collectors["Python"] = lambda part: software.read_described_pythons(files, part, homes)
        collectors["shared memory"] = lambda part: limits.read_described_shared_memory(files, part)
    else:
        collectors["the GPUs"] = lambda part: gpus.read_live_gpus(files, part, nvml_deadline)
        collectors["the kernel log"] = lambda part: kernel_log.read_live_log(part, knowledge)
        collectors["free space"] = lambda part: limits.read_live_space(part, environment)
    if python and not root:
        collectors["Python"] = lambda part: software.read_python(files, part, python, environment)
    return msgspec.convert(_encodable(msgspec.to_builtins(_collect(machine, collectors, deadline))), Machine)


def _encodable(value: object) -> object:
    """Replace the bytes of paths and variables that are not UTF-8, which JSON cannot hold."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value


def _collect(base: Machine, collectors: dict[str, Collector], deadline: float) -> Machine:
    """Run the collectors side by side, each on its own copy: a stalled file system must cost only its own part."""

    def run(name: str) -> Machine:
        part = copy.deepcopy(base)
        try:
            collectors[name](part)
        except Exception as error:  # noqa: BLE001 - a sandbox can make any call fail, and the other parts still count
            part.unfinished[name] = f"{type(error).__name__}: {error}"
        return part

    calls = {name: BackgroundCall(functools.partial(run, name)) for name in collectors}
    end = time.monotonic() + deadline
    machine = copy.deepcopy(base)
    for name, call in calls.items():
        if not call.wait(end - time.monotonic()):
            machine.unfinished[name] = f"no answer within {deadline:g} s"
            continue
        part = call.result()
        for field in base.__struct_fields__:
            if (value := getattr(part, field)) != getattr(base, field):
                known = getattr(machine, field)
                setattr(machine, field, known | value if isinstance(known, dict) else value)
    return machine
