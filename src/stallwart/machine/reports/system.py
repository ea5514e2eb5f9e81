"""Reads uname, the kernel command line, lscpu, lspci, PyTorch's collect_env and NCCL's settings."""

import re

from stallwart.diagnosis import Citation
from stallwart.evidence.machine import NcclFile, PciDevice, PythonInstall
from stallwart.machine.host import boot_options, read_cpu
from stallwart.machine.nccl_files import nccl_lines, steering_variables
from stallwart.machine.reports.text import PastedText, pci_address

_DEVICE = re.compile(r"((?:[0-9a-f]{4}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]) (?:VGA|3D|PCI bridge|[A-Z][\w -]+)[^:]*[:\]]")
_ACS_BITS = ("SrcValid", "TransBlk", "ReqRedir", "CmpltRedir", "UpstreamFwd", "EgressCtrl", "DirectTrans")
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s;"']*)"""
_ASSIGNMENT = re.compile(rf"(?<![\w`])((?:TORCH_)?NCCL_\w+|CUDA_\w+)=({_VALUE})", re.ASCII)
_PROMPT = r"\s*(?:(?:\(\S+\) )?(?:\S*[$>%]|\S+#|\++) +)?"
# Error messages also hold assignments, as advice. Only a line that a shell would run counts.
_COMMAND = re.compile(
    _PROMPT + r"(?:[A-Z_][A-Z_\d]*=|(?:export|ENV|declare -x|env|-[xe]|--env) +[A-Z_][A-Z_\d]*=|"
    r"(?:sudo )?(?:\S*/)?(?:mpirun|mpiexec|horovodrun|srun|sbatch|docker|podman|apptainer|singularity) +(?:-|run|exec))"
)
_SHOWN_FILE = r"\bcat +(\S*nccl\.conf)\s*$"


def _kernel(report: PastedText) -> None:
    report.take("kernel", "-microsoft-standard", r"(?<![\d.])(\d+\.\d+\.\d[\d.]*-microsoft-standard(?:-WSL2)?)")
    report.take("kernel", re.compile(r"Linux \S+ \d"), r"(?:^\s*Linux \S+|Linux version) (\d+\.\d+\.\d+\S*) [#(]")
    report.take("kernel", "Python platform", r"Python platform: Linux-(\d\S*?)-(?:x86_64|aarch64|ppc64le)-with")
    for literal in ("BOOT_IMAGE=", "iommu="):
        for _, line in report.matches(literal, r"BOOT_IMAGE=|\broot=|ommand line:|^\s*GRUB_CMDLINE|^\s*\w*iommu="):
            report.machine.boot_options = boot_options(line.text.replace('"', " "))
            report.machine.sources["boot_options"] = line
            return


def _cpu(report: PastedText) -> None:
    for literal in ("model name", "Model name"):
        for _, line in report.matches(literal, r"^\s*[Mm]odel name\s*:.*(?:Intel|AMD|CPU|Processor)"):
            lines = report.text.split("\n")
            read_cpu("\n".join(lines[max(0, (line.line or 0) - 12) :][:50]), report.machine)
            report.machine.sources["cpu"] = line
            return


def _collect_env(report: PastedText) -> None:
    python = PythonInstall(path=report.name)
    for match, line in report.matches("PyTorch version", r"^\s*PyTorch version *: (\d\S*)"):
        python.torch, report.machine.sources["torch"] = match[1], line
    for match, line in report.matches("CUDA used to build", r"CUDA used to build PyTorch *: (\d+\.\d+)"):
        python.cuda, report.machine.sources["torch"] = match[1], line
    for match, _ in report.matches("nvidia-", r"^\s*(?:\[pip3?\] )?(nvidia-[a-z\d-]+)(?:==| +)(\d[\d.]*)\s*$"):
        python.packages[match[1]] = match[2]
    if python.torch or python.cuda or python.packages:
        report.machine.pythons = [python]
    report.take("driver", "Nvidia driver version", r"Nvidia driver version *: (\d{3}\.\d[\d.]*)")
    for match, line in report.matches("GPU models", r"configuration *: ((?:NVIDIA|GeForce|Tesla|Quadro).*\S)"):
        report.gpu(0, line).name = match[1]


def _lspci(report: PastedText) -> None:
    if "ACSCtl:" not in report.text and "NVIDIA Corporation" not in report.text:
        return
    device: PciDevice | None = None
    for position, line in enumerate(report.text.split("\n"), start=1):
        origin = Citation(source=report.name, line=position, text=line[:300])
        if header := _DEVICE.match(origin.text.strip()):
            device = _device(report, pci_address(header[1]), origin)
        elif "ACSCtl:" in line:
            if device is None or device.acs_control is not None:  # grep has dropped the device's own line
                report.machine.pci.append(device := PciDevice(address=f"BRIDGE{position}", role="bridge"))
            device.acs_control = sum(1 << bit for bit, name in enumerate(_ACS_BITS) if f"{name}+" in line)
            report.machine.sources[device.address] = origin
        elif device and (width := re.search(r"Lnk(Cap|Sta):.*Width x(\d{1,2})", origin.text)):
            setattr(device, "max_link_width" if width[1] == "Cap" else "link_width", int(width[2]) or None)
        elif device and " Express (" in line:
            device.root_port = "Root Port" in line


def _device(report: PastedText, address: str, origin: Citation) -> PciDevice:
    is_gpu = re.search(r"(?:VGA|3D) .*NVIDIA Corporation", origin.text)
    device = PciDevice(address=address, role="gpu" if is_gpu else "bridge", unreachable="(rev ff)" in origin.text)
    if is_gpu or "PCI bridge" in origin.text:
        report.machine.pci.append(device)
        report.machine.sources[address] = origin
    return device


def _settings(report: PastedText) -> None:
    if re.search(r"nccl[._-]?conf", report.name.rpartition("/")[2], re.IGNORECASE):
        _add_file(report, report.name, report.name, nccl_lines(report.text))
        return
    in_files = set()
    for match, line in report.matches("nccl.conf", _SHOWN_FILE):
        shown = []
        for number, text in enumerate(report.text.split("\n")[line.line :], start=(line.line or 0) + 1):
            if not re.match(r"#|\s*(?:export )?\w+ ?=\s*\S*\s*$", text[:1024]):
                break
            shown += [(number, kept) for _, kept in nccl_lines(text)]
            in_files.add(number)
        _add_file(report, report.name, match[1], shown)
    for line in report.lines_with(re.compile(r"NCCL_\w{1,60}=")):
        if line.line not in in_files and _COMMAND.match(line.text):
            values = {name: value.strip("\"'") for name, value in _ASSIGNMENT.findall(line.text.partition(" #")[0])}
            for name, value in steering_variables(values).items():
                report.machine.environment[name], report.machine.sources[name] = value, line


def _add_file(report: PastedText, source: str, path: str, lines: list[tuple[int, str]]) -> None:
    file = NcclFile(path=source, role="user" if path.endswith(".nccl.conf") else "system", lines=lines)
    report.machine.nccl_files = [*(report.machine.nccl_files or []), file]


READERS = (_kernel, _cpu, _collect_env, _lspci, _settings)
