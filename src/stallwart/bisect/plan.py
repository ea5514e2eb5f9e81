"""Which switches a search has, which of them can apply, and in what order they are tried."""

import fnmatch
import graphlib
from collections.abc import Iterator, Mapping

from msgspec import structs

from stallwart.bisect.records import Failure, Trial
from stallwart.bisect.switches import BLOCKING, Switch, already_set
from stallwart.diagnose.knowledge import Knowledge
from stallwart.errors import UserError
from stallwart.probe.switches import LOADED, NO_CUDNN, NO_PINNING, NO_WORKERS

_WEIGHTS = {"confirmed": 8.0, "likely": 4.0, "possible": 2.0}
_UNREACHED = {
    NO_CUDNN: "the probe saw no import of PyTorch",
    NO_PINNING: "the job pins no memory",
    NO_WORKERS: "the job has no DataLoader with workers",
}


class Plan:
    def __init__(self, switches: list[Switch]) -> None:
        self.switches = {switch.name: switch for switch in switches}

    def is_narrower(self, one: str, other: str) -> bool:
        return one in self.switches[other].covers

    def are_alike(self, one: str, other: str) -> bool:
        family = self.switches[one].family
        return family is not None and family == self.switches[other].family

    def arrange(self, baselines: list[Trial]) -> list[Switch]:
        """Return the switches, the most probable first, with what the unchanged command has ruled out marked."""
        failures = [trial.failure for trial in baselines if trial.failure]
        notes = {note for trial in baselines for note in trial.probe_notes}
        arranged = []
        for switch in self.switches.values():
            if failures and switch.in_pytorch and switch.name not in notes:
                switch = structs.replace(switch, skipped=_why_unreached(switch, notes))
            if not switch.only_if_suspected or any(_is_suspected(switch, failure) for failure in failures):
                arranged.append(switch)
        return sorted(arranged, key=lambda switch: (not switch.is_users, -_promise(switch, failures)))


def _why_unreached(switch: Switch, notes: set[str]) -> str:
    if LOADED not in notes:
        return "the probe does not load in this job, as under python -I, in a container or without Python"
    return _UNREACHED[switch.name if NO_CUDNN in notes else NO_CUDNN]


def _is_suspected(switch: Switch, failure: Failure) -> bool:
    return failure.symptom in switch.symptoms and switch.causes[0] in failure.causes


def _promise(switch: Switch, failures: list[Failure]) -> float:
    total = 0.0
    for failure in failures:
        if switch.name == BLOCKING and failure.symptom == "cuda_fault":
            total += 100  # cure or not, it gives the error's true line
        total += failure.symptom in switch.symptoms
        for position, (cause, confidence) in enumerate(failure.causes.items(), 1):
            if cause in switch.causes:
                total += _WEIGHTS[confidence] / position / (1 if cause == switch.causes[0] else 2)
    return total


def make_plan(
    own: list[Switch],
    built_in: list[Switch],
    knowledge: Knowledge,
    environment: Mapping[str, str],
    *,
    only: list[str],
    skip: list[str],
) -> Plan:
    """`only` and `skip` hold names, or patterns of them. Raises UserError."""
    switches: list[Switch] = []
    for switch in (*own, *built_in, *_workarounds(knowledge, environment)):
        twin = next((index for index, other in enumerate(switches) if _is_same(switch, other)), None)
        if twin is None:
            switches.append(switch)
        elif not switches[twin].causes:
            switches[twin] = structs.replace(switch, is_users=True, only_if_suspected=False)
    _check(switches, [*only, *skip])
    typed = [each.name for each in switches if any(_is_same(each, one) for one in own if one.name.startswith("own-"))]
    if only and not any(_matches(name, only) for name in typed):
        only = [*only, *typed]  # nobody types a --switch to have it left out
    chosen = [each for each in switches if _matches(each.name, only or ["*"]) and not _matches(each.name, skip)]
    if not chosen:
        raise UserError("--skip leaves no switch to try")
    return Plan([structs.replace(switch, only_if_suspected=False) for switch in chosen] if only else chosen)


def _workarounds(knowledge: Knowledge, environment: Mapping[str, str]) -> Iterator[Switch]:
    for cause in knowledge.causes.values():
        if cause.switch:
            yield Switch(
                name=cause.id,
                variables=dict(cause.switch.variables),
                causes=(cause.id,),
                symptoms=tuple(cause.switch.symptoms),
                implies=cause.summary,
                cost=f"{cause.switch.cost[:1].upper()}{cause.switch.cost[1:]}.",
                skipped=already_set(cause.switch.variables, environment),
                only_if_suspected=True,
            )


def _is_same(one: Switch, other: Switch) -> bool:
    return (one.variables, one.arguments, one.in_pytorch) == (other.variables, other.arguments, other.in_pytorch)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _check(switches: list[Switch], patterns: list[str]) -> None:
    names = [switch.name for switch in switches]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"two switches are named {repeated}")
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in names):
            raise UserError(f"there is no switch {pattern!r}. Choose from {', '.join(names)}.")
    try:
        graphlib.TopologicalSorter({switch.name: switch.covers for switch in switches}).prepare()
    except graphlib.CycleError as error:
        raise UserError(f"switches cannot cover each other: {', '.join(error.args[1])}") from None
