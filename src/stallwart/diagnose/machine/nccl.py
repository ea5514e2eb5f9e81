"""Rules for NCCL's settings, and for the network devices that it would choose."""

import re
import shlex
from collections.abc import Iterator

from stallwart.diagnose.machine.facts import dotted, has_one_gpu, how_to_include, listed, nccl_version
from stallwart.diagnose.machine.nccl_settings import (
    HOST_ONLY,
    NcclSetting,
    NcclSettings,
    chosen_interface,
    honours_named_file,
    integer,
    interface_setting,
    matching,
    resolve,
    usable_interfaces,
)
from stallwart.diagnose.machine.p2p import lacks_p2p
from stallwart.diagnosis import Citation
from stallwart.evidence.machine import Machine
from stallwart.findings import Check, Finding

_MEANT = re.compile(
    r"""(?!\s*(?:;|//))\W*(?:(?:export|set|setenv)\s+)?(NCCL_\w+)[\s=:]*["']?([^\s"'#]*)""", re.IGNORECASE
)
_BOOLEAN = re.compile(r"NCCL_\w+_(?:DISABLE|ENABLE)")
_MISSPELT = re.compile(r"NCCL_(?:(P2P|SHM|IB)_DISABLED|DISABLE_(P2P|SHM|IB))")
_YES = ("true", "yes", "on")
_TEXT_OPTIONS = (
    "NCCL_P2P_LEVEL",
    "NCCL_NET",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_IB_HCA",
    "NCCL_SOCKET_IFNAME",
    "NCCL_DEBUG",
)
_DEBUG_ONLY = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_LAUNCH_MODE", "NCCL_NTHREADS", "NCCL_BUFFSIZE")
_LABELS = ("NCCL_VERSION", "NCCL_HOME", "NCCL_ROOT", "NCCL_INCLUDE_DIR", "NCCL_LIB_DIR")  # of images and builds


def check_nccl(machine: Machine) -> Iterator[Finding]:
    check = Check("nccl.settings")
    if machine.nccl_files is None and not machine.environment:
        yield check.unknown("NCCL's settings are not known.", how_to_include(machine, "/etc/nccl.conf"))
        return
    if reason := machine.unread.get("nccl_files"):
        yield check.unknown(f"{reason}, so NCCL's settings may differ.", "Let this user read the file.")
    found: list[Finding] = []
    for settings in resolve(machine):
        findings = (
            _effective(check, machine, settings),
            _transports(machine, settings),
            *_ineffective(machine, settings),
            _overridden(settings),
            _forced(settings),
            _host_allocations(machine, settings),
            check_interface(machine, settings),
            check_rdma(machine, settings),
        )
        found += [finding for finding in findings if finding and finding not in found]
    yield from found
    yield from _named_file(machine)


def undo(settings: list[NcclSetting]) -> str:
    """Say how to remove settings, each where it is made."""
    by_file: dict[str, list[str]] = {}
    for setting in settings:
        if setting.in_file:
            by_file.setdefault(setting.origin.source, []).append(f"{setting.name} (line {setting.origin.line})")
    steps = [f"delete {', '.join(lines)} from {path}" for path, lines in by_file.items()]
    if variables := [setting.name for setting in settings if not setting.in_file]:
        steps.append(f"run `unset {' '.join(variables)}`, and take that out of the script that sets it")
    text = "; ".join(steps)
    return f"{text[0].upper()}{text[1:]}."


def _effective(check: Check, machine: Machine, settings: NcclSettings) -> Finding:
    shown = [setting for name, setting in settings.effective.items() if name not in _LABELS]
    if not shown:
        return check.ok("NCCL runs with its defaults.")
    notes = []
    if any(setting.in_file for setting in shown):
        notes.append("Settings from a file apply to every job, yet no shell shows them.")
    if settings.value("NCCL_ENV_PLUGIN"):
        notes.append("From NCCL 2.28 the plugin in NCCL_ENV_PLUGIN can supply other values.")
    if machine.origin == "root":
        notes.append("A job's own environment overrides them.")
    return check.info(
        "; ".join(f"{setting.name}={setting.value} from {setting.place}" for setting in shown),
        why=" ".join(notes) or None,
        details={setting.name: {"value": setting.value, "from": setting.place} for setting in shown},
    )


def _transports(machine: Machine, settings: NcclSettings) -> Finding | None:
    p2p, shm = settings.p2p_off(), settings.switched_on("NCCL_SHM_DISABLE")
    culprits = [setting for setting in (shm, p2p) if setting]
    if not culprits:
        return None
    finding = Check("nccl.transports").info(
        f"NCCL may not use {' or '.join(['shared memory'] * bool(shm) + ['P2P'] * bool(p2p))} "
        f"({listed(setting.place for setting in culprits)}).",
        evidence=[setting.origin for setting in culprits],
    )
    if has_one_gpu(machine):
        finding.why = "With one GPU that changes nothing."
    elif shm and (p2p or lacks_p2p(machine)):
        finding.status, finding.cause = "warn", "config.nccl"
        finding.why = (
            f"{'' if p2p else 'These GPUs have no P2P either. '}GPUs of this machine must then communicate through the "
            "network. That is far slower, and can hang the first operation of a process that drives several GPUs."
        )
        finding.remedy = (
            f"{undo(culprits)} If P2P is broken here, keep it off, but never shared memory too. To try it without "
            "editing anything, start the job with NCCL_SHM_DISABLE=0."
        )
    elif shm:
        finding.cause = "config.nccl"
        finding.why = "GPUs without P2P between them must communicate through the network."
    else:
        finding.why = "That is the usual way around broken P2P. Where P2P works, it only costs bandwidth."
    return finding


def _spelling(name: str) -> str:
    misspelt = _MISSPELT.fullmatch(name)
    return f"NCCL_{misspelt[1] or misspelt[2]}_DISABLE" if misspelt else name


def _misread(setting: NcclSetting) -> str | None:
    """Say how NCCL reads a value, when that is not how a person does."""
    plain = setting.value.strip().strip("\"'")
    if _spelling(setting.name) != setting.name:
        return f"NCCL has no setting {setting.name}"
    if _BOOLEAN.fullmatch(setting.name):
        meant = 1 if plain.lower() in _YES else integer(plain)
        return f"NCCL reads {setting.name}={setting.value} as 0" if meant and not integer(setting.value) else None
    if setting.name in _TEXT_OPTIONS and (plain != setting.value or " #" in plain):
        return f"NCCL keeps the quotes, blanks or comment in {setting.name}={setting.value!r}"
    return None


def _both_off(settings: NcclSettings) -> bool:
    return bool(settings.p2p_off() and settings.switched_on("NCCL_SHM_DISABLE"))


def _ineffective(machine: Machine, settings: NcclSettings) -> Iterator[Finding]:
    faults: list[tuple[Citation, str]] = [
        (line, f"{line.source}:{line.line} sets nothing") for line in settings.malformed if _MEANT.match(line.text)
    ]
    faults += [(setting.origin, how) for setting in settings.effective.values() if (how := _misread(setting))]
    if not faults:
        return
    sound = {name: setting for name, setting in settings.effective.items() if not _misread(setting)}
    meant = NcclSettings(effective=sound)
    repairs = []
    for origin, _ in faults:
        for name, value in _MEANT.findall(origin.text[max(0, origin.text.upper().find("NCCL_")) :])[:1]:
            value = "1" if value.lower() in _YES else value
            repairs.append(NcclSetting(name=_spelling(name.upper()), value=value, origin=origin, in_file=True))
            meant.add(repairs[-1])
    better_ignored = _both_off(meant) and not _both_off(settings)
    matters = any(
        not repair.name.startswith("NCCL_DEBUG")
        and settings.value(repair.name) != repair.value
        and not (repair.name.endswith("_DISABLE") and repair.value == "0")
        and not (has_one_gpu(machine) and repair.name.startswith(("NCCL_P2P_", "NCCL_SHM_")))
        for repair in repairs
    )
    written = listed(f"`{repair.name}={repair.value}`" for repair in repairs if repair.name != "NCCL_CONF_FILE")
    remedy = f"Write exactly {written}, with nothing before or after, or delete the line." if written else ""
    if any(repair.name == "NCCL_CONF_FILE" for repair in repairs):
        remedy = f"{remedy} Set NCCL_CONF_FILE in the environment: it has no effect in a file.".strip()
    yield Check("nccl.ineffective").finding(
        "warn" if matters and not better_ignored else "info",
        f"NCCL settings do not do what they seem to: {listed((how for _, how in faults), 4)}.",
        cause="config.nccl" if matters and not better_ignored else None,
        why="NCCL ignores a name that it does not know. It trims nothing, so `export`, blanks and quotes spoil a line "
        "in its files, and a word where it wants a number reads as 0.",
        evidence=[origin for origin, _ in faults],
        remedy="Delete them: if they worked, P2P and shared memory would both be off." if better_ignored else remedy,
    )


def _overridden(settings: NcclSettings) -> Finding | None:
    losers = [setting for setting in settings.hidden if setting.value != settings.value(setting.name)]
    if not losers:
        return None
    outcomes = (f"{loser.name} in {loser.place} loses to {settings.effective[loser.name].place}" for loser in losers)
    return Check("nccl.overridden").info(
        f"{listed(outcomes, 4)}.",
        why="The first assignment wins: the environment, even an empty value, then the user's file, then /etc.",
        evidence=[loser.origin for loser in losers],
    )


def _forced(settings: NcclSettings) -> Finding | None:
    forced = [settings.effective[name] for name in _DEBUG_ONLY if settings.value(name)]
    if settings.value("NCCL_P2P_LEVEL") == "SYS" and not settings.p2p_off():
        forced.append(settings.effective["NCCL_P2P_LEVEL"])
    if not forced:
        return None
    return Check("nccl.forced", "config.nccl").info(
        f"NCCL's own choice is overridden by {listed(f'{each.name}={each.value}' for each in forced)}.",
        why="A value that suited one machine or NCCL release can fail on the next, and ranks that differ in it hang.",
        evidence=[setting.origin for setting in forced],
        remedy=f"Unless you measured a gain here: {undo(forced)}",
    )


def _host_allocations(machine: Machine, settings: NcclSettings) -> Finding | None:
    release = nccl_version(machine)
    exposed = machine.container and (2, 24) <= release < (2, 26, 5) and not has_one_gpu(machine)
    if not exposed or settings.value("NCCL_CUMEM_HOST_ENABLE") == "0":
        return None
    return Check("nccl.host_allocations", "config.nccl").info(
        f"NCCL {dotted(release)} allocates shared memory in a way that can fail in a container.",
        why="It needs NUMA support, which Docker withholds by default. NCCL 2.26.5 tests for that and falls back.",
        evidence=[Citation(source="installed libraries", text=f"NCCL {dotted(release)}, in a container")],
        remedy="Set NCCL_CUMEM_HOST_ENABLE=0, or upgrade NCCL.",
    )


def _named_file(machine: Machine) -> Iterator[Finding]:
    for file in (file for file in machine.nccl_files or [] if file.role == "named"):
        if not honours_named_file(machine):
            problem, why = "NCCL ignores before 2.23", None
            remedy = f"Run `cat {shlex.quote(file.path)} >> ~/.nccl.conf`."
        elif file.lines is None:
            problem = "cannot be read"
            why = "NCCL then reads neither that file nor ~/.nccl.conf, and it does not expand `~`."
            remedy = "Give the file's full path, or run `unset NCCL_CONF_FILE`."
        else:
            continue
        yield Check("nccl.ineffective", "config.nccl").warn(
            f"NCCL_CONF_FILE names {file.path}, which {problem}.",
            why=why,
            evidence=[Citation(source="environment", text=f"NCCL_CONF_FILE={file.path}")],
            remedy=remedy,
        )


def check_interface(machine: Machine, settings: NcclSettings) -> Finding:
    check = Check("nccl.interface", "config.network_interface")
    setting, usable, chosen = (
        interface_setting(settings),
        usable_interfaces(machine),
        chosen_interface(machine, settings),
    )
    outward = [name for name in usable if not name.startswith(HOST_ONLY)]
    best, place = (outward or usable or ["NAME"])[0], f" in {setting.place}" if setting else ""
    remedy = f"Set NCCL_SOCKET_IFNAME={best}{place}. `ip -br address` lists them."
    if machine.interfaces is None:
        if not setting or not all(name.startswith(HOST_ONLY) for name in setting.value.removeprefix("=").split(",")):
            return check.unknown("The network interfaces are not known.", how_to_include(machine, "/sys/class/net"))
        chosen = setting.value
    elif chosen is None:
        asked = f"that matches NCCL_SOCKET_IFNAME={setting.value} " if setting else ""
        present = Citation(source="interfaces", text=f"up: {listed(outward or usable) or 'none'}")
        return check.warn(
            f"No network interface {asked}is up.",
            why="NCCL needs one to start, even on a single machine.",
            evidence=[setting.origin, present] if setting else [present],
            remedy=remedy if usable else "Run `sudo ip link set lo up`, or give the container a network.",
        )
    elif chosen in outward or not outward:
        return check.ok(f"NCCL would use {chosen}" + (f", as {setting.place} asks." if setting else "."))
    return check.info(
        f"NCCL would use {chosen}, which other machines cannot reach.",
        why="That works on one machine, and hangs or fails a job that spans several.",
        evidence=[setting.origin if setting else Citation(source="interfaces", text=f"{chosen} comes first")],
        remedy=remedy,
    )


def check_rdma(machine: Machine, settings: NcclSettings) -> Finding | None:
    check = Check("nccl.network", "config.nccl")
    disabled, adapters = settings.switched_on("NCCL_IB_DISABLE"), settings.effective.get("NCCL_IB_HCA")
    if disabled and (settings.value("NCCL_NET") or "").upper() == "IB":
        return check.warn(
            "NCCL_NET=IB demands the transport that NCCL_IB_DISABLE=1 turns off.",
            why="NCCL finds no network and fails to start.",
            evidence=[settings.effective["NCCL_NET"].origin, disabled.origin],
            remedy=f"Remove NCCL_NET from {settings.effective['NCCL_NET'].place}, or NCCL_IB_DISABLE from "
            f"{disabled.place}.",
        )
    present = machine.rdma_devices or []
    culprit = disabled or (adapters if adapters and not matching(present, adapters.value) else None)
    if not present or culprit is None:
        return None
    return check.finding(
        "info" if disabled else "warn",
        f"{culprit.name}={culprit.value} leaves the RDMA adapters unused: {listed(present)}.",
        why="Traffic between machines falls back to sockets, which are far slower.",
        evidence=[culprit.origin],
        remedy=f"To use them, remove {culprit.name} from {culprit.place}.",
    )
