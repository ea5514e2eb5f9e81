"""The parts of a fingerprint: what each is called, how much a difference in it matters, and why."""

import functools
import re
from typing import Literal, NamedTuple

from stallwart.evidence.history import Difference

MAJOR, NOTABLE = 7, 4
"""A difference of less than NOTABLE rarely explains a failure."""
Scope = Literal["machine", "program", "code", "allocation"]
"""`allocation` differs from job to job on a shared host, where a scheduler or a container hands out the parts."""


class Aspect(NamedTuple):
    """How one entry of a fingerprint is shown and weighed."""

    label: str
    """With {} for the rest of a name such as `package.numpy`."""
    weight: int
    scope: Scope
    why: str = ""


_ASPECTS = {
    "driver": Aspect("the driver", 10, "machine", "Releases differ in peer-to-peer support, firmware and bugs."),
    "clocks": Aspect("the clock offsets of GPU {}", 9, "machine", "Clocks that hold in games can fail in training."),
    "p2p": Aspect("peer-to-peer access", 9, "allocation", "Where it is claimed but broken, collectives hang."),
    "iommu": Aspect("the IOMMU", 8, "machine", "It can redirect or drop the traffic between GPUs."),
    "acs": Aspect("PCIe ACS", 8, "machine", "It redirects the traffic between GPUs."),
    "boot_options": Aspect("the IOMMU and PCI boot options", 8, "machine", "They decide whether peer-to-peer works."),
    "bios": Aspect("the BIOS", 7, "machine", "It sets voltages, memory timings, ACS and the IOMMU."),
    "microcode": Aspect("the microcode", 6, "machine"),
    "kernel": Aspect("the kernel", 6, "machine"),
    "card": Aspect("the card at {}", 7, "machine"),
    "gpus": Aspect("the GPUs", 7, "allocation", "Models differ in kernels, memory and peer-to-peer support."),
    "nvlink": Aspect("NVLink", 6, "allocation"),
    "ecc": Aspect("ECC on GPU {}", 4, "machine"),
    "cpu": Aspect("the CPU", 4, "machine"),
    "board": Aspect("the motherboard", 4, "machine"),
    "memory": Aspect("the RAM", 5, "machine"),
    "virtual": Aspect("virtualisation", 5, "machine"),
    "container": Aspect("running in a container", 4, "allocation"),
    "shared_memory": Aspect("/dev/shm", 4, "allocation"),
    "rdma": Aspect("the RDMA devices", 5, "allocation"),
    "setting": Aspect("{}", 6, "program"),
    "torch": Aspect("PyTorch", 9, "program", "It brings its own kernels, CUDA libraries and NCCL."),
    "cuda": Aspect("PyTorch's CUDA", 8, "program", "Each release needs a driver that is new enough."),
    "nccl": Aspect("NCCL", 8, "program", "Releases choose different transports between GPUs."),
    "cudnn": Aspect("cuDNN", 7, "program", "Releases choose different kernels."),
    "cublas": Aspect("cuBLAS", 5, "program"),
    "library": Aspect("the system's lib{}", 4, "program"),
    "cuda_toolkit": Aspect("the CUDA toolkit", 3, "program"),
    "python": Aspect("Python", 5, "program"),
    "package": Aspect("{}", 5, "program"),
    "script": Aspect("{}", 6, "code"),
    "commit": Aspect("the commit", 4, "code"),
    "seen": Aspect("", 0, "program"),
}
_UNKNOWN = Aspect("", 1, "allocation")
_TRANSPORT = Aspect("{}", 10, "program", "It decides how the GPUs reach each other.")
_SPECIAL = {
    r"setting\.NCCL_(?:\w+_(?:DIS|EN)ABLE|P2P_LEVEL|SOCKET_IFNAME|IB_HCA|IB_GID_INDEX|NET\w*|ALGO|PROTO)": _TRANSPORT,
    r"setting\.CUDA_LAUNCH_BLOCKING": Aspect("{}", 8, "program", "It hides races, and some freezes."),
    r"setting\.CUDA_(?:VISIBLE_DEVICES|DEVICE_ORDER)": Aspect("{}", 3, "allocation"),
    r"setting\.\w*(?:DEBUG|DUMP|_VERSION|_HOME|_ROOT|_DIR)\w*": Aspect("{}", 1, "program"),
    r"package\.(?:(?:pytorch-)?triton|flash-attn.*|xformers|deepspeed|apex|transformer-engine|bitsandbytes)": Aspect(
        "{}", 7, "program", "It has GPU kernels of its own."
    ),
    r"package\.(?:wandb|pillow|safetensors|pyarrow)": Aspect("{}", 3, "program"),
}
_VERSIONED = ("driver", "kernel", "torch", "cuda", "nccl", "cudnn", "cublas", "library", "package")


@functools.cache
def aspect_of(name: str) -> Aspect:
    group, _, rest = name.partition(".")
    special = (aspect for pattern, aspect in _SPECIAL.items() if re.fullmatch(pattern, name))
    aspect = next(special, _ASPECTS.get(group, _UNKNOWN))
    return aspect._replace(label=aspect.label.replace("{}", rest) or name)


def title_of(name: str) -> str:
    return aspect_of(name).label.removeprefix("the ")


def importance(difference: Difference) -> int:
    """Weigh a difference. A minor release counts for less, except of WSL's kernel, where one ended freezes."""
    weight, group = aspect_of(difference.name).weight, difference.name.partition(".")[0]
    sides = (difference.before or "", difference.after or "")
    if group == "kernel" and any("microsoft" in side.lower() for side in sides):
        return 9
    length = 1 if group == "driver" else 2
    series = {tuple(re.findall(r"\d+", side)[:length]) for side in sides}
    return weight - 2 if group in _VERSIONED and len(series) == 1 else weight


def describe(difference: Difference) -> str:
    """Say it as a clause: "the driver went from 535.113 to 545.23"."""
    label, group = aspect_of(difference.name).label, difference.name.partition(".")[0]
    before, after = difference.before, difference.after
    if group == "script":
        return f"{label} was edited"
    if before is None:
        return f"{label} was set to {after}" if group == "setting" else f"{label} {after} was installed"
    if after is None:
        return f"{label}={before} was unset" if group == "setting" else f"{label} {before} was removed"
    return f"{label} went from {before} to {after}"
