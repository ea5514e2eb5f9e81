"""Rules for the network devices that NCCL would choose."""

from stallwart.diagnose.machine.facts import how_to_include, listed, ok, unknown
from stallwart.diagnose.machine.nccl_settings import Setting, Settings
from stallwart.diagnosis import Citation
from stallwart.evidence.machine import Machine
from stallwart.findings import Finding

_DEFAULT_ORDER = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
HOST_ONLY = ("docker", "br-", "virbr", "veth", "vmnet", "vboxnet", "lxcbr", "lxdbr", "cni", "podman", "lo")


def matching(names: list[str], choice: str) -> list[str]:
    """Apply a list as NCCL does: of prefixes, or of whole names after `=`, and of those to avoid after `^`."""
    avoid, choice = choice.startswith("^"), choice.removeprefix("^")
    exact, choice = choice.startswith("="), choice.removeprefix("=")
    wanted = [entry.partition(":")[0] for entry in choice.split(",") if entry]

    def named(name: str) -> bool:
        return not wanted or (name in wanted if exact else name.startswith(tuple(wanted)))

    return [name for name in names if named(name) != avoid]


def chosen_interface(machine: Machine, settings: Settings) -> str | None:
    """Return the one that NCCL would start on."""
    setting = _interface_setting(settings)
    choices = (setting.value,) if setting else _DEFAULT_ORDER
    return next((names[0] for choice in choices if (names := matching(_usable(machine), choice))), None)


def _interface_setting(settings: Settings) -> Setting | None:
    setting = settings.effective.get("NCCL_SOCKET_IFNAME")
    return setting if setting and len(setting.value) > 1 else None  # NCCL ignores a shorter value


def _usable(machine: Machine) -> list[str]:
    return [interface.name for interface in machine.interfaces or [] if interface.usable]


def check_interface(machine: Machine, settings: Settings) -> Finding:
    setting = _interface_setting(settings)
    if machine.interfaces is None:
        if setting and all(name.startswith(HOST_ONLY) for name in setting.value.removeprefix("=").split(",")):
            return _unreachable(setting.value, setting, [])
        remedy = how_to_include(machine, "/sys/class/net")
        return unknown("nccl.interface", "The network interfaces are not known.", remedy)
    usable, chosen = _usable(machine), chosen_interface(machine, settings)
    outward = [name for name in usable if not name.startswith(HOST_ONLY)]
    if chosen is None:
        return _no_interface(setting, outward or usable)
    if outward and chosen not in outward:
        return _unreachable(chosen, setting, outward)
    return ok("nccl.interface", f"NCCL would use {chosen}" + (f", as {setting.place} asks." if setting else "."))


def _choose(setting: Setting | None, candidates: list[str]) -> str:
    name = candidates[0] if candidates else "NAME"
    return f"Set NCCL_SOCKET_IFNAME={name}{f' in {setting.place}' if setting else ''}. `ip -br address` lists them."


def _unreachable(chosen: str, setting: Setting | None, outward: list[str]) -> Finding:
    return Finding(
        check="nccl.interface",
        status="info",
        cause="config.network_interface",
        summary=f"NCCL would use {chosen}, which other machines cannot reach.",
        why="That works on one machine, and hangs or fails a job that spans several.",
        evidence=[setting.origin if setting else Citation(source="interfaces", text=f"{chosen} comes first")],
        remedy=_choose(setting, outward),
    )


def _no_interface(setting: Setting | None, usable: list[str]) -> Finding:
    asked = f"that matches NCCL_SOCKET_IFNAME={setting.value} " if setting else ""
    present = Citation(source="interfaces", text=f"up: {listed(usable) or 'none'}")
    return Finding(
        check="nccl.interface",
        status="warn",
        cause="config.network_interface",
        summary=f"No network interface {asked}is up.",
        why="NCCL needs one to start, even on a single machine.",
        evidence=[setting.origin, present] if setting else [present],
        remedy=_choose(setting, usable) if usable else "Run `sudo ip link set lo up`, or give the container a network.",
    )


def check_rdma(machine: Machine, settings: Settings) -> Finding | None:
    disabled, adapters = settings.switched_on("NCCL_IB_DISABLE"), settings.effective.get("NCCL_IB_HCA")
    if disabled and (settings.value("NCCL_NET") or "").upper() == "IB":
        return Finding(
            check="nccl.network",
            status="warn",
            cause="config.nccl",
            summary="NCCL_NET=IB demands the transport that NCCL_IB_DISABLE=1 turns off.",
            why="NCCL finds no network and fails to start.",
            evidence=[settings.effective["NCCL_NET"].origin, disabled.origin],
            remedy=f"Remove NCCL_NET from {settings.effective['NCCL_NET'].place}, or NCCL_IB_DISABLE from "
            f"{disabled.place}.",
        )
    present = machine.rdma_devices or []
    culprit = disabled or (adapters if adapters and not matching(present, adapters.value) else None)
    if not present or culprit is None:
        return None
    return Finding(
        check="nccl.network",
        status="info" if disabled else "warn",
        cause="config.nccl",
        summary=f"{culprit.name}={culprit.value} leaves the RDMA adapters unused: {listed(present)}.",
        why="Traffic between machines falls back to sockets, which are far slower.",
        evidence=[culprit.origin],
        remedy=f"To use them, remove {culprit.name} from {culprit.place}.",
    )
