"""Rules for the driver: whether it answers, and whether it suits its libraries, the cards and Fabric Manager."""

from collections.abc import Iterator

from stallwart.diagnose.machine.facts import capability, cite_driver, cite_gpu, how_to_include, label, listed, version
from stallwart.diagnosis import Citation
from stallwart.evidence.machine import PCI_DEVICES, Machine, NvmlFailure, is_wsl
from stallwart.findings import Check, Finding
from stallwart.util.text import count

_VERSION_MISMATCH, _NO_POWER, _GPU_LOST = 18, 8, 15
_NO_FAULT_OF_THE_DRIVER = (None, 3, 4, 13)  # our child failed; not supported; no permission; no such function
_FIRST_BRANCH = (((10, 0), 570), ((8, 9), 520), ((8, 0), 450), ((7, 5), 410))
_RELOAD = (
    "Reboot, which loads the installed kernel module. If the versions still differ, reinstall the driver from one "
    "source only: the distribution's packages or NVIDIA's installer."
)


def check_driver(machine: Machine) -> Iterator[Finding]:
    yield _state(machine)
    if not is_wsl(machine):
        yield from filter(None, (_libraries(machine), _architecture(machine), _undriven(machine), _fabric(machine)))


def _state(machine: Machine) -> Finding:
    check = Check("driver.state", "platform.driver_bug")
    failure = machine.nvml_failure
    if failure and failure.state != "absent":
        return _failed(check, machine, failure)
    if machine.gpus and not failure:
        names = listed(gpu.name or "unnamed" for gpu in machine.gpus)
        found = count(len(machine.gpus), "GPU")
        return check.ok(f"Driver {machine.driver or '(unknown)'} has {found}: {names}.")
    if failure and machine.container and machine.module_versions:
        return check.warn(
            f"The host runs driver {machine.driver}, but this container has no access to it.",
            cause="platform.container",
            evidence=[Citation(source="NVML", text=failure.reason), cite_driver(machine)],
            remedy="Start the container with `docker run --gpus all` (Apptainer: `--nv`). That needs the NVIDIA "
            "Container Toolkit on the host.",
        )
    if any(device.role == "gpu" for device in machine.pci) or machine.driver or machine.origin != "live":
        summary = failure.reason if failure else "No GPU is listed by an NVIDIA driver."
        remedy = "Install the driver's tools, so that `nvidia-smi` works." if failure else None
        return check.unknown(summary, remedy or how_to_include(machine, "/proc/driver/nvidia"))
    remedy = "Install NVIDIA's Windows driver, in Windows." if is_wsl(machine) else None
    return check.unknown("No NVIDIA GPU or driver was found, so no GPU was checked.", remedy)


def _failed(check: Check, machine: Machine, failure: NvmlFailure) -> Finding:
    if failure.state == "failed" and failure.code in _NO_FAULT_OF_THE_DRIVER:
        remedy = "See whether `nvidia-smi` works for this user, who must be allowed to open /dev/nvidia*."
        return check.unknown(f"{failure.reason}.", remedy)
    finding = check.fail(
        f"The driver does not work. {failure.reason}.",
        evidence=[Citation(source="NVML", text=failure.reason)],
        remedy="Look for Xid lines in `sudo dmesg`, then reboot.",
    )
    if failure.state == "hung":
        finding.status, finding.summary = "warn", f"{failure.reason}."
        finding.why = "A wedged driver or a lost GPU does this, and so can waking many GPUs without persistence mode."
        finding.remedy = f"If `nvidia-smi` is merely slow, run `sudo nvidia-smi -pm 1`. If it hangs: {finding.remedy}"
    elif failure.code == _VERSION_MISMATCH:
        finding.cause, finding.remedy = "install.driver_mismatch", _RELOAD
    elif failure.code in (_GPU_LOST, _NO_POWER):
        finding.cause = "hardware.gpu_lost" if failure.code == _GPU_LOST else "hardware.thermal_power"
        finding.remedy = "Power the machine off, reseat the card and its power cables, and start it again."
    elif is_wsl(machine):
        finding.cause, finding.remedy = "platform.wsl", "Update the Windows driver, then run `wsl --shutdown`."
    elif machine.container:
        finding.cause = "platform.container"
        finding.remedy = "Restart the container. If `nvidia-smi` fails on the host too, reboot the host."
    return finding


def _libraries(machine: Machine) -> Finding | None:
    check = Check("driver.libraries", "install.driver_mismatch")
    if not machine.module_versions:
        return None
    modules = [Citation(source=path, text=f"kernel module {text}") for path, text in machine.module_versions.items()]
    loaded = {version(text) for text in machine.module_versions.values()}
    libraries = [each for each in machine.libraries if each.name in ("cuda", "nvidia-ml") and each.place == "system"]
    matched = {library.name for library in libraries if version(library.version) in loaded}
    others = [library for library in libraries if library.name not in matched and "compat" not in library.path]
    if len(loaded) == 1 and not others:
        if not libraries and (machine.origin != "live" or machine.nvml_failure):
            remedy = how_to_include(machine, "/usr/lib/*/libcuda.so.*")
            return check.unknown("The driver's libraries were not found.", remedy)
        return check.ok("The driver's libraries match its kernel module.")
    versions = listed([*machine.module_versions.values(), *(library.version for library in others)])
    # NVML would have refused to start on a library of another version, so then the loader uses other files.
    works = machine.origin == "live" and not machine.nvml_failure and all(each.name != "cuda" for each in others)
    return check.finding(
        "info" if works else "warn",
        f"The driver's kernel module and libraries differ in version: {versions}.",
        why="CUDA does not start in that state. It usually follows a driver update without a reboot.",
        evidence=[*modules, *(Citation(source=library.path, text=library.version) for library in others)],
        remedy=_RELOAD,
    )


def _architecture(machine: Machine) -> Finding | None:
    driver = version(machine.driver)
    for gpu in machine.gpus if driver else []:
        first = next((branch for since, branch in _FIRST_BRANCH if capability(gpu) >= since), 0)
        if driver[0] < first:
            return Check("driver.architecture", "install.driver_mismatch").warn(
                f"Driver {machine.driver} is older than {label(gpu)}, which needs {first} or later.",
                evidence=[cite_driver(machine), cite_gpu(machine, gpu, f"needs driver {first}")],
                remedy="Install a current driver (on Ubuntu, `sudo ubuntu-drivers install`) and reboot.",
            )
    return None


def _undriven(machine: Machine) -> Finding | None:
    cards = [device for device in machine.pci if device.role == "gpu"]
    driven = {gpu.pci_address for gpu in machine.gpus}
    idle = [card for card in cards if card.address not in driven and card.driver in (None, "nouveau")]
    if not idle or machine.origin == "reports" or (machine.nvml_failure and machine.nvml_failure.state != "absent"):
        return None
    # An archive may have dropped the links that name each card's driver.
    certain = not machine.gpus and (machine.origin == "live" or any(device.driver for device in idle))
    return Check("driver.binding", "install.driver_mismatch").finding(
        "warn" if certain else "info",
        f"NVIDIA's driver does not run the card at {listed(device.address for device in idle)}.",
        why="The driver may be missing, not built for this kernel, refused by Secure Boot, or too old or too new for "
        "the card. RTX 50 and other Blackwell cards need its open kernel module.",
        evidence=[
            Citation(source=f"{PCI_DEVICES}/{device.address}/driver", text=device.driver or "none") for device in idle
        ],
        remedy="`sudo modprobe nvidia; sudo dmesg | tail` gives the reason. On Ubuntu, `sudo ubuntu-drivers install` "
        "picks a driver that suits the card.",
    )


def _fabric(machine: Machine) -> Finding | None:
    check = Check("fabric_manager", "platform.fabric_manager")
    ready = {gpu.fabric_ready for gpu in machine.gpus} - {None}
    if not machine.nvswitch and not ready:
        return None
    if ready == {True} or (machine.fabric_manager_running and not ready):
        return check.ok("Fabric Manager is running.")
    packages = {name: text for name, text in (machine.system_packages or {}).items() if "fabricmanager" in name}
    installed = [text for name, text in packages.items() if "-dev" not in name and not machine.container]
    if machine.driver and installed and version(machine.driver) not in map(version, installed):
        problem = f"Fabric Manager {installed[0]} does not match driver {machine.driver}"
        source = "/var/lib/dpkg/status"
    elif ready:
        problem, source = "The GPUs have not joined the NVSwitch fabric", "NVML"
    elif machine.fabric_manager_running is False:
        problem, source = "This machine has NVSwitches, but Fabric Manager is not running", "/proc"
    else:
        remedy = "On the host, run `systemctl status nvidia-fabricmanager`."
        return check.unknown("This machine has NVSwitches. Whether Fabric Manager runs is not known.", remedy)
    return check.finding(
        "fail" if machine.nvswitch else "warn",
        f"{problem}.",
        why="Until it runs, CUDA fails with error 802, `system not yet initialized`.",
        evidence=[Citation(source=source, text=problem)],
        remedy=f"Install the nvidia-fabricmanager package of exactly the driver's version ({machine.driver}), then run "
        "`sudo systemctl enable --now nvidia-fabricmanager`.",
    )
