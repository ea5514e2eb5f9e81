"""Rules for the results of the active checks: what failed, what cures it, and at what cost."""

import shlex
import statistics
from collections.abc import Iterator

from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.logs import read_error
from stallwart.diagnose.machine.facts import grouped, listed
from stallwart.diagnose.machine.nccl import undo
from stallwart.diagnose.machine.nccl_settings import resolve
from stallwart.diagnose.machine.p2p import PASSTHROUGH, check_p2p
from stallwart.diagnose.weigh import weigh
from stallwart.diagnosis import Citation
from stallwart.evidence.machine import ActiveCheck, Machine, Retry, TrialKind
from stallwart.findings import Check, Finding
from stallwart.util.text import shorten

NAMES: dict[TrialKind, str] = {
    "compute": "The computation",
    "peer_copy": "The peer copy",
    "all_reduce": "The all-reduce with a process for each GPU",
    "all_reduce_one_process": "The all-reduce in one process",
}
VERBS = {"wrong": "gives wrong data", "hung": "hangs", "error": "fails"}
_CURES: dict[Retry, tuple[str, str]] = {  # the most specific first
    "files_overridden": ("with the settings of NCCL's files overridden", "config.nccl"),
    "environment_cleared": ("without the NCCL variables of the environment", "config.nccl"),
    "shm_on": ("with shared memory on and P2P still off", "config.nccl"),
    "p2p_off": ("with P2P off", "platform.p2p"),
    "through_host": ("through host memory", "platform.p2p"),
    "shm_off": ("with shared memory off", "resource.shared_memory"),
    "both_off": ("with P2P and shared memory off", "platform.p2p"),
}


def check_trials(machine: Machine, knowledge: Knowledge) -> Iterator[Finding]:
    for kind, name in NAMES.items():
        check = Check(f"active.{kind}")
        first_tries = [trial for trial in machine.trials if trial.kind == kind and trial.retry is None]
        failed = [trial for trial in first_tries if trial.outcome in VERBS]
        by_cure = grouped(failed, lambda trial: cure.retry if (cure := cure_of(machine, trial)) else None)
        yield from (_failure(check, machine, trials, knowledge) for trials in by_cure.values())
        if passed := [trial for trial in first_tries if trial.outcome == "ok"]:
            yield _passed(check, passed)
        if reasons := [_summary(trial) for trial in first_tries if trial.outcome == "skipped"]:
            remedy = "Wait until it is idle, or pass `--force`." if "in use" in "".join(reasons) else None
            if not any(trial.gpus for trial in first_tries):
                remedy = _to_find_gpus(machine)
            yield check.unknown(f"{name} was left out: {listed(reasons)}.", remedy)


def _to_find_gpus(machine: Machine) -> str:
    if machine.environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "Run `unset CUDA_VISIBLE_DEVICES`, which hides every GPU."
    python = "a Python that has a CUDA build of PyTorch with `--python`."
    return f"Name {python}" if machine.gpus else f"Run this where `nvidia-smi` lists a GPU, and name {python}"


def cure_of(machine: Machine, failure: ActiveCheck) -> ActiveCheck | None:
    cures = {each.retry: each for each in _retries(machine, failure) if each.outcome == "ok"}
    # No fault of one transport is cured by turning off either, so that failure just did not recur.
    if {"p2p_off", "shm_off"} <= cures.keys():
        return None
    return next((cures[name] for name in _CURES if name in cures), None)


def _retries(machine: Machine, failure: ActiveCheck) -> list[ActiveCheck]:
    return [each for each in machine.trials if each.retry and (each.kind, each.gpus) == (failure.kind, failure.gpus)]


def _summary(trial: ActiveCheck) -> str:
    first, *rest = (trial.detail or trial.outcome).strip().split("\n")
    warnings = [line for line in rest[-1:] if "WARN" in line and line != first]
    return shorten(" ... ".join([first, *warnings]), 400).rstrip(".")


def _groups(trials: list[ActiveCheck]) -> str:
    names = listed(("+".join(map(str, trial.gpus)) for trial in trials if trial.gpus), 30)
    return f"GPU {names}" if names else "any GPU"


def _rate(trials: list[ActiveCheck]) -> float | None:
    """Prefer pairs: a figure for more GPUs does not compare with theirs."""
    timed = [trial for trial in trials if trial.gigabytes_per_second]
    timed = [trial for trial in timed if len(trial.gpus) == 2] or timed
    return statistics.median(trial.gigabytes_per_second or 0 for trial in timed) if timed else None


def _passed(check: Check, trials: list[ActiveCheck]) -> Finding:
    kind, rate = trials[0].kind, _rate(trials)
    transports = listed(transport for trial in trials for transport in trial.transports)
    alone = kind != "compute" and all(len(set(trial.gpus)) == 1 for trial in trials)
    return check.ok(
        f"{NAMES[kind]} is right on {_groups(trials)}"
        f"{f', at {rate:.1f} GB/s' if rate else ''}{f' over {transports}' if transports else ''}.",
        why="With one GPU this shows that NCCL works, and nothing about links between GPUs." if alone else None,
        details={"gpus": [trial.gpus for trial in trials], "gigabytes_per_second": rate},
    )


def _failure(check: Check, machine: Machine, trials: list[ActiveCheck], knowledge: Knowledge) -> Finding:
    first = trials[0]
    cures = [cure for trial in trials if (cure := cure_of(machine, trial))]
    verbs = " or ".join(dict.fromkeys(VERBS[trial.outcome] for trial in trials))
    finding = check.fail(
        f"{NAMES[first.kind]} {verbs} on {_groups(trials)}.",
        evidence=[_cite(trial) for trial in (first, *_retries(machine, first), *trials[1:])],
        details={"gpus": [trial.gpus for trial in trials], "cure": cures[0].retry if cures else None},
    )
    if cures and cures[0].retry:
        how, finding.cause = _CURES[cures[0].retry]
        finding.summary += f" It works {how}."
        finding.why, finding.remedy = _cost(machine, cures), _remedy(machine, cures[0])
        finding.details |= {"settings": cures[0].settings, "gigabytes_per_second": _rate(cures)}
        return finding
    if outcomes := {retry.outcome for retry in _retries(machine, first)}:
        verdict = "Unrelated retries passed, so it comes and goes." if "ok" in outcomes else "No retry cured it."
        finding.summary += f" {verdict}"
    finding.cause, finding.remedy = _uncured(machine, first, knowledge)
    return finding


def _cite(trial: ActiveCheck) -> Citation:
    condition = f" {_CURES[trial.retry][0]}" if trial.retry else ""
    over = f" (over {listed(trial.transports)})" if trial.transports else ""
    return Citation(source=f"{_groups([trial])}{condition}", text=f"{_summary(trial)}{over}")


def _cost(machine: Machine, cures: list[ActiveCheck]) -> str | None:
    rate = _rate(cures)
    if rate is None:
        return None
    size = min(len(cure.gpus) for cure in cures)
    alike = [each for each in machine.trials if each.kind == cures[0].kind and len(each.gpus) == size]
    healthy = _rate([each for each in alike if each.retry is None and each.outcome == "ok"])
    if healthy is None:
        return f"That way it reaches {rate:.1f} GB/s. No pair works without it, so there is nothing to compare with."
    cost = f"{1 - rate / healthy:.0%} less than" if rate < 0.95 * healthy else "no less than"
    return f"That way it reaches {rate:.1f} GB/s, {cost} the {healthy:.1f} GB/s of the pairs that work."


def _remedy(machine: Machine, cure: ActiveCheck) -> str:
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in cure.settings.items() if value is not None)
    if cure.retry in ("files_overridden", "environment_cleared", "shm_on"):
        effective = resolve(machine)[0].effective
        culprits = [effective[name] for name in cure.settings if name in effective]
        meanwhile = f" Until then, start jobs with {variables}." if cure.retry != "environment_cleared" else ""
        return (undo(culprits) if culprits else "Remove those settings.") + meanwhile
    if cure.retry == "shm_off":
        return (
            "Give /dev/shm more room (in Docker, `--shm-size=8g`), or set NCCL_CUMEM_HOST_ENABLE=0. Until then, start "
            f"jobs with {variables}."
        )
    remedy = _p2p_remedy(machine)
    if cure.retry == "through_host":
        return f"{remedy} That switch does not cover PyTorch's own copies: move tensors with `.cpu().to(device)`."
    return remedy if cure.retry == "p2p_off" else f"{remedy} Here it takes {variables}."


def _p2p_remedy(machine: Machine) -> str:
    suspects = [finding for finding in check_p2p(machine) if finding.cause and finding.remedy]
    suspect = min(suspects, key=lambda finding: finding.status != "warn", default=None)
    return suspect.remedy if suspect and suspect.remedy else f"Try another driver, and the IOMMU's mode. {PASSTHROUGH}"


def _uncured(machine: Machine, trial: ActiveCheck, knowledge: Knowledge) -> tuple[str | None, str]:
    if trial.outcome == "error":
        causes = weigh(read_error(trial.detail or "", "doctor", knowledge).clues, knowledge)
        if cause := next((cause for cause in causes if not cause.id.startswith("code.")), None):
            return cause.id, cause.remedy
    if trial.kind == "compute" and trial.outcome == "wrong":
        return "hardware.gpu", "Remove any overclock, then run `stallwart stress` to tell the GPU from the host."
    if trial.kind == "compute" and trial.outcome == "hung":
        return "platform.driver_bug", "Look for Xid lines in `sudo dmesg`, then reboot."
    copies = [each for each in machine.trials if each.kind == "peer_copy" and each.outcome in VERBS]
    if trial.kind != "peer_copy" and any(set(copy.gpus) <= set(trial.gpus) for copy in copies):
        return "platform.p2p", _p2p_remedy(machine)
    return None, "Try a longer `--timeout`, look for Xid lines in `sudo dmesg`, and run `stallwart stress`."
