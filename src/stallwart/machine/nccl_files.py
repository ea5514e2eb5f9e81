"""Collects what configures NCCL: the environment, its files, and the network devices that it chooses among."""

import os
import re
import socket
from collections.abc import Mapping

from stallwart.diagnosis import Citation
from stallwart.evidence.machine import Interface, Machine, NcclFile
from stallwart.machine.files import Files

SYSTEM_FILE = "/etc/nccl.conf"
_LOGIN_FILE = "/etc/environment"
_MOST_LINES, _LONGEST = 500, 1024
_RELEVANT = re.compile(r"(?:TORCH_)?NCCL_\w+|CUDA_(?:VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING)", re.ASCII)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(?:_|API)KEY|://[^/\s]*@", re.IGNORECASE)


def steering_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Keep the variables that configure NCCL and CUDA, and none that looks like a secret."""
    return {
        name: value[:_LONGEST]
        for name, value in environment.items()
        if _RELEVANT.fullmatch(name) and not _SECRET.search(f"{name}={value}")
    }


def nccl_lines(text: str) -> list[tuple[int, str]]:
    """Keep the lines about NCCL exactly as they are, since NCCL trims nothing but the line feed."""
    numbered = enumerate(text.split("\n"), start=1)
    about_nccl = ((number, line[:_LONGEST]) for number, line in numbered if "NCCL_" in line.upper())
    kept = [(number, line) for number, line in about_nccl if line.lstrip()[0] != "#" and not _SECRET.search(line)]
    return kept[:_MOST_LINES]


def live_homes(environment: Mapping[str, str]) -> list[str]:
    """Return the home directory by the password database, as NCCL up to 2.29 finds it, and then by $HOME."""
    import pwd  # explain uses this module too, also where there is no such database

    try:
        homes = [pwd.getpwuid(os.getuid()).pw_dir]
    except KeyError:
        homes = []
    return list(dict.fromkeys(home.rstrip("/") for home in (*homes, environment.get("HOME")) if home))


def described_homes(files: Files) -> list[str]:
    """Return the users' home directories. One outside /home, such as root's, counts only when it holds settings."""
    accounts = re.findall(r"^(?:[^:\n]*:){5}(/[^:\n]+):", files.text("/etc/passwd") or "", re.MULTILINE)
    others = [home for home in ("/root", *accounts[:_MOST_LINES]) if files.exists(f"{home}/.nccl.conf")]
    return list(dict.fromkeys(files.glob("/home/*") + others))


def read_login_environment(files: Files, machine: Machine) -> None:
    for number, line in enumerate((files.text(_LOGIN_FILE) or "").split("\n"), start=1):
        name, equals, value = line.strip().removeprefix("export ").partition("=")
        if equals and (kept := steering_variables({name: value.partition("#")[0].strip().strip("\"'")})):
            machine.environment |= kept
            machine.sources[name] = Citation(source=_LOGIN_FILE, line=number, text=f"{name}={kept[name]}")


def read_nccl_files(files: Files, machine: Machine, homes: list[str]) -> None:
    def lines(path: str) -> list[tuple[int, str]] | None:
        text = files.text(path)
        status = files.status(path) if text is None else None
        if status and status.st_size == 0:  # /dev/null is a fair way to name no settings
            return []
        if status:
            machine.unread["nccl_files"] = f"{path} cannot be read"
        return None if text is None else nccl_lines(text)

    found = [NcclFile(path=f"{home}/.nccl.conf", role="user", lines=lines(f"{home}/.nccl.conf")) for home in homes]
    if named := machine.environment.get("NCCL_CONF_FILE"):
        found.append(NcclFile(path=named, role="named", lines=lines(os.path.abspath(named))))
    if files.exists("/etc") or machine.kernel or any(file.lines for file in found):
        machine.nccl_files = [*found, NcclFile(path=SYSTEM_FILE, role="system", lines=lines(SYSTEM_FILE))]


def read_network(files: Files, machine: Machine) -> None:
    if machine.origin == "live":
        interfaces = _live_interfaces()
    else:
        names = sorted(
            files.names("/sys/class/net"), key=lambda name: files.number(f"/sys/class/net/{name}/ifindex") or 0
        )
        states = {name: files.line(f"/sys/class/net/{name}/operstate") for name in names}
        interfaces = [Interface(name=name, usable=state in (None, "up", "unknown")) for name, state in states.items()]
    machine.interfaces = interfaces or None
    if files.exists("/sys/class"):
        machine.rdma_devices = files.names("/sys/class/infiniband")


def _live_interfaces() -> list[Interface]:
    """Return them in the order of getifaddrs, which is NCCL's: those with an IPv4 address first."""
    import psutil

    states, addresses = psutil.net_if_stats(), psutil.net_if_addrs()
    families = {name: {address.family for address in found} for name, found in addresses.items()}
    return [
        Interface(
            name=name,
            usable=name in states and states[name].isup and bool(families[name] & {socket.AF_INET, socket.AF_INET6}),
        )
        for name in sorted(families, key=lambda name: socket.AF_INET not in families[name])
    ]
