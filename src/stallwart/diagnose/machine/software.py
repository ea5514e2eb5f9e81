"""Rules for the job's software: its CUDA runtime against the driver and the cards, and libraries that clash."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from posixpath import dirname

from stallwart.diagnose.machine.facts import (
    ON_THE_MACHINE,
    Version,
    capability,
    cite,
    cite_driver,
    cite_gpu,
    dotted,
    label,
    listed,
    nccl_version,
    version,
)
from stallwart.diagnosis import Citation
from stallwart.evidence.machine import Machine, PythonInstall, is_wsl
from stallwart.findings import Check, Finding

_MINIMUM_DRIVER = (  # CUDA release, Linux, Windows
    ((13,), (580,), (580,)),
    ((12,), (525,), (525,)),
    ((11,), (450, 80, 2), (452, 39)),
    ((10, 2), (440, 33), ()),
    ((10, 1), (418, 39), ()),
    ((10, 0), (410, 48), ()),
)
_FIRST_CUDA = (((10, 0), (12, 8)), ((9, 0), (11, 8)), ((8, 0), (11, 0)), ((7, 5), (10, 0)))
_FAULTY_NCCL = (
    ((2, 25, 1), r"RTX 50\d0", "fails at start with `ncclMaxSharedMem ... exceeds`, also with P2P off", "2.26.2"),
    ((2, 26, 2), r"RTX PRO 6000", "is reported to hit illegal memory accesses on messages from 512 KiB", "2.31.2"),
)
_RUNTIME, _LIBRARIES = Check("cuda.runtime", "install.driver_mismatch"), Check("libraries", "install.library_conflict")
_PICK_BUILD = "https://pytorch.org/get-started/locally/ gives the command"


def check_software(machine: Machine) -> Iterator[Finding]:
    builds = [python for python in machine.pythons if python.torch or python.cuda]
    for python in builds:
        if python.cuda:
            yield _runtime(machine, f"PyTorch {python.torch or ''}".strip(), python.cuda, _origin(machine, python))
            yield from _architecture(machine, python)
            yield from list(_conflicts(machine, python)) or [_LIBRARIES.ok("No CUDA libraries clash.")]
        else:
            summary = f"PyTorch {python.torch} in {python.path} is built without CUDA."
            remedy = f"To use the GPU, install a CUDA build: {_PICK_BUILD}." if machine.gpus else None
            yield _RUNTIME.info(summary, cause=None, remedy=remedy)
    if not builds and machine.cuda_toolkit and machine.driver:
        origin = Citation(source="/usr/local/cuda", text=f"CUDA {machine.cuda_toolkit}")
        yield _runtime(machine, "The CUDA toolkit", machine.cuda_toolkit, origin)
    elif not builds:
        where = f" in {machine.pythons[0].path}" if machine.pythons else ""
        yield _RUNTIME.unknown(
            machine.unread.get("python") or f"No PyTorch was found{where}, so the job's CUDA release is not known.",
            "Name the job's interpreter with `--python`." if machine.origin == "live" else ON_THE_MACHINE,
        )
    yield from _faulty_nccl(machine)


def _origin(machine: Machine, python: PythonInstall) -> Citation:
    return cite(machine, "torch", python.path, f"PyTorch {python.torch}, CUDA {python.cuda or 'none'}")


def _runtime(machine: Machine, what: str, cuda: str, origin: Citation) -> Finding:
    driver, release = version(machine.driver), version(cuda)
    needed = next((row[2 if is_wsl(machine) else 1] for row in _MINIMUM_DRIVER if release >= row[0]), ())
    if not driver:
        return _RUNTIME.unknown(f"{what} uses CUDA {cuda}. There is no driver to compare that with.")
    bridged = [each for each in machine.libraries if each.name == "cuda" and version(each.version) >= needed]
    if driver >= needed or any("compat" in library.path for library in bridged):
        finding = _RUNTIME.ok(f"{what} uses CUDA {cuda}, which runs on driver {machine.driver}.")
        if machine.driver_cuda and version(machine.driver_cuda) < release[:2]:
            finding.why = f"The driver itself is for CUDA {machine.driver_cuda}, so newer PTX code can still fail."
        return finding
    return _RUNTIME.finding(
        "fail" if machine.pythons and machine.origin == "live" and what.startswith("PyTorch") else "warn",
        f"{what} uses CUDA {cuda}, which needs driver {dotted(needed)} or later. This is {machine.driver}.",
        evidence=[origin, cite_driver(machine)],
        remedy=f"Upgrade the driver to {dotted(needed)} or later, or install a build for an older CUDA: {_PICK_BUILD}.",
    )


def _oldest_card(python: PythonInstall) -> Version:
    """PyTorch's own wheels for CUDA 12.8 and 12.9 leave out cards that CUDA still supports."""
    release, torch = version(python.cuda), version(python.torch)
    trimmed = (python.torch or "").endswith(("+cu128", "+cu129"))
    if release >= (13,) or (trimmed and torch >= (2, 11) and release[:2] == (12, 8)):
        return (7, 5)
    if trimmed and torch >= (2, 8):
        return (7, 0)
    return (5, 0) if release >= (12,) else ()


def _architecture(machine: Machine, python: PythonInstall) -> Iterator[Finding]:
    release = version(python.cuda)
    for gpu in machine.gpus if release else []:
        card = capability(gpu)
        first: Version = next((since for oldest, since in _FIRST_CUDA if card >= oldest), ())
        dropped = card and card < _oldest_card(python)
        if release < first or dropped:
            last = "11.8" if card < (5, 0) else "12.6"
            wanted = f"CUDA {last} or earlier" if dropped else f"CUDA {dotted(first)} or later"
            yield Check("cuda.architecture", "install.arch_unsupported").warn(
                f"This PyTorch, built for CUDA {python.cuda}, has no kernels compiled for {label(gpu)}.",
                why="The first kernel fails with `no kernel image is available`, or start-up spends minutes compiling.",
                evidence=[_origin(machine, python), cite_gpu(machine, gpu, f"compute capability {dotted(card)}")],
                remedy=f"Install a PyTorch build for {wanted}: {_PICK_BUILD}.",
            )
            return


def _conflicts(machine: Machine, python: PythonInstall) -> Iterator[Finding]:
    wheels: dict[str, list[str]] = defaultdict(list)
    for name in python.packages:
        wheels[re.sub(r"^nvidia-|-cu\d+$", "", name)].append(name)
    for names in (wheels["cudnn"], wheels["nccl"]):
        if len(names) > 1:
            wanted = [f"{name}=={python.pins[name]}" for name in names if name in python.pins] or ["torch"]
            yield _LIBRARIES.warn(
                f"{' and '.join(names)} are both installed.",
                why="They unpack into the same directory, so the one installed last has overwritten the other.",
                evidence=[Citation(source=python.path, text=f"{name} {python.packages[name]}") for name in names],
                remedy=f"Run `pip uninstall {shlex.join(names)}`, then `pip install {shlex.join(wanted)}`.",
            )
    for name, pinned in python.pins.items():
        if () < version(python.packages.get(name))[:2] < version(pinned)[:2]:
            yield _LIBRARIES.warn(
                f"{name} {python.packages[name]} is older than the {pinned} that PyTorch was built with.",
                why="PyTorch can then fail to load, with an undefined symbol or a version error.",
                evidence=[
                    _origin(machine, python),
                    Citation(source=python.path, text=f"{name} {python.packages[name]}"),
                ],
                remedy=f"Run `pip install {shlex.quote(f'{name}=={pinned}')}`.",
            )
    first_on_path = {each.name.lower(): each for each in reversed(machine.libraries) if each.place == "search_path"}
    for name, library in first_on_path.items():
        bundled = max((version(python.packages[wheel]) for wheel in wheels[name]), default=())
        found = version(library.version)
        if found[:1] == bundled[:1] and found[:2] < bundled[:2]:
            yield _LIBRARIES.warn(
                f"The library path holds lib{library.name} {library.version}, older than PyTorch's {dotted(bundled)}.",
                why="The loader can take it in place of PyTorch's own, or mix parts of the two.",
                evidence=[Citation(source=library.path, text=library.version), _origin(machine, python)],
                remedy=f"Take {dirname(library.path)} out of LD_LIBRARY_PATH and LD_PRELOAD: PyTorch has its own.",
            )


def _faulty_nccl(machine: Machine) -> Iterator[Finding]:
    for release, pattern, fault, fixed in _FAULTY_NCCL:
        cards = [gpu for gpu in machine.gpus if re.search(pattern, gpu.name or "")]
        if len(cards) >= 2 and nccl_version(machine) == release:
            yield Check("nccl.version", _LIBRARIES.cause).warn(
                f"NCCL {dotted(release)} on {listed(gpu.name for gpu in cards)} cards {fault}.",
                why=f"NCCL {fixed} does not.",
                evidence=[Citation(source="installed libraries", text=f"NCCL {dotted(release)}")],
                remedy=f"Upgrade PyTorch, or only NCCL: `pip install 'nvidia-nccl-cu12>={fixed}'`.",
            )
