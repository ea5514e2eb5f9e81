"""The snapshot of a machine. Every part may be absent, and None always means "not known", never "none"."""

from typing import Literal, TypeVar

from msgspec import Struct

from stallwart.diagnosis import Citation
from stallwart.evidence.gpu import GpuIdentity, GpuSample
from stallwart.evidence.log import LogEvidence

SCHEMA = 1
KIND = "stallwart.machine"
UNLIMITED = -1
PCI_DEVICES = "/sys/bus/pci/devices"
Part = TypeVar("Part", bound=Struct)


class GpuUser(Struct, kw_only=True, omit_defaults=True):
    """A process that holds GPU memory."""

    pid: int
    memory_used: int | None = None
    name: str | None = None
    state: Literal["running", "stopped", "zombie", "orphan", "gone"] | None = None
    """`orphan` is a worker whose launcher has ended. None when the process is not visible, as from a container."""


class NvLink(Struct, kw_only=True, omit_defaults=True):
    """The state of one of a GPU's NVLinks."""

    link: int
    active: bool
    errors: int | None = None


class Gpu(GpuIdentity, kw_only=True, omit_defaults=True):
    """A GPU and its health."""

    capability: tuple[int, int] | None = None
    fault: str | None = None
    """An NVML error that is a finding in itself, such as "GPU is lost"."""
    recovery_action: int | None = None
    memory_used: int | None = None
    utilisation: int | None = None
    temperature: int | None = None
    clock_event_reasons: int | None = None
    core_offset_mhz: int | None = None
    memory_offset_mhz: int | None = None
    ecc_enabled: bool | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    """Both counts are since the driver was loaded."""
    sram_threshold_exceeded: bool | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retirement_pending: bool | None = None
    link_width: int | None = None
    max_link_width: int | None = None
    pcie_replays: int | None = None
    nvlinks: list[NvLink] | None = None
    fabric_ready: bool | None = None
    users: list[GpuUser] | None = None


class GpuPair(Struct, kw_only=True, omit_defaults=True):
    """What the driver claims of the connection between two GPUs."""

    first: int
    second: int
    claims_p2p: bool | None = None
    nvlink: bool | None = None


class PciDevice(Struct, kw_only=True, omit_defaults=True):
    """An NVIDIA device, or a bridge above one."""

    address: str
    role: Literal["gpu", "nvswitch", "bridge"]
    bridges: list[str] = []
    """The bridges above it, the root port first."""
    driver: str | None = None
    iommu_type: str | None = None
    root_port: bool | None = None
    acs_control: int | None = None
    """The ACS control word; 0 also when the bridge has no ACS."""
    link_width: int | None = None
    max_link_width: int | None = None
    errors: dict[str, int] = {}
    """AER totals by severity: correctable, nonfatal, fatal."""
    unreachable: bool = False
    """Its configuration space reads as all ones."""


class NvmlFailure(Struct, kw_only=True, omit_defaults=True):
    """Why NVML gave no answer."""

    state: Literal["absent", "hung", "failed"]
    reason: str
    code: int | None = None


class Cpu(Struct, kw_only=True, omit_defaults=True):
    """The processor, as /proc/cpuinfo describes it."""

    name: str | None = None
    vendor: str | None = None
    family: int | None = None
    model: int | None = None
    stepping: int | None = None
    microcode: int | None = None


class Bios(Struct, kw_only=True, omit_defaults=True):
    """The firmware and the board."""

    vendor: str | None = None
    version: str | None = None
    date: str | None = None
    """As DMI gives it: MM/DD/YYYY."""
    board: str | None = None


class MemoryController(Struct, kw_only=True):
    """The ECC error counts of one EDAC memory controller."""

    name: str
    corrected: int
    uncorrected: int


class NcclFile(Struct, kw_only=True, omit_defaults=True):
    """One of NCCL's configuration files."""

    path: str
    role: Literal["system", "user", "named"]
    """`named` is the file that NCCL_CONF_FILE names, and that replaces the user's."""
    lines: list[tuple[int, str]] | None = None
    """The numbered lines that mention NCCL. None when the file is missing or cannot be read."""


class Interface(Struct, kw_only=True):
    """A network interface that NCCL could choose."""

    name: str
    usable: bool
    """Up and, where addresses can be seen, with an IP address."""


class Library(Struct, kw_only=True):
    """One of NVIDIA's shared libraries."""

    name: str
    """Without `lib` and `.so`: cuda, nvidia-ml, cudnn, nccl."""
    version: str
    path: str
    place: Literal["system", "search_path"]
    """`search_path` is LD_LIBRARY_PATH or LD_PRELOAD."""


class PythonInstall(Struct, kw_only=True, omit_defaults=True):
    """A Python environment, with its PyTorch build and NVIDIA's wheels."""

    path: str
    torch: str | None = None
    cuda: str | None = None
    """The CUDA release that PyTorch was built for."""
    packages: dict[str, str] = {}
    """The versions of NVIDIA's library wheels."""
    pins: dict[str, str] = {}
    """The versions of those wheels that PyTorch asks for."""
    version: str | None = None
    """Python's own, such as 3.12."""
    others: dict[str, str] | None = None
    """The versions of the other packages that often decide whether a job works."""


class Space(Struct, kw_only=True, omit_defaults=True):
    """The size and free space of a file system."""

    path: str
    total: int
    free: int | None = None
    free_inodes: int | None = None


class BuildLock(Struct, kw_only=True, omit_defaults=True):
    """The lock file of a PyTorch extension build."""

    path: str
    age: float
    held: bool | None = None


Outcome = Literal["ok", "wrong", "hung", "error", "skipped"]
TrialKind = Literal["compute", "peer_copy", "all_reduce", "all_reduce_one_process"]
Retry = Literal["files_overridden", "environment_cleared", "p2p_off", "shm_off", "both_off", "shm_on", "through_host"]


class ActiveCheck(Struct, kw_only=True, omit_defaults=True):
    """One run of an active check."""

    kind: TrialKind
    gpus: list[int]
    outcome: Outcome
    retry: Retry | None = None
    """The change under which a failed trial was repeated."""
    settings: dict[str, str | None] = {}
    """The environment variables of that change. None stands for one that was removed."""
    detail: str | None = None
    gigabytes_per_second: float | None = None
    transports: list[str] = []
    """How the data went: P2P, SHM, NET, or `host` for a copy that the driver staged."""


class Machine(Struct, kw_only=True, omit_defaults=True):
    """The snapshot of one machine, as `doctor --save` writes it."""

    schema: int
    kind: str
    origin: Literal["live", "root", "reports"]
    """The running machine, the files under a directory, or pasted text."""
    taken_at: float | None = None
    host: str | None = None
    kernel: str | None = None
    boot_options: list[str] | None = None
    """Those that concern the IOMMU and PCI."""
    uptime: float | None = None
    virtual: bool | None = None
    container: bool | None = None
    cpu: Cpu | None = None
    bios: Bios | None = None
    memory_total: int | None = None
    memory_controllers: list[MemoryController] | None = None
    wsl_memory_setting: str | None = None

    driver: str | None = None
    """The version of the kernel module or, under WSL, of the Windows driver."""
    module_versions: dict[str, str] = {}
    """What each file says of the loaded Linux kernel module."""
    driver_cuda: str | None = None
    """The newest CUDA release that the driver supports."""
    nvml_failure: NvmlFailure | None = None
    gpus: list[Gpu] = []
    pairs: list[GpuPair] = []
    samples: list[GpuSample] = []
    pci: list[PciDevice] = []
    iommu_active: bool | None = None
    nvswitch: bool | None = None
    fabric_manager_running: bool | None = None
    system_packages: dict[str, str] | None = None
    """NVIDIA's packages in the dpkg database."""

    environment: dict[str, str] = {}
    """Only the variables that configure NCCL and CUDA."""
    nccl_files: list[NcclFile] | None = None
    interfaces: list[Interface] | None = None
    rdma_devices: list[str] | None = None
    libraries: list[Library] = []
    cuda_toolkit: str | None = None
    pythons: list[PythonInstall] = []

    shared_memory: Space | None = None
    disks: list[Space] = []
    locked_memory_limit: int | None = None
    open_files_limit: int | None = None
    build_locks: list[BuildLock] | None = None
    kernel_logs: list[LogEvidence] = []
    last_boot_lines: dict[str, int] = {}
    """For a log that spans several boots, the line at which the last one begins."""
    last_load_lines: dict[str, int] = {}
    """The line of a log at which NVIDIA's kernel module was last loaded."""
    trials: list[ActiveCheck] = []

    unread: dict[str, str] = {}
    """Why a part could not be read."""
    unfinished: dict[str, str] = {}
    """What stopped a collector before its end."""
    sources: dict[str, Citation] = {}
    """The line of pasted text that a field, or a variable of `environment`, came from."""


def fill_in(target: Part, source: Part) -> None:
    """Give `target` each field that it lacks and `source` has."""
    for name in target.__struct_fields__:
        known, offered = getattr(target, name), getattr(source, name)
        if isinstance(known, dict) and offered:
            setattr(target, name, offered | known)
        elif known is None or (known == [] and offered):
            setattr(target, name, offered)


def is_wsl(machine: Machine) -> bool:
    """Stock kernels are named for Microsoft, and most custom ones for WSL."""
    return any(mark in (machine.kernel or "").lower() for mark in ("microsoft", "wsl"))


def blank_machine(origin: Literal["live", "root", "reports"]) -> Machine:
    return Machine(schema=SCHEMA, kind=KIND, origin=origin)
