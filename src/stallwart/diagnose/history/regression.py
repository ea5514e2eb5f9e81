"""What has changed since the command last worked, and which causes that supports."""

from typing import NamedTuple

from stallwart.diagnose.assessment import CPU_ONLY, HINT, Assessment, Clue
from stallwart.diagnose.history.aspects import MAJOR, NOTABLE, aspect_of, describe, importance
from stallwart.diagnose.history.events import CRASHES, HANGS, Event
from stallwart.diagnose.history.wording import Calendar, listed
from stallwart.diagnosis import Citation
from stallwart.evidence.history import Difference, LastWorked

_START = ("startup_failure",)


class _Suspect(NamedTuple):
    changed: tuple[str, ...]
    """How the names of the differences begin."""
    cause: str
    symptoms: tuple[str, ...]
    stands_alone: bool = False
    """The change is reason enough to list the cause. Otherwise it only adds to other evidence."""
    unset: bool = False
    """It is a workaround's switch, and what counts is that it has gone."""


_SUSPECTS = (
    _Suspect(("driver", "iommu", "acs", "boot_options", "bios", "p2p"), "platform.p2p", HANGS),
    _Suspect(("driver",), "platform.driver_bug", HANGS + CRASHES, stands_alone=True),
    _Suspect(("driver", "cuda", "kernel"), "install.driver_mismatch", _START),
    _Suspect(("driver",), "platform.fabric_manager", _START),
    _Suspect(("gpus", "torch"), "install.arch_unsupported", _START + CRASHES),
    _Suspect(("torch", "cud", "nccl", "cublas", "library", "package"), "install.library_conflict", _START + CRASHES),
    _Suspect(("torch", "cudnn", "package"), "code.kernel_bug", ("cuda_fault",)),
    _Suspect(("setting.NCCL_",), "config.nccl", HANGS, stands_alone=True),
    _Suspect(("setting.NCCL_P2P_DISABLE",), "platform.p2p", HANGS, stands_alone=True, unset=True),
    _Suspect(("setting.NCCL_IB_DISABLE",), "network.fabric", HANGS, stands_alone=True, unset=True),
    _Suspect(("setting.NCCL_SHM_DISABLE",), "resource.shared_memory", HANGS, unset=True),
    _Suspect(("setting.CUDA_LAUNCH_BLOCKING",), "platform.wsl", HANGS, unset=True),
    _Suspect(("setting.NCCL_SOCKET_IFNAME",), "config.network_interface", HANGS),
    _Suspect(("kernel", "driver"), "platform.wsl", HANGS + CRASHES + _START),
    _Suspect(("clocks",), "hardware.overclock", HANGS + CRASHES),
    _Suspect(("bios", "microcode", "memory", "cpu"), "hardware.host", CRASHES),
)
_STRIKE_AT_ONCE = ("platform.p2p", "config.", "install.")
_NEED_NO_GPU = ("install.library_conflict", "hardware.host")


def assess_regression(
    worked: LastWorked, present: Event, earlier: list[Event], situation: Assessment, calendar: Calendar
) -> Assessment:
    notable = [each for each in worked.differences if importance(each) >= NOTABLE]
    comes_and_goes = any(
        each.run.command == present.run.command
        and each.failure.symptom == present.failure.symptom
        and each.failure.time < worked.run.began_at
        for each in earlier
    )
    note = _note(worked, present, notable, calendar)
    if comes_and_goes and notable:
        note += " It had failed like this before, so that may not be why."
    if worked.differences:
        note += f" To compare: stallwart diff {worked.run.name} last"
    edited = any(aspect_of(each.name).scope == "code" for each in notable)
    weight = HINT if edited or worked.run.host != present.run.host else 2 * HINT
    clues = [] if comes_and_goes else _clues(notable, present, situation, weight, calendar.day(worked.run.began_at))
    return Assessment(clues=clues, notes=[note])


def _note(worked: LastWorked, present: Event, notable: list[Difference], calendar: Calendar) -> str:
    opening = f"This command last worked on {calendar.day(worked.run.began_at)}"
    if not worked.compared:
        where = f", on {worked.run.host}" if worked.run.host != present.run.host else ""
        return f"{opening}{where}; what has changed since is not known."
    changes = listed(map(describe, notable))
    if worked.run.host != present.run.host:
        differs = f"from there to here, {changes}" if notable else "nothing that matters is seen to differ here"
        return f"{opening}, on {worked.run.host}; {differs}."
    if notable:
        return f"{opening}; since then {changes}."
    return f"{opening}; since then no change of the machine, the packages or the script was seen."


def _points_to(difference: Difference, suspect: _Suspect) -> bool:
    is_switch = difference.name.endswith(("_DISABLE", "_BLOCKING"))
    was_unset = is_switch and not (difference.after or "").startswith("1")
    return difference.name.startswith(suspect.changed) and was_unset == suspect.unset


def _clues(notable: list[Difference], present: Event, situation: Assessment, weight: float, day: str) -> list[Clue]:
    supported = {clue.cause for clue in situation.clues if clue.weight > 0}
    clues = []
    for suspect in _SUSPECTS:
        changed = next((each for each in notable if _points_to(each, suspect)), None)
        if changed is None or present.failure.symptom not in suspect.symptoms:
            continue
        if CPU_ONLY in situation.tags and suspect.cause not in _NEED_NO_GPU:
            continue
        if suspect.cause in supported or (suspect.stands_alone and present.is_unexplained):
            had_trained = present.failure.steps or present.failure.printed
            full = importance(changed) >= MAJOR and not (had_trained and suspect.cause.startswith(_STRIKE_AT_ONCE))
            evidence = [Citation(source="history", text=f"since it worked on {day}, {describe(changed)}")]
            clues.append(Clue(cause=suspect.cause, weight=weight if full else weight / 2, evidence=evidence))
            if suspect.cause == "platform.driver_bug":
                clues[-1].next_test = f"Go back to driver {changed.before}, with which it worked."
    return clues
