"""Reads what a job has to work with, in milliseconds and with no child process: every run can afford that."""

import contextlib
import copy
import functools
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.history import Fingerprint
from stallwart.evidence.machine import Gpu, Machine, PythonInstall, blank_machine, fill_in
from stallwart.history.commands import script_of
from stallwart.history.fingerprint import fingerprint_of
from stallwart.history.sites import package_folders
from stallwart.machine import gpus, host, nccl_files, software
from stallwart.machine.files import Files
from stallwart.machine.interpreter import job_python
from stallwart.machine.nvml import Nvml, NvmlUnavailable
from stallwart.machine.root import named_root


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """What has been seen of the job itself."""

    variables: dict[str, str] = field(default_factory=dict)
    """Those that its launcher or its script have set."""
    python: tuple[int, str] | None = None
    """The pid and the first argument of its main Python process. A shell script's command does not name that."""
    gpus: list[GpuIdentity] = field(default_factory=list)
    snapshot: Machine | None = None


class Surroundings:
    """Each part is read once: what is upgraded while a job runs is not what the job has loaded."""

    def __init__(self, command: list[str], directory: str | None, environment: Mapping[str, str]) -> None:
        self._script, self._directory = script_of(command), directory or "/"
        self._command, self._environment = list(command), dict(environment)
        while self._command[:1] == ["env"] or re.match(r"\w+=", "".join(self._command[:1])):
            name, equals, value = self._command.pop(0).partition("=")
            self._environment |= {name: value} if equals else {}
        self._files, self._root = Files(Path("/")), named_root()
        self._installs: dict[str, PythonInstall | None] = {}
        self._asked_for_driver = False

    def describe(self, sighting: Sighting) -> tuple[Machine, Fingerprint]:
        """A stalled file system can block this."""
        if sighting.gpus and not (self._system.driver or sighting.snapshot or self._asked_for_driver):
            self._ask_for_driver()
        machine = copy.copy(self._system)
        machine.environment = nccl_files.steering_variables(self._environment | sighting.variables)
        machine.pythons = [install] if (install := self._install(sighting.python)) else []
        if snapshot := sighting.snapshot:
            environment = machine.environment
            fill_in(machine, snapshot)
            machine.environment, machine.kernel_logs, machine.samples = environment, [], []
            if any(each.torch for each in snapshot.pythons) and not (install and install.torch):
                machine.pythons = snapshot.pythons
        machine.gpus = machine.gpus or [
            Gpu(**{name: getattr(gpu, name) for name in gpu.__struct_fields__}) for gpu in sighting.gpus
        ]
        return machine, fingerprint_of(machine) | self._code

    @functools.cached_property
    def _system(self) -> Machine:
        files, machine = Files(self._root or Path("/")), blank_machine("root" if self._root else "live")
        machine.environment = nccl_files.steering_variables(self._environment)
        host.read_system(files, machine)
        gpus.read_module(files, machine)
        homes = nccl_files.described_homes(files) if self._root else nccl_files.live_homes(self._environment)
        nccl_files.read_nccl_files(files, machine, homes)
        return machine

    def _ask_for_driver(self) -> None:
        """Under WSL no file names it."""
        self._asked_for_driver = True
        with contextlib.suppress(NvmlUnavailable), Nvml() as nvml:
            self._system.driver = nvml.ask("nvml_health.driver", dict[str, str])["version"]

    def _install(self, process: tuple[int, str] | None) -> PythonInstall | None:
        pid, program = process or (None, "".join(self._command[:1]))
        if program not in self._installs:
            environment = (self._environment_of(pid) if pid else None) or self._environment
            path = os.path.join(self._directory, program) if "/" in program else program
            python = job_python([path], environment)
            folders = package_folders(self._files, os.path.abspath(python), environment) if python else []
            self._installs[program] = (
                software.read_install(self._files, python, folders) if python and folders else None
            )
        # A process may have given itself another title.
        return self._installs[program] or (self._install(None) if process else None)

    def _environment_of(self, pid: int) -> dict[str, str]:
        """A shell script may have activated another Python."""
        entries = (self._files.text(f"/proc/{pid}/environ") or "").split("\0")
        return dict(entry.split("=", 1) for entry in entries if "=" in entry)

    @functools.cached_property
    def _code(self) -> Fingerprint:
        path = os.path.join(self._directory, self._script or "")
        source = self._files.data(path) if self._script else None
        found = {} if source is None else {f"script.{os.path.basename(path)}": f"{zlib.crc32(source):08x}"}
        commit = _commit(self._files, Path(path).parent if self._script else Path(path))
        return found | ({"commit": commit[:10]} if commit else {})


def _commit(files: Files, folder: Path) -> str | None:
    for each in (folder, *folder.parents):
        if head := files.line(f"{each}/.git/HEAD"):
            branch = head.removeprefix("ref: ")
            packed = re.search(rf"^(\w+) {re.escape(branch)}$", files.text(f"{each}/.git/packed-refs") or "", re.M)
            commit = head if branch == head else files.line(f"{each}/.git/{branch}") or (packed[1] if packed else "")
            return commit if re.fullmatch(r"[0-9a-f]{40,64}", commit) else None
    return None
