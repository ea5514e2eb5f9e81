"""Reads nvidia-smi: its table, -L, -q, dmon and topo."""

import re

from stallwart.diagnosis import Citation
from stallwart.evidence.gpu import GpuSample
from stallwart.evidence.machine import Gpu, GpuPair
from stallwart.machine.reports.text import PastedText, number, pci_address

_ADDRESS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d"
_FIRST_ROW = rf"\| +(\d{{1,2}})  (\S[^|]*?) +(?:On|Off|N/A|TCC|WDDM|MCDM) *\| *({_ADDRESS}) +\S+ *\| *(\S+)"
_SECOND_ROW = re.compile(r"\| *\S+ +(\S+) +\S+ +(\S+) */ *\S+ *\| *(\d+)MiB */ *(\d+)MiB *\| *(\S+)")
_REASONS = {
    "SW Power Cap": 0x4,
    "HW Slowdown": 0x8,
    "SW Thermal Slowdown": 0x20,
    "HW Thermal Slowdown": 0x40,
    "HW Power Brake Slowdown": 0x80,
}
_QUERY_MARKS = (
    "NVSMI LOG",
    "Product Name",
    "Remapping Failure",
    "Remapped Rows",
    "Pending Page Blacklist",
    " Fabric\n",
    "Slowdown  ",
    "Replays Since",
    "ECC Errors",
    "Link Width",
)
_RECOVERY_ACTIONS = {"None": 0, "Reset": 1, "Reboot": 2, "Drain P2P": 3, "Drain and Reset": 4}
_MOST_GPUS = 64


def _driver(report: PastedText) -> None:
    report.take("driver", "Driver Version", r"Driver Version *: +(\d{3}\.\d[\d.]*)")
    report.take("driver", "NVRM version", r"Kernel Module +(?:for \S+ +)?(\d{3}\.\d[\d.]*)")
    report.take("driver_cuda", "CUDA Version", r"(?:Driver Version.*|^)CUDA Version *: +(\d+\.\d+)")


def _table(report: PastedText) -> None:
    rows = list(report.matches(re.compile(r"\| +0000[\dA-F:]{8}"), _FIRST_ROW))
    lines = report.text.split("\n") if rows else []
    for match, line in rows:
        gpu = report.gpu(int(match[1]), line)
        gpu.name, gpu.pci_address = match[2], pci_address(match[3])
        gpu.ecc_uncorrected = number(match[4])
        if second := _SECOND_ROW.search("".join(lines[line.line or 0 :][:1])[:300]):
            gpu.temperature, gpu.utilisation = number(second[1]), number(second[5])
            gpu.memory_used, gpu.memory_total = ((number(second[group]) or 0) << 20 for group in (3, 4))
            if "ERR!" in (second[1], second[2]):
                gpu.fault = "nvidia-smi cannot read its sensors (ERR!)"


def _listing(report: PastedText) -> None:
    """`nvidia-smi -L`, which collect_env repeats, and the list that nccl-tests begins with."""
    maker = r"(?:NVIDIA|GeForce|Tesla|Quadro|TITAN|RTX|[AHV]\d\d)[\w .-]*?"
    listed = report.matches(
        re.compile(r"GPU \d\d?: [A-Z]"), rf"(?:^\s*|configuration: )GPU (\d{{1,2}}): ({maker})(?: \(UUID: (\S+)\))?\s*$"
    )
    tested = report.matches(" Pid ", rf"^#? +Rank +\d+ .* device +(\d{{1,2}}) \[\S+\] ({maker})\s*()$")
    for match, line in (*listed, *tested):
        gpu = report.gpu(int(match[1]), line)
        gpu.name, gpu.uuid = match[2], match[3] or gpu.uuid


def _query(report: PastedText) -> None:
    if not any(mark in report.text for mark in _QUERY_MARKS):
        return
    sections: list[tuple[Citation, dict[str, str]]] = []
    headings: list[tuple[int, str]] = []
    for position, line in enumerate(report.text.split("\n"), start=1):
        name, colon, value = (part.strip() for part in line[:200].partition(" : "))
        depth = len(line) - len(line.lstrip())
        starts = re.fullmatch(f"GPU {_ADDRESS}", name)
        headings = [heading for heading in headings if heading[0] < depth]
        if starts or (colon and not sections and "NVSMI LOG" not in report.text):
            sections.append((Citation(source=report.name, line=position, text=name), {}))
        if colon and sections:
            sections[-1][1].setdefault("/".join([*(text for _, text in headings), name]), value)
        elif name and not starts:
            headings = [*headings[-6:], (depth, name)]
    headed = [section for section in sections if section[0].text.startswith("GPU 0")] or sections
    for index, (origin, fields) in enumerate(headed[:_MOST_GPUS]):
        gpu = report.gpu(index, origin)
        if re.fullmatch(f"GPU {_ADDRESS}", origin.text):
            gpu.pci_address = pci_address(origin.text[4:])
        _describe(gpu, fields)


def _describe(gpu: Gpu, fields: dict[str, str]) -> None:
    def field(ending: str) -> str | None:
        return next((value for path, value in fields.items() if f"/{path}".endswith(f"/{ending}")), None)

    def flag(ending: str) -> bool | None:
        return {"Yes": True, "No": False}.get(field(ending) or "")

    def total(pattern: str) -> int | None:
        counts = [number(value) for path, value in fields.items() if re.search(pattern, path)]
        return sum(filter(None, counts)) if set(counts) - {None} else None

    gpu.name, gpu.uuid = field("Product Name") or gpu.name, field("GPU UUID") or gpu.uuid
    gpu.link_width, gpu.max_link_width = number(field("Link Width/Current")), number(field("Link Width/Max"))
    gpu.pcie_replays, gpu.temperature = number(field("Replays Since Reset")), number(field("GPU Current Temp"))
    gpu.ecc_corrected = total(r"Volatile/(?:\w+ Correctable|Single Bit/Total)")
    gpu.ecc_uncorrected = total(r"Volatile/(?:\w+ Uncorrectable|Double Bit/Total)")
    gpu.sram_threshold_exceeded = flag("SRAM Threshold Exceeded")
    gpu.remap_pending, gpu.remap_failed = flag("Remapped Rows/Pending"), flag("Remapping Failure Occurred")
    gpu.retirement_pending = flag("Pending Page Blacklist")
    gpu.recovery_action = _RECOVERY_ACTIONS.get(field("GPU Recovery Action") or "")
    gpu.fabric_ready = {"Completed": True, "In Progress": False, "Not Started": False}.get(field("Fabric/State") or "")
    states = {path.rpartition("/")[2]: value for path, value in fields.items() if value.endswith("Active")}
    if states:
        gpu.clock_event_reasons = sum(bit for name, bit in _REASONS.items() if states.get(name) == "Active")
    gpu.fault = next((value for value in fields.values() if value in ("GPU is lost", "GPU requires reset")), gpu.fault)


def _dmon(report: PastedText) -> None:
    for _, header in report.matches(" gpu ", r"^\s*#.*\bgpu +(?:pwr|sm|gtemp)\b"):
        columns = header.text.replace("#", " ").split()
        for position, line in enumerate(report.text.split("\n")[header.line :]):
            cells = dict(zip(columns, line.split(), strict=False))
            if len(line.split()) == len(columns) and (index := number(cells["gpu"])) is not None:
                sample = GpuSample(
                    index=index,
                    time=position,
                    utilisation=number(cells.get("sm")),
                    memory_utilisation=number(cells.get("mem")),
                    power_watts=number(cells.get("pwr")),
                    temperature=number(cells.get("gtemp") or cells.get("temp")),
                )
                report.machine.samples.append(sample)
        report.machine.sources["samples"] = header
        return


def _topology(report: PastedText) -> None:
    pairs: dict[tuple[int, int], GpuPair] = {}
    for match, line in report.matches(
        re.compile(r"GPU\d\d?[ \t]"), r"^\s*GPU(\d{1,2})((?:\s+(?:X|NV\d+|[A-Z]{2,4})\b)+)"
    ):
        row, cells = int(match[1]), match[2].split()
        if cells[row : row + 1] != ["X"]:
            continue
        report.gpu(row, line)
        for column, cell in enumerate(cells[:row]):  # beyond the diagonal come network cards too
            report.gpu(column, line)
            pair = pairs.setdefault((column, row), GpuPair(first=column, second=row))
            if cell in ("OK", "CNS", "GNS", "TNS", "NS"):
                pair.claims_p2p = cell == "OK" or pair.claims_p2p is True
            else:
                pair.nvlink = cell.startswith("NV")
    report.machine.pairs = list(pairs.values())


READERS = (_driver, _table, _listing, _query, _dmon, _topology)
