"""Rules for the GPUs' links: PCIe width and errors, and NVLink."""

from collections.abc import Iterator

from stallwart.diagnose.machine.facts import cite_gpu, how_to_include, is_guest, label, listed, pci_gpus
from stallwart.diagnose.machine.gpu_health import of_gpu
from stallwart.diagnosis import Citation
from stallwart.evidence.machine import PCI_DEVICES, Gpu, Machine, PciDevice, is_wsl
from stallwart.findings import Check, Finding

_Result = Finding | bool
"""A finding, True for a pass, or False when there was nothing to judge."""
MANY_RETRIES = 100
RETRIES_AN_HOUR = 10
_WIDTH, _ERRORS = Check("pcie.width", "hardware.gpu_lost"), Check("pcie.errors", "hardware.gpu_lost")
_NVLINK = Check("nvlink", "hardware.nvlink")
_RESEAT = (
    "Power off, and reseat the card. Remove any riser cable, or try another slot. If it stays, set the slot to one "
    "PCIe generation lower in the BIOS."
)


def check_links(machine: Machine) -> Iterator[Finding]:
    cards = {card.address: card for card in pci_gpus(machine)}
    gpus = machine.gpus or [Gpu(index=index, pci_address=address) for index, address in enumerate(cards)]
    devices = {device.address: device for device in machine.pci}
    widths, errors = [], []
    for gpu in gpus:
        card = cards.get(gpu.pci_address or "") or PciDevice(address="", role="gpu")
        bridges = [devices[address] for address in card.bridges if address in devices]
        widths.append(_width(machine, gpu, card, bridges))
        errors.append(_errors(machine, gpu, [card, *bridges]))
    yield from _gather(machine, _WIDTH, widths, "Each GPU has all the PCIe lanes of its slot.", "link width")
    yield from _gather(machine, _ERRORS, errors, "The GPUs' PCIe links show no errors of note.", "error counts")
    nvlinks = [_nvlink(machine, gpu) for gpu in gpus if any(link.active for link in gpu.nvlinks or [])]
    yield from _gather(machine, _NVLINK, nvlinks, "The active NVLinks show no errors of note.", "NVLink error counts")


def _gather(machine: Machine, check: Check, results: list[_Result], passed: str, subject: str) -> Iterator[Finding]:
    yield from (result for result in results if isinstance(result, Finding))
    if unread := results.count(False):
        remedy = how_to_include(machine, PCI_DEVICES) if machine.origin == "root" and not is_wsl(machine) else None
        yield check.unknown(f"The {subject} of {unread} of the GPUs could not be read.", remedy)
    elif results and all(result is True for result in results):
        yield check.ok(passed)


def _many(machine: Machine, count: int | None) -> bool:
    """A healthy link also retries now and then, so allow for the time since boot."""
    return (count or 0) >= max(MANY_RETRIES, (machine.uptime or 0) / 3600 * RETRIES_AN_HOUR)


def _width(machine: Machine, gpu: Gpu, card: PciDevice, bridges: list[PciDevice]) -> _Result:
    lanes, most = gpu.link_width or card.link_width, gpu.max_link_width or card.max_link_width
    if not lanes or not most:
        return False
    slot = bridges[-1].max_link_width if bridges and not machine.virtual else None
    possible = min(most, slot or most)
    if lanes >= possible:
        return True
    # Boards share 16 lanes between two slots, laptops narrow the link at idle, and a guest cannot see the slot.
    by_design = lanes * 2 >= possible or "Laptop" in (gpu.name or "") or is_guest(machine)
    from_sysfs = Citation(source=f"{PCI_DEVICES}/{card.address}/current_link_width", text=str(lanes))
    finding = _WIDTH.warn(
        f"its PCIe link runs at x{lanes} of x{possible}",
        why="Unless the slot is wired or shared that way, the link failed to train on the other lanes.",
        evidence=[] if gpu.link_width else [from_sysfs],
        remedy=f"If the board's manual promises more: {_RESEAT}",
    )
    if by_design:
        finding.status, finding.cause = "info", None
    return of_gpu(machine, gpu, finding)


def _errors(machine: Machine, gpu: Gpu, path: list[PciDevice]) -> _Result:
    evidence = [
        Citation(source=f"{PCI_DEVICES}/{device.address}/aer_dev_{severity}", text=f"{count} {severity} errors")
        for device in path
        for severity, count in device.errors.items()
        if (_many(machine, count) if severity == "correctable" else count)
    ]
    if _many(machine, gpu.pcie_replays):
        evidence.append(cite_gpu(machine, gpu, f"{gpu.pcie_replays} replays"))
    if path[0].unreachable:
        evidence.insert(0, Citation(source=f"{PCI_DEVICES}/{path[0].address}/config", text="no answer from the card"))
    if not evidence:
        return gpu.pcie_replays is not None or any(device.errors for device in path)
    broken = path[0].unreachable or any(device.errors.get("fatal") for device in path)
    return _ERRORS.finding(
        "fail" if broken else "warn",
        f"The PCIe link of {label(gpu)} is unreliable: {listed(citation.text for citation in evidence)}.",
        why="Such a link slows transfers, and is how a GPU comes to fall off the bus.",
        evidence=evidence,
        remedy=_RESEAT,
    )


def _nvlink(machine: Machine, gpu: Gpu) -> _Result:
    links = gpu.nvlinks or []
    facts = [f"NVLink {link.link} has {link.errors} errors" for link in links if _many(machine, link.errors)]
    active = sum(link.active for link in links)
    # Some models leave links unused, so only a twin with more shows that one is down.
    twins = [sum(link.active for link in other.nvlinks or []) for other in machine.gpus if other.name == gpu.name]
    if active < max(twins):
        facts.append(f"only {active} NVLinks are up, against {max(twins)} on its twin")
    if not facts:
        return any(link.errors is not None for link in links)
    finding = _NVLINK.warn(
        listed(facts),
        why="Collectives over a bad link slow down or hang. The fault may be at its far end.",
        remedy="Reseat the NVLink bridge with the power off or, on a server, reboot and tell the vendor if "
        "`nvidia-smi nvlink -e` counts up again.",
    )
    return of_gpu(machine, gpu, finding)
