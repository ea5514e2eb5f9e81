"""The things that a search can change, one at a time."""

import shlex
from collections.abc import Iterator, Mapping

from msgspec import Struct

from stallwart.diagnose.machine.nccl_settings import HOST_ONLY, NcclSetting, NcclSettings, resolve
from stallwart.diagnosis import Symptom
from stallwart.doctor.active import changes_for
from stallwart.evidence.machine import Machine, is_wsl
from stallwart.privacy import gate
from stallwart.probe.switches import NO_CUDNN, NO_PINNING, NO_WORKERS
from stallwart.util.text import printable

BLOCKING = "blocking"
_MOST_INTERFACES, _MOST_SETTINGS = 3, 6
_OF_COMMUNICATION: tuple[Symptom, ...] = ("hang", "comm_timeout", "comm_error")
_OF_KERNELS: tuple[Symptom, ...] = ("cuda_fault", "native_crash", "wrong_result")


class Switch(Struct, frozen=True, kw_only=True):
    """One change to the job: variables, arguments, or a setting of PyTorch that the probe applies."""

    name: str
    variables: dict[str, str | None] = {}
    """None unsets one."""
    arguments: tuple[str, ...] = ()
    """Added to the end of the command."""
    in_pytorch: str | None = None
    """For a switch that the probe applies: the same change in the script's own terms."""
    causes: tuple[str, ...] = ()
    """What a cure may point to. The first is named unless the diagnosis supports another."""
    symptoms: tuple[Symptom, ...] = ()
    implies: str
    cost: str
    fix: str | None = None
    """By default, the remedy of the cause."""
    covers: frozenset[str] = frozenset()
    """The other switches whose effect it includes, so that each of them is narrower."""
    family: str | None = None
    skipped: str | None = None
    """Why it certainly cannot apply."""
    is_users: bool = False
    only_if_suspected: bool = False

    @property
    def change(self) -> str:
        """The change as text, without secrets."""
        shown = gate.clean_environment({name: value for name, value in self.variables.items() if value is not None})
        words = [f"{name}={_quoted(shown[name])}" if name in shown else f"unset {name}" for name in self.variables]
        return self.in_pytorch or printable(" ".join([*words, *map(_quoted, gate.clean_command(list(self.arguments)))]))


def _quoted(word: str) -> str:
    return word if word == "***" else shlex.quote(word)


def built_in_switches(machine: Machine, environment: Mapping[str, str]) -> list[Switch]:
    """Return the switches for this machine, in the order to try them when the diagnosis gives no hint."""
    settings = resolve(machine)[0]
    transports, pytorch = list(_transports(settings)), list(_pytorch(machine))
    interfaces = list(_interfaces(machine, environment))
    overrides = list(_overrides(settings))
    blocking = _blocking(machine, environment, frozenset(each.name for each in (*transports, *pytorch[:2])))
    gpus = _gpus(machine, environment, frozenset(each.name for each in (*transports, *interfaces)))
    *single_transports, both = transports
    return [*single_transports, *interfaces, *overrides, blocking, *pytorch, both, *gpus]


def _already(setting: NcclSetting | None) -> str | None:
    return f"{setting.name}={setting.value} is already set in {setting.place}" if setting else None


def _transports(settings: NcclSettings) -> Iterator[Switch]:
    p2p_off, shm_off = _already(settings.p2p_off()), _already(settings.switched_on("NCCL_SHM_DISABLE"))
    yield Switch(
        name="no-p2p",
        variables={"NCCL_P2P_DISABLE": "1"},
        causes=("platform.p2p", "hardware.nvlink"),
        symptoms=_OF_COMMUNICATION,
        implies="The job fails only when its GPUs send data to each other directly.",
        cost="Traffic between GPUs goes through host memory.",
        skipped=p2p_off,
    )
    yield Switch(
        name="no-shm",
        variables={"NCCL_SHM_DISABLE": "1"},
        causes=("resource.shared_memory",),
        symptoms=_OF_COMMUNICATION,
        implies="NCCL's transfers through shared memory fail: /dev/shm is too small, or the ranks do not share it.",
        cost="GPUs without P2P talk over sockets.",
        skipped=shm_off,
    )
    yield Switch(
        name="no-infiniband",
        variables={"NCCL_IB_DISABLE": "1"},
        causes=("network.fabric", "resource.limits"),
        symptoms=_OF_COMMUNICATION,
        implies="The job fails only when NCCL uses InfiniBand or RoCE.",
        cost="Traffic between nodes falls back to TCP.",
        skipped=_already(settings.switched_on("NCCL_IB_DISABLE")),
    )
    yield Switch(
        name="no-p2p-or-shm",
        variables={"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"},
        causes=("platform.p2p", "resource.shared_memory"),
        implies="Neither direct transfers between GPUs nor those through shared memory work. Sockets do.",
        cost="All traffic between GPUs goes over sockets.",
        covers=frozenset({"no-p2p", "no-shm"}),
        skipped=p2p_off or shm_off,
    )


def _interfaces(machine: Machine, environment: Mapping[str, str]) -> Iterator[Switch]:
    usable = [interface.name for interface in machine.interfaces or () if interface.usable]
    for name in ["lo", *[name for name in usable if not name.startswith(HOST_ONLY)][:_MOST_INTERFACES]]:
        variables: dict[str, str | None] = {"NCCL_SOCKET_IFNAME": name, "GLOO_SOCKET_IFNAME": name}
        yield Switch(
            name=f"interface-{name}",
            variables=variables,
            causes=("config.network_interface",),
            symptoms=_OF_COMMUNICATION,
            implies=f"The ranks reach each other on {name}, but not on the interface that they use now.",
            cost="It works only while all ranks are on one machine." if name == "lo" else f"{name} may be slower.",
            skipped=already_set(variables, environment),
        )


def already_set(variables: Mapping[str, str | None], environment: Mapping[str, str]) -> str | None:
    same = all(environment.get(name) == value for name, value in variables.items())
    return "it is already set in the environment" if same else None


def _overrides(settings: NcclSettings) -> Iterator[Switch]:
    """Yield a switch that undoes all of NCCL's settings from one source, and then one for each setting."""
    changes = {change.name: change.settings for change in changes_for("all_reduce", settings)}
    sources = {"nccl-conf": changes.get("files_overridden"), "nccl-variables": changes.get("environment_cleared")}
    for source, variables in sources.items():
        if variables:
            several = list(variables.items())[:_MOST_SETTINGS] if len(variables) > 1 else []
            singles = [_override(f"{source}-{name}", {name: value}, settings) for name, value in several]
            yield _override(source, variables, settings, frozenset(single.name for single in singles))
            yield from singles


def _override(
    name: str, variables: dict[str, str | None], settings: NcclSettings, covers: frozenset[str] = frozenset()
) -> Switch:
    lines = ", ".join(f"{each}={settings.value(each)} in {settings.effective[each].place}" for each in variables)
    return Switch(
        name=name,
        variables=variables,
        causes=("config.nccl",),
        symptoms=_OF_COMMUNICATION,
        implies=f"The job fails only with {'these settings' if len(variables) > 1 else 'this setting'}: {lines}.",
        cost="Whatever that was meant to prevent may return.",
        fix=f"Remove {lines}.",
        covers=covers,
    )


def _blocking(machine: Machine, environment: Mapping[str, str], covers: frozenset[str]) -> Switch:
    variables: dict[str, str | None] = {"CUDA_LAUNCH_BLOCKING": "1"}
    causes = ("code.kernel_bug", "platform.driver_bug", "hardware.overclock", "hardware.thermal_power", "hardware.host")
    return Switch(
        name=BLOCKING,
        variables=variables,
        causes=("platform.wsl", *causes) if is_wsl(machine) else causes,
        symptoms=("hang", *_OF_KERNELS),
        implies="The failure needs kernels that run ahead of the CPU or beside each other: a race between streams, "
        "a fault of the driver or of WSL, or hardware that is unstable at full load. The switch only hides it.",
        cost="Each kernel launch waits for the GPU.",
        covers=covers,
        skipped=already_set(variables, environment),
    )


def _pytorch(machine: Machine) -> Iterator[Switch]:
    yield Switch(
        name=NO_CUDNN,
        in_pytorch="torch.backends.cudnn.enabled=False",
        causes=("code.kernel_bug", "install.library_conflict", "resource.gpu_memory"),
        symptoms=_OF_KERNELS,
        implies="The job fails only with cuDNN: one of its kernels is faulty for these shapes, or a wrong copy loads.",
        cost="Convolutions, recurrent layers and attention use PyTorch's own kernels.",
    )
    causes = ("hardware.host", "resource.limits", "resource.host_memory")
    yield Switch(
        name=NO_PINNING,
        in_pytorch="pin_memory=False",
        causes=("platform.wsl", *causes) if is_wsl(machine) else causes,
        symptoms=_OF_KERNELS,
        implies="The job fails only with pinned memory: too little can be locked, the host's transfers are unstable, "
        "or a buffer is reused before its non_blocking copy has ended.",
        cost="Copies to the GPU no longer overlap with its work.",
    )
    exhausted = ("resource.host_memory", "resource.limits")
    yield Switch(
        name=NO_WORKERS,
        in_pytorch="num_workers=0",
        causes=("code.dataloader", "resource.shared_memory", "code.cuda_fork", *exhausted),
        symptoms=("hang", "killed", "exception", "native_crash"),
        implies="The job fails only when worker processes load its data.",
        cost="The training process loads its own data.",
        covers=frozenset({NO_PINNING}),  # without workers, no thread pins their batches
    )


def _gpus(machine: Machine, environment: Mapping[str, str], links: frozenset[str]) -> Iterator[Switch]:
    given = _given_gpus(machine, environment)
    if len(given) < 2:
        return
    left_out = {f"without-gpu-{gpu}": gpu for gpu in given} if len(given) > 2 else {}
    for name, gpu in left_out.items():
        rest = ",".join(word for other, word in given.items() if other != gpu)
        yield _gpu_switch(name, rest, "without-gpu", f"The job fails only with GPU {gpu}.", frozenset())
    for gpu, word in given.items():
        covers = links | {name for name, other in left_out.items() if other != gpu}
        implies = f"The job works on GPU {gpu} alone, so the fault lies with another GPU or with the link to it."
        yield _gpu_switch(f"only-gpu-{gpu}", word, "only-gpu", implies, covers)


def _gpu_switch(name: str, visible: str, family: str, implies: str, covers: frozenset[str]) -> Switch:
    return Switch(
        name=name,
        variables={"CUDA_VISIBLE_DEVICES": visible},
        causes=("hardware.gpu", "hardware.gpu_memory", "hardware.gpu_lost", "hardware.overclock"),
        implies=implies,
        cost="The job has fewer GPUs.",
        covers=covers,
        family=family,
    )


def _given_gpus(machine: Machine, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the word for each GPU in CUDA_VISIBLE_DEVICES, by its label. None is added that the job was not given."""
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        words = [word.strip() for word in visible.split(",")]
        valid = next((index for index, word in enumerate(words) if word[:1] in ("", "-")), len(words))
        return {word: word for word in words[:valid]}  # CUDA ignores all from the first invalid entry on
    # CUDA and nvidia-smi number unequal cards differently.
    equal = len({gpu.name for gpu in machine.gpus}) == 1
    return {str(gpu.index): str(gpu.index) if equal or not gpu.uuid else gpu.uuid for gpu in machine.gpus}
