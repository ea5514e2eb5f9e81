"""The sections on what the job ran on: versions, topology, NCCL's settings and the machine's known traps."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

from stallwart import __version__
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.diagnose.machine import judge_machine
from stallwart.diagnose.machine.nccl_settings import resolve
from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.machine import Gpu, Machine
from stallwart.history.fingerprint import fingerprint_of
from stallwart.report.blocks import Block, Code, Listing, Section, Table
from stallwart.report.dossier import Dossier
from stallwart.report.failure import lines_of
from stallwart.terminal.text import name_ranks, shorten, size

_VERSIONS = {
    "torch": "PyTorch", "cuda": "CUDA of PyTorch", "nccl": "NCCL", "cudnn": "cuDNN", "cublas": "cuBLAS",
    "driver": "NVIDIA driver", "cuda_toolkit": "CUDA toolkit", "python": "Python", "kernel": "Kernel", "gpus": "GPUs",
    "cpu": "CPU", "microcode": "Microcode", "memory": "Memory", "board": "Board", "bios": "BIOS",
    "virtual": "Virtual machine", "container": "Container", "shared_memory": "Shared memory",
}  # fmt: skip
_BUS = {"iommu": "IOMMU", "acs": "ACS", "boot_options": "Boot options", "rdma": "RDMA devices"}
_NCCL_CHOICE = re.compile(r"NCCL version .*|NCCL INFO (?:Bootstrap|NET/|Using network|\w+ set (?:by|to)).*| via .*")
_NO_SNAPSHOT = "No snapshot of the machine was taken for this run. `stallwart doctor --save FILE` takes one."


def label_of(name: str) -> str:
    """Word a name of the history's fingerprint."""
    return (_VERSIONS | _BUS).get(name) or re.sub(r"^(?:package|setting)\.", "", name).replace("library.", "system lib")


def _facts(dossier: Dossier) -> dict[str, str]:
    machine = dossier.machine
    return (dossier.run.fingerprint if dossier.run else {}) | (fingerprint_of(machine) if machine else {})


def installed(dossier: Dossier) -> dict[str, str]:
    """Return the versions of libraries and packages, by their names in the fingerprint."""
    return {name: text for name, text in _facts(dossier).items() if name.startswith(("library.", "package."))}


def versions(dossier: Dossier) -> Section:
    facts = _facts(dossier)
    names = [name for name in _VERSIONS if name in facts] + sorted(installed(dossier))
    rows = [(label_of(name), facts[name]) for name in names] + [("Stallwart (of this report)", __version__)]
    return Section("Versions", [Table((), rows), *([] if names else [_NO_SNAPSHOT])])


def topology(dossier: Dossier) -> Section:
    machine, job, facts = dossier.machine, dossier.evidence.job, _facts(dossier)
    blocks = list(_hosts(dossier))
    if gpus := (machine and machine.gpus) or (job and job.gpus):
        head = ("GPU", "Model", "Memory", "PCI address", "PCIe lanes", "Ranks", "UUID")
        blocks.append(Table(head, [_gpu_row(gpu, dossier) for gpu in gpus]))
    else:
        blocks.append("No GPU was seen." if machine else _NO_SNAPSHOT)
    if machine and len(machine.gpus) > 1:
        blocks.append(Listing(list(_matrix(machine)), "Links between the GPUs; * marks a pair that claims P2P"))
    rows = [(label, facts[name]) for name, label in _BUS.items() if name in facts]
    if machine and machine.interfaces:
        rows.append(("Usable interfaces", " ".join(each.name for each in machine.interfaces if each.usable)))
    return Section("Topology", [*blocks, *([Table((), rows)] if rows else [])], folded=True)


def _hosts(dossier: Dossier) -> Iterator[Block]:
    ranks = dossier.ranks_by_host
    cards: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for timeline in dossier.timelines:
        cards[timeline.host] |= {card.index: card.name or "GPU" for card in timeline.gpus}
    if len(ranks) > 1:
        culprit = dossier.main and dossier.main.incident.culprit
        rows = []
        for host in sorted(ranks, key=lambda host: (not culprit or host != culprit.host, sorted(ranks[host]))):
            models = ", ".join(f"{n} x {name}" for name, n in collections.Counter(cards[host].values()).items())
            rows.append((host, _numbers(ranks[host]), models))
        yield Table(("Host", "Ranks", "GPUs"), rows)
        if dossier.machine and dossier.machine.host:
            yield f"The rest, like the versions, is of {dossier.machine.host}."


def _gpu_row(gpu: GpuIdentity, dossier: Dossier) -> list[str]:
    job, host = dossier.evidence.job, dossier.machine and dossier.machine.host
    owner = job if dossier.evidence.machine else dossier.run
    names = {host, owner.host if owner else None}  # Slurm's name for a node need not be its host name
    cards = [card for each in dossier.timelines if each.host in names for card in each.gpus if card.index == gpu.index]
    ranks = [rank for card in cards for rank in card.ranks or []]
    if job and not cards:
        ranks = [each.rank for each in job.look.processes if each.rank is not None and gpu.index in each.gpus]
    lanes = f"{gpu.link_width} of {gpu.max_link_width or '?'}" if isinstance(gpu, Gpu) and gpu.link_width else ""
    memory = size(gpu.memory_total) if gpu.memory_total else ""
    address, uuid = Code(gpu.pci_address or ""), Code(gpu.uuid or "")
    return [str(gpu.index), gpu.name or "", memory, address, lanes, _numbers(ranks), uuid]


def _numbers(ranks: Iterable[int]) -> str:
    return shorten(name_ranks(ranks).partition(" ")[2], 60)


def _matrix(machine: Machine) -> Iterator[str]:
    pairs = {frozenset((pair.first, pair.second)): pair for pair in machine.pairs}
    bridges = {device.address: device.bridges for device in machine.pci}

    def link(first: Gpu, second: Gpu) -> str:
        pair = pairs.get(frozenset((first.index, second.index)))
        above = [bridges.get(gpu.pci_address or "") for gpu in (first, second)]
        path = "?" if not (above[0] and above[1]) else "switch" if above[0][0] == above[1][0] else "CPU"
        return ("NVLink" if pair and pair.nvlink else path) + ("*" if pair and pair.claims_p2p else "")

    yield "GPU " + "".join(f"{gpu.index:<9}" for gpu in machine.gpus).rstrip()
    for row in machine.gpus:
        cells = ("-" if row is column else link(row, column) for column in machine.gpus)
        yield f"{row.index:<4}" + "".join(f"{cell:<9}" for cell in cells).rstrip()


def nccl_settings(dossier: Dossier) -> Section:
    machine = dossier.machine
    blocks: list[Block] = [_NO_SNAPSHOT]
    if machine:
        settings = resolve(machine)[0]
        rows = [(Code(f"{each.name}={each.value}"), each.place) for each in settings.effective.values()]
        rows += [(Code(f"{each.name}={each.value}"), f"{each.place}, but overridden") for each in settings.hidden]
        others = {name: value for name, value in machine.environment.items() if name not in settings.effective}
        rows += [(Code(f"{name}={value}"), "the environment") for name, value in sorted(others.items())]
        blocks = [Table(("Setting", "From"), rows)] if rows else ["No variable of NCCL or CUDA was set."]
        if machine.nccl_files is None:
            blocks.append("The nccl.conf files were not read.")
        elif not any(file.lines for file in machine.nccl_files):
            blocks.append("No nccl.conf sets anything.")
    lines = (line for line in lines_of(dossier.main.output if dossier.main else "") if "NCCL " in line)
    # One line of each kind, such as one for each transport.
    kinds = {found[0]: line for line in reversed(list(lines)) if (found := _NCCL_CHOICE.search(line))}
    if kinds:
        blocks.append(Listing(list(itertools.islice(reversed(kinds.values()), 30)), "What NCCL said of its choices"))
    return Section("NCCL and CUDA settings", blocks, folded=not (machine and resolve(machine)[0].effective))


def traps(dossier: Dossier) -> Section | None:
    findings = judge_machine(dossier.machine, built_in_knowledge()) if dossier.machine else []
    rows = [(each.status, each.summary, each.remedy or "") for each in findings if each.status in ("fail", "warn")]
    blocks: list[Block] = ["These need not be the cause.", Table(("Status", "Finding", "Remedy"), rows)]
    return Section("Warnings about the machine", blocks, folded=True) if rows else None
