"""Reads a job's machine, packages and code, in milliseconds and with no child process, so every run can do it."""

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
from stallwart.machine import gpus, host, nccl_files, software
from stallwart.machine.files import Files, named_root
from stallwart.machine.interpreter import job_python
from stallwart.machine.nvml import Nvml, NvmlUnavailable


@dataclass(frozen=True, kw_only=True)
class ObservedEnvironment:
    """What the supervisor has seen of the running job."""

    variables: dict[str, str] = field(default_factory=dict)
    """Those that its launcher or its script have set."""
    python: tuple[int, str] | None = None
    """The pid and the first argument of its main Python process. A shell script's command does not name that."""
    gpus: list[GpuIdentity] = field(default_factory=list)
    snapshot: Machine | None = None


class EnvironmentCollector:
    """Reads a job's environment. Each part is read once, since the job does not load what is upgraded later."""

    def __init__(self, command: list[str], directory: str | None, environment: Mapping[str, str]) -> None:
        self._script, self._directory = script_of(command), directory or "/"
        self._command, self._environment = list(command), dict(environment)
        while self._command[:1] == ["env"] or re.match(r"\w+=", "".join(self._command[:1])):
            name, equals, value = self._command.pop(0).partition("=")
            self._environment |= {name: value} if equals else {}
        self._files, self._root = Files(Path("/")), named_root()
        self._installs: dict[str, PythonInstall | None] = {}
        self._asked_for_driver = False

    def describe(self, observed: ObservedEnvironment) -> tuple[Machine, Fingerprint]:
        """Return the machine and its fingerprint. A stalled file system can block this."""
        if observed.gpus and not (self._system.driver or observed.snapshot or self._asked_for_driver):
            self._asked_for_driver = True  # under WSL no file has the driver's version
            with contextlib.suppress(NvmlUnavailable), Nvml() as nvml:
                self._system.driver = nvml.ask("nvml_health.driver", dict[str, str])["version"]
        machine = copy.copy(self._system)
        machine.environment = nccl_files.steering_variables(self._environment | observed.variables)
        machine.pythons = [install] if (install := self._install(observed.python)) else []
        if snapshot := observed.snapshot:
            environment = machine.environment
            fill_in(machine, snapshot)
            machine.environment, machine.kernel_logs, machine.samples = environment, [], []
            if any(each.torch for each in snapshot.pythons) and not (install and install.torch):
                machine.pythons = snapshot.pythons
        machine.gpus = machine.gpus or [
            Gpu(**{name: getattr(gpu, name) for name in gpu.__struct_fields__}) for gpu in observed.gpus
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

    def _install(self, process: tuple[int, str] | None) -> PythonInstall | None:
        pid, program = process or (None, "".join(self._command[:1]))
        if program not in self._installs:
            environment = (self._environment_of(pid) if pid else None) or self._environment
            path = os.path.join(self._directory, program) if "/" in program else program
            python = job_python([path], environment)
            directories = package_directories(self._files, os.path.abspath(python), environment) if python else []
            self._installs[program] = (
                software.read_install(self._files, python, directories) if python and directories else None
            )
        # A process may have given itself another title.
        return self._installs[program] or (self._install(None) if process else None)

    def _environment_of(self, pid: int) -> dict[str, str]:
        """Read a process's own variables: a shell script may have activated another Python."""
        entries = (self._files.text(f"/proc/{pid}/environ") or "").split("\0")
        return dict(entry.split("=", 1) for entry in entries if "=" in entry)

    @functools.cached_property
    def _code(self) -> Fingerprint:
        path = os.path.join(self._directory, self._script or "")
        source = self._files.data(path) if self._script else None
        found = {} if source is None else {f"script.{os.path.basename(path)}": f"{zlib.crc32(source):08x}"}
        commit = _commit(self._files, Path(path).parent if self._script else Path(path))
        return found | ({"commit": commit[:10]} if commit else {})


def _commit(files: Files, directory: Path) -> str | None:
    for each in (directory, *directory.parents):
        if head := files.line(f"{each}/.git/HEAD"):
            branch = head.removeprefix("ref: ")
            packed = re.search(rf"^(\w+) {re.escape(branch)}$", files.text(f"{each}/.git/packed-refs") or "", re.M)
            commit = head if branch == head else files.line(f"{each}/.git/{branch}") or (packed[1] if packed else "")
            return commit if re.fullmatch(r"[0-9a-f]{40,64}", commit) else None
    return None


def package_directories(files: Files, python: str, environment: Mapping[str, str]) -> list[str]:
    """Return the directories of a Python's packages, in the order of `sys.path`."""
    real = files.resolve(python) or python
    prefix, base = (os.path.dirname(os.path.dirname(path)) for path in (python, real))
    settings = files.text(f"{prefix}/pyvenv.cfg")
    named = re.search(r"^version\w* *= *(3\.\d+)", settings or "", re.MULTILINE) or re.search(r"(3\.\d+t?)$", real)
    library = f"python{named[1] if named else '3.'}*"
    sites = [] if settings is None else files.glob(f"lib*/{library}/site-packages", prefix)
    if settings is None or re.search(r"^include-system-site-packages *= *true", settings, re.MULTILINE | re.I):
        if not environment.get("PYTHONNOUSERSITE") and (home := environment.get("HOME")):
            sites += files.glob(f"lib/{library}/site-packages", environment.get("PYTHONUSERBASE") or f"{home}/.local")
        for pattern in (f"local/lib*/{library}/*-packages", f"lib*/{library}/*-packages", "lib/python3/dist-packages"):
            sites += files.glob(pattern, base)
    if not sites:
        return []  # a shim such as pyenv's does not show which Python it starts
    added = [directory for site in sites for directory in (site, *_listed_in(files, site))]
    searched = [directory for directory in environment.get("PYTHONPATH", "").split(":") if directory.startswith("/")]
    return list(dict.fromkeys(filter(None, map(files.resolve, searched + added))))


def _listed_in(files: Files, site: str) -> list[str]:
    """A `.pth` file adds directories, as for a package that is installed from its source."""
    lines = (line for path in files.glob("*.pth", site) for line in (files.text(path, 1 << 14) or "").splitlines())
    return [line.rstrip() for line in lines if line.startswith("/")]
