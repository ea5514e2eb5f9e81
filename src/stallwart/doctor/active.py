"""Decides which active checks to run, in what order, and under which settings a failed one is repeated."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stallwart.diagnose.machine import busy_reason
from stallwart.diagnose.machine.nccl_settings import NcclSettings, resolve
from stallwart.doctor.children import CheckResult, CheckTask
from stallwart.errors import UserError
from stallwart.evidence.machine import ActiveCheck, Gpu, Machine, Retry, TrialKind

# An empty variable hides a file's value and stands for the default, but these options take it for a choice of nothing.
_NEUTRAL = {"NCCL_ALGO": "^", "NCCL_PROTO": "^LL128", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
Runner = Callable[[Sequence[CheckTask]], list[CheckResult]]
Group = list[int]
Changes = dict[str, str | None]


class RetrySettings(NamedTuple):
    """A change to the environment under which a failed check is repeated."""

    name: Retry
    settings: Changes


def changes_for(kind: TrialKind, settings: NcclSettings) -> list[RetrySettings]:
    """Return those that would change something."""
    if kind in ("compute", "peer_copy"):
        return [RetrySettings("through_host", {})] if kind == "peer_copy" else []
    relevant = [
        each for each in settings.effective.values() if not each.name.startswith(("NCCL_DEBUG", "NCCL_VERSION"))
    ]
    from_files: Changes = {each.name: neutral_value(each.name) for each in relevant if each.in_file}
    from_shell: Changes = {each.name: None for each in relevant if not each.in_file}
    if "NCCL_SOCKET_IFNAME" in from_shell:
        from_shell["NCCL_SOCKET_IFNAME"] = "lo"
    p2p: Changes = {} if settings.p2p_off() else {"NCCL_P2P_DISABLE": "1"}
    shm: Changes = {} if settings.switched_on("NCCL_SHM_DISABLE") else {"NCCL_SHM_DISABLE": "1"}
    changes = [
        RetrySettings("files_overridden", from_files),
        RetrySettings("environment_cleared", from_shell),
        RetrySettings("p2p_off", p2p),
        RetrySettings("shm_off", shm),
        RetrySettings("both_off", p2p | shm if p2p and shm else {}),
        # Where P2P is off because it is broken, overriding both settings trades one hang for another.
        RetrySettings("shm_on", {} if p2p or shm else {"NCCL_SHM_DISABLE": "0"}),
    ]
    return [change for change in changes if change.settings]


def neutral_value(name: str) -> str:
    return "0" if name.endswith("_DISABLE") else _NEUTRAL.get(name, "")


def run_trials(
    machine: Machine, run: Runner, *, chosen: list[int] | None, force: bool, announce: Callable[[str], None]
) -> list[ActiveCheck]:
    """Test the chosen GPUs (by nvidia-smi's numbers; by default all), busy ones only with `force`."""
    announce("which GPUs PyTorch sees")
    (found,) = run([CheckTask(kind="devices")])
    if found.outcome != "ok":
        no_torch = (found.detail or "").startswith("ModuleNotFoundError")
        outcome = "skipped" if no_torch or not offers_gpus(machine) else found.outcome or "error"
        return [ActiveCheck(kind="compute", gpus=[], outcome=outcome, detail=found.detail)]
    visible = visible_gpus(machine, found.uuids)
    if missing := [index for index in chosen or [] if index not in visible]:
        raise UserError(f"--gpus: PyTorch does not see GPU {missing[0]}; it sees {', '.join(map(str, visible))}")
    session = _ActiveChecks(machine, run, {index: ordinal for index, (ordinal, _) in visible.items()}, announce)
    gpus = chosen or sorted(visible)
    for index in dict.fromkeys(() if force else gpus):
        if reason := busy_reason(visible[index][1]):
            session.skip("compute", [index], f"GPU {index} is {reason}")
            gpus = [other for other in gpus if other != index]
    session.test(gpus)
    return session.trials


def offers_gpus(machine: Machine) -> bool:
    """Where it does not, it is no fault that CUDA fails to start."""
    return bool(machine.gpus) and machine.environment.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def visible_gpus(machine: Machine, uuids: list[str]) -> dict[int, tuple[int, Gpu]]:
    """Map nvidia-smi's number of each GPU to CUDA's, which follows CUDA_VISIBLE_DEVICES."""
    by_uuid = {(gpu.uuid or "").removeprefix("GPU-"): gpu for gpu in machine.gpus if gpu.uuid}
    gpus = [by_uuid.get(uuid.removeprefix("GPU-")) for uuid in uuids]
    if all(gpus):
        return {gpu.index: (ordinal, gpu) for ordinal, gpu in enumerate(gpus) if gpu}
    # Older PyTorch gives no UUID. Not knowing which GPU is which, take each to be as busy as the busiest.
    worst = next((gpu for gpu in machine.gpus if busy_reason(gpu)), machine.gpus[0] if machine.gpus else Gpu(index=0))
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    numbers = map(int, named) if len(named) == len(uuids) and all(map(str.isdecimal, named)) else range(len(uuids))
    return {index: (ordinal, worst) for ordinal, index in enumerate(numbers)}


def rounds(gpus: list[int]) -> Iterator[list[Group]]:
    """Yield every pair once, in the fewest rounds, with no GPU twice in a round."""
    slots: list[int | None] = [*gpus, *[None] * (len(gpus) % 2)]
    for _ in range(len(slots) - 1):
        facing = itertools.islice(zip(slots, reversed(slots), strict=True), len(slots) // 2)
        if pairs := [sorted((first, second)) for first, second in facing if first is not None and second is not None]:
            yield pairs
        slots.insert(1, slots.pop())


class _ActiveChecks:
    """Runs the checks on the chosen GPUs, and repeats those that fail."""

    def __init__(
        self, machine: Machine, run: Runner, ordinals: dict[int, int], announce: Callable[[str], None]
    ) -> None:
        self.trials: list[ActiveCheck] = []
        self._run, self._ordinals, self._announce = run, ordinals, announce
        self._settings = resolve(machine)[0]
        self._stuck: set[int] = set()
        self._cures: list[Retry] = []

    def skip(self, kind: TrialKind, gpus: Group, reason: str) -> None:
        self.trials.append(ActiveCheck(kind=kind, gpus=gpus, outcome="skipped", detail=reason))

    def test(self, gpus: list[int]) -> None:
        computed = self._attempt("compute", [[index] for index in dict.fromkeys(gpus)])
        passed = [trial.gpus for trial in computed if trial.outcome == "ok"]
        working = [index for index in gpus if [index] in passed]
        distinct = len(set(working)) == len(working)
        kinds: list[TrialKind] = ["peer_copy", "all_reduce", "all_reduce_one_process"] if distinct else ["all_reduce"]
        for kind in kinds:
            schedule = list(rounds(working))
            if working and len(working) != 2 and kind != "peer_copy":
                schedule.append([working])
            for groups in schedule:
                self._test_round(kind, groups)

    def _test_round(self, kind: TrialKind, groups: list[Group]) -> None:
        failed = [trial.gpus for trial in self._attempt(kind, groups) if trial.outcome not in ("ok", "skipped")]
        # Every hang costs a deadline, so once the cures are known, they are tried first and suffice.
        known = list(self._cures) if kind != "peer_copy" else []
        cured: list[Group] = []
        for change in sorted(changes_for(kind, self._settings), key=lambda change: change.name not in known):
            uncured = [group for group in failed if group not in cured]
            trials = self._attempt(kind, uncured if known or change.name in ("both_off", "shm_on") else failed, change)
            passed = [trial.gpus for trial in trials if trial.outcome == "ok"]
            cured += passed
            if passed and kind != "peer_copy":
                self._cures.append(change.name)

    def _attempt(self, kind: TrialKind, groups: list[Group], change: RetrySettings | None = None) -> list[ActiveCheck]:
        for group in groups:
            if change is None and self._stuck.intersection(group):
                self.skip(kind, group, "an earlier test is stuck on one of these GPUs, and cannot be killed")
        groups = [group for group in groups if not self._stuck.intersection(group)]
        if not groups:
            return []
        names = " ".join("+".join(map(str, group)) for group in groups)
        self._announce(f"{kind} on GPU {names}{f', with {change.name}' if change else ''}".replace("_", " "))
        results = self._run([self._task(kind, group, change) for group in groups])
        trials = []
        for group, result in zip(groups, results, strict=True):
            self._stuck.update(group if result.unkillable else ())
            trials.append(_trial(kind, group, change, result))
        self.trials += trials
        return trials

    def _task(self, kind: TrialKind, group: Group, change: RetrySettings | None) -> CheckTask:
        # NCCL listens on the interface that it picks. Unless the user chose one, keep that off the network.
        local: Changes = {} if self._settings.value("NCCL_SOCKET_IFNAME") else {"NCCL_SOCKET_IFNAME": "lo"}
        return CheckTask(
            kind=kind,
            ordinals=[self._ordinals[index] for index in group],
            settings=local | (change.settings if change else {}),
            through_host=change is not None and change.name == "through_host",
        )


def _trial(kind: TrialKind, group: Group, change: RetrySettings | None, result: CheckResult) -> ActiveCheck:
    detail = f"{result.detail}, and it cannot be killed" if result.unkillable and result.detail else result.detail
    return ActiveCheck(
        kind=kind,
        gpus=group,
        outcome=result.verdict or "error",
        retry=change.name if change else None,
        settings=change.settings if change else {},
        detail=detail,
        gigabytes_per_second=result.gigabytes_per_second if len(group) > 1 else None,
        transports=result.transports,
    )
