"""Rules for what breaks peer-to-peer copies between GPUs: the IOMMU, ACS, and drivers that claim it falsely."""

import itertools
import re
from collections.abc import Iterator

from stallwart.diagnose.machine.facts import (
    cite,
    cite_driver,
    cite_gpu,
    gpu_count,
    how_to_include,
    is_guest,
    listed,
    pci_gpus,
    version,
)
from stallwart.diagnosis import Citation
from stallwart.evidence.machine import PCI_DEVICES, Gpu, Machine, PciDevice, is_wsl
from stallwart.findings import Check, Finding

WORKAROUND = "Until then, NCCL_P2P_DISABLE=1 gets NCCL past it, at a cost in bandwidth."
PASSTHROUGH = (
    "Add `iommu=pt` to GRUB_CMDLINE_LINUX in /etc/default/grub, run `sudo update-grub` (on Red Hat and Fedora, "
    "`sudo grubby --update-kernel=ALL --args=iommu=pt`) and reboot. Or turn off VT-d or IOMMU in the BIOS. "
    + WORKAROUND
)
_HOW_TO_TEST = "`stallwart doctor --active` tests each pair."
_TRANSLATING = ("DMA", "DMA-FQ")
_REDIRECTS = 0x04 | 0x08
_WITHOUT_PCIE_P2P = re.compile(r"GeForce RTX [345]0\d0")
_FIRST_FIXED_4090_DRIVER = (525, 105, 17)


def check_p2p(machine: Machine) -> Iterator[Finding]:
    if not is_wsl(machine) and (gpu_count(machine) >= 2 or machine.origin == "reports"):
        yield from (_driver(machine), _iommu(machine), _acs(machine))


def _may_use_pcie_p2p(machine: Machine, first: Gpu, second: Gpu) -> bool:
    """Go by the driver's claim, or else by what stock drivers claim for these cards."""
    pair = next((pair for pair in machine.pairs if {pair.first, pair.second} == {first.index, second.index}), None)
    if pair and (pair.nvlink or pair.claims_p2p is not None):
        return bool(pair.claims_p2p) and not pair.nvlink
    lacking = any(_WITHOUT_PCIE_P2P.search(gpu.name or "") for gpu in (first, second))
    return not lacking or bool(_false_claim(machine, [first, second]))


def lacks_p2p(machine: Machine) -> bool:
    """Go by the driver's claims or else by the cards: those after the RTX 30 series have no NVLink either."""
    if machine.pairs:
        return all(pair.claims_p2p is False for pair in machine.pairs)
    recent = all(re.search(r"GeForce RTX [45]0\d0", gpu.name or "") for gpu in machine.gpus)
    return len(machine.gpus) > 1 and recent and not _false_claim(machine, machine.gpus)


def _peers(machine: Machine) -> list[tuple[PciDevice, PciDevice]]:
    """Return the pairs of cards whose peer traffic would cross the PCIe bus."""
    by_address = {gpu.pci_address: gpu for gpu in machine.gpus}
    return [
        (first, second)
        for first, second in itertools.combinations(pci_gpus(machine), 2)
        if not {first.address, second.address} <= by_address.keys()
        or _may_use_pcie_p2p(machine, by_address[first.address], by_address[second.address])
    ]


def _false_claim(machine: Machine, gpus: list[Gpu]) -> list[Gpu]:
    """Return the cards for which this driver is known to claim P2P that does not work."""
    driver = version(machine.driver)
    if (545,) <= driver < (545, 80):  # later numbers are those of Windows
        return [gpu for gpu in gpus if re.search(r"GeForce|RTX [2-4]0[6-9]0", gpu.name or "")]
    if (525,) <= driver < _FIRST_FIXED_4090_DRIVER:
        return [gpu for gpu in gpus if "RTX 4090" in (gpu.name or "")]
    return []


def _driver(machine: Machine) -> Finding:
    check = Check("p2p.driver", "platform.p2p")
    number, driver = machine.driver, version(machine.driver)
    if not driver:
        return check.unknown("The driver's version is not known.", how_to_include(machine, "/proc/driver/nvidia"))
    suspects = _false_claim(machine, machine.gpus)
    pairs = [pair for pair in itertools.combinations(suspects, 2) if _may_use_pcie_p2p(machine, *pair)]
    finding = check.warn(
        f"Driver {number} claims P2P between {listed(gpu.name for gpu in suspects) or 'GeForce'} "
        "cards, and it does not work.",
        why=f"The first collective hangs with the GPUs at 100%, or copies between GPUs arrive wrong. {_HOW_TO_TEST}",
        evidence=[cite_driver(machine), *(cite_gpu(machine, gpu, gpu.pci_address or "present") for gpu in suspects)],
        remedy="Install a current driver, or 535, which is known to work (on Ubuntu, `sudo apt install "
        f"nvidia-driver-535`), and reboot. {WORKAROUND}",
    )
    if pairs:
        return finding
    finding.status = "info"
    if machine.origin == "reports" and len(machine.gpus) < 2 and (suspects or (driver[0] == 545 and not machine.gpus)):
        return finding
    consumer = [gpu for gpu in machine.gpus if _WITHOUT_PCIE_P2P.search(gpu.name or "")]
    if any(_may_use_pcie_p2p(machine, *pair) for pair in itertools.combinations(consumer, 2)):
        finding.summary = f"Driver {number} claims P2P between GeForce cards, as only faulty or patched ones do."
        finding.remedy = f"If the test fails, install a current stock driver. {WORKAROUND}"
    elif driver[0] in (520, 530) and sum("RTX 4090" in (gpu.name or "") for gpu in consumer) >= 2 and not machine.pairs:
        finding.summary = f"Early drivers falsely claimed P2P on the RTX 4090. Whether {number} does is unclear."
    else:
        return check.ok(f"Driver {number} is not known to break P2P on these cards.")
    return finding


def _iommu(machine: Machine) -> Finding:
    check = Check("p2p.iommu", "platform.p2p")
    if is_guest(machine):
        summary = f"In a virtual machine the IOMMU and ACS are the host's business, and are needed. {_HOW_TO_TEST}"
        return check.info(summary, cause=None)
    cards = pci_gpus(machine)
    if translating := [card for card in cards if card.iommu_type in _TRANSLATING]:
        return _translating(check, machine, translating)
    if cards and all(card.iommu_type == "identity" for card in cards):
        return check.ok("The IOMMU passes the GPUs' traffic through.")
    # An option can hold a list, such as `intel_iommu=on,sm_on`.
    lists = (option.partition("=") for option in machine.boot_options or [])
    options = {f"{name}={value}" for name, _, values in lists for value in values.split(",")}
    asked_off = options & {"intel_iommu=off", "amd_iommu=off", "iommu=off"}
    if machine.iommu_active is False or (asked_off and not machine.iommu_active):
        return check.ok("No IOMMU is active.")
    if options & {"iommu=pt", "iommu.passthrough=1", "iommu.passthrough=on"}:
        return check.ok("The kernel was started with the IOMMU in passthrough mode.")
    if options & {"intel_iommu=on", "amd_iommu=on"}:
        # Old kernels show the groups, but not their mode.
        seen = machine.iommu_active and _peers(machine) and not any(card.iommu_type for card in cards)
        return check.finding(
            "warn" if seen else "info",
            "The kernel was started with the IOMMU on and without `iommu=pt`, so it probably translates.",
            why=f"That can hang or corrupt copies between GPUs. {_HOW_TO_TEST}",
            evidence=[cite(machine, "boot_options", "/proc/cmdline", " ".join(machine.boot_options or []))],
            remedy=PASSTHROUGH,
        )
    return check.unknown(
        "The IOMMU's mode is not known.",
        "Linux shows it from 5.11 on, in /sys/kernel/iommu_groups/*/type. Or see `sudo dmesg | grep -i iommu`.",
    )


def _translating(check: Check, machine: Machine, cards: list[PciDevice]) -> Finding:
    evidence = [
        Citation(source=f"{PCI_DEVICES}/{card.address}/iommu_group/type", text=str(card.iommu_type)) for card in cards
    ]
    if not any(first in cards or second in cards for first, second in _peers(machine)):
        summary = "The IOMMU translates, but these GPUs do not use P2P over PCIe, so that does no harm."
        return check.info(summary, cause=None, evidence=evidence[:1])
    return check.warn(
        f"The IOMMU translates the addresses of {len(cards)} of the GPUs.",
        why=f"On bare metal, copies between GPUs can then hang or arrive as zeros. {_HOW_TO_TEST}",
        evidence=evidence,
        remedy=PASSTHROUGH,
    )


def _acs(machine: Machine) -> Finding:
    check = Check("p2p.acs", "platform.p2p")
    if is_guest(machine):
        return check.ok("ACS is no fault in a virtual machine.")
    cards, peers = pci_gpus(machine), _peers(machine)
    if len(cards) > 1 and not peers:
        return check.ok("These GPUs do not use P2P over PCIe, so ACS cannot redirect it.")
    between = {address for first, second in peers for address in set(first.bridges) ^ set(second.bridges)}
    known_topology = any(card.bridges for card in cards)
    # Traffic between two root ports crosses the root complex anyway, so redirecting it there changes nothing.
    switches = [each for each in machine.pci if each.role == "bridge" and not each.root_port]
    switches = [each for each in switches if each.address in between or not known_topology]
    if redirecting := [bridge for bridge in switches if (bridge.acs_control or 0) & _REDIRECTS]:
        commands = "; ".join(f"sudo setpci -s {bridge.address} ECAP_ACS+0x6.w=0000" for bridge in redirecting)
        return check.warn(
            f"ACS redirects peer traffic on {listed(bridge.address for bridge in redirecting)}.",
            why=f"Copies between GPUs must then go round through the CPU, which slows or hangs them. {_HOW_TO_TEST}",
            evidence=[
                cite(machine, each.address, f"{PCI_DEVICES}/{each.address}/config", f"ACSCtl {each.acs_control:#06x}")
                for each in redirecting
            ],
            remedy=f"Turn off ACS in the BIOS or, until the next boot, run `{commands}`. {WORKAROUND}",
        )
    if any(bridge.acs_control is None for bridge in switches):
        return check.unknown(
            "Whether ACS redirects peer traffic is not known: only root on the host can read it.",
            "Run `stallwart doctor` as root, or look for `ReqRedir+` in `sudo lspci -vvv | grep ACSCtl`.",
        )
    if not known_topology:
        return check.unknown("The bridges above the GPUs are not known.", how_to_include(machine, "/sys/devices"))
    return check.ok("No bridge redirects peer traffic between the GPUs.")
