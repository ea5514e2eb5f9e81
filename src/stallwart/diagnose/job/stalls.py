"""Says who holds a stalled job up, and why."""

from stallwart.diagnose import assessment as tags
from stallwart.diagnose.assessment import DECISIVE, HINT, STRONG, Assessment, Clue
from stallwart.diagnose.job.activity import Activity
from stallwart.diagnose.job.collectives import Call, Mismatch, group_calls
from stallwart.diagnose.job.frames import location, python_frames
from stallwart.diagnose.job.holdups import clues_for_holdup, describe
from stallwart.diagnose.job.parties import Parties, blame, who
from stallwart.diagnose.job.remote import RemoteProcess
from stallwart.diagnose.job.standstill import RENDEZVOUS, Standstill, is_loader_worker
from stallwart.diagnosis import Citation
from stallwart.evidence.job import JobEvidence, Process

_EARLY_COLLECTIVES = 3
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


def assess_stall(standstill: Standstill, job: JobEvidence) -> Assessment:
    """Return culprit, parties, clues and tags; the symptom and the headline are the caller's."""
    result, parties = Assessment(), Parties(job)
    if standstill.mismatch:
        _mismatch(standstill.mismatch, job, result, parties)
    elif standstill.departed:
        blame_departure(standstill.departed, _first_call(standstill), job, result, parties)
        if not standstill.has_deadlock:
            result.clues[-1].weight, result.clues[-1].proof = STRONG + HINT, False
    elif standstill.awaited:
        _holdup(standstill, job, result, parties)
    elif standstill.calls:
        _nobody_late(standstill, result)
    list_subjects(standstill, parties)
    result.parties = parties.finish()
    if any(activity.wait.kind == "gpu" for activity in standstill.awaited):
        result.tags.add(tags.GPU_WAIT)
    if _at_first_collective(standstill) and not standstill.mismatch:
        result.tags.add(tags.FIRST_COLLECTIVE)
    return result


def list_subjects(standstill: Standstill, parties: Parties) -> None:
    for process in standstill.look.processes:
        if isinstance(process, RemoteProcess) and process.subject.failure:
            parties.add_consequence(process, process.subject.failure, process.threads[0].stack)
    for subject in standstill.subjects:
        if calls := standstill.calls.get(subject.process.pid):
            parties.add("waiting", subject.process, str(calls[0]), calls[0].stack)
        else:
            parties.add(
                "working" if subject.light_work else "other", subject.process, describe(subject), subject.main.stack
            )
    for worker, work in standstill.workers[:3]:
        parties.add("working", worker.process, work, worker.main.stack)


def _first_call(standstill: Standstill) -> Call | None:
    return next((calls[0] for calls in standstill.calls.values()), None)


def _cite(calls: list[Call], *, with_size: bool = False) -> list[Citation]:
    alike = group_calls(calls, with_size=with_size)
    return [Citation(source=who(*processes), text=text) for text, processes in alike.items()]


def _mismatch(mismatch: Mismatch, job: JobEvidence, result: Assessment, parties: Parties) -> None:
    odd_ones = set(mismatch.odd)
    in_order = [*mismatch.odd, *(call for call in mismatch.calls if call not in odd_ones)]
    for call in in_order:
        size = f" of {call.entry.elements} elements" if mismatch.sizes_differ and call.entry else ""
        parties.add("culprit" if call in odd_ones else "waiting", call.process, f"{call}{size}", call.stack)
    summary = "The ranks wait in different collectives, each for the others."
    remedy = (
        "Make every rank call the same collectives in the same order: look for a branch on the rank or on its data."
    )
    if mismatch.odd:
        odd = mismatch.odd[0]
        result.culprit = blame(odd.process, odd.stack, job)
        name, place = (
            who(*(call.process for call in mismatch.odd)).capitalize(),
            (location(odd.stack) or "").partition(" in ")[0],
        )
        summary = f"{name} entered a different collective from the others."
        if place and odd.operation:
            remedy = (
                f"Make every rank call the {odd.operation} at {place}, or none. "
                "If a rank gets there early because it has fewer batches, give each the same number."
            )
    if mismatch.sizes_differ:
        summary = "The ranks passed tensors of different sizes to one collective."
        remedy = "Pad the tensors to one size on every rank, or exchange them with all_gather_object."
    result.clues.append(
        Clue(
            cause="code.collective_mismatch",
            weight=DECISIVE if mismatch.proven else STRONG + HINT,
            proof=mismatch.proven,
            evidence=_cite(in_order, with_size=mismatch.sizes_differ),
            summary=summary,
            remedy=remedy,
        )
    )


def blame_departure(
    gone: list[Process], call: Call | None, job: JobEvidence, result: Assessment, parties: Parties
) -> None:
    for process in gone:
        stack = process.threads[0].stack if process.threads else process.ending.stack if process.ending else []
        parties.add("culprit", process, "finished" if process.ending or process.finished else "left the group", stack)
        result.culprit = result.culprit or blame(process, stack, job)
    needed = f"in {call}" if call else "for it"
    result.clues.append(
        Clue(
            cause="code.collective_mismatch",
            weight=DECISIVE if call else STRONG + HINT,
            proof=call is not None,
            evidence=_cite([call] if call else []),
            summary=f"{who(*gone).capitalize()} finished while the others still waited {needed}.",
            remedy=(
                "Give every rank the same number of steps (DistributedSampler, drop_last, or DDP's join()), and let "
                "the ranks agree on an early exit through a collective."
            ),
        )
    )


def _holdup(standstill: Standstill, job: JobEvidence, result: Assessment, parties: Parties) -> None:
    first = standstill.awaited[0]
    focus = standstill.focus(first)
    # Ranks that are all stuck alike, with none waiting for another, share the blame; the first stands for them.
    in_worker = is_loader_worker(focus) and location(focus.stack)
    result.culprit = blame(first.process, focus.stack if in_worker or not location(first.stack) else first.stack, job)
    if first.process.rank is None and not first.process.steps and (location(focus.stack) or not location(first.stack)):
        result.culprit = blame(focus.process, focus.stack, job)  # a wrapper, or a launcher whose worker has no rank
    for subject in standstill.awaited:
        inner = standstill.focus(subject)
        if inner is not subject and subject is first:
            parties.add("culprit", inner.process, describe(inner), inner.stack, _name_below(inner, subject))
        parties.add("culprit" if inner is subject else "waiting", subject.process, describe(subject), subject.stack)
    result.clues += clues_for_holdup(first, focus, standstill)


def _name_below(inner: Activity, subject: Activity) -> str | None:
    owner = "" if subject.process.rank is None else f" of rank {subject.process.rank}"
    kind = "loader worker" if is_loader_worker(inner) else inner.process.name
    return f"{kind}{owner} (pid {inner.process.pid})"


def _nobody_late(standstill: Standstill, result: Assessment) -> None:
    calls = [calls[0] for calls in standstill.calls.values()]
    evidence = _cite(calls)
    if all(call.operation in ("init_process_group", RENDEZVOUS) for call in calls):
        suspects = {"config.rendezvous": 2 * HINT, "config.network_interface": 1.5 * HINT}
        result.clues += [Clue(cause=cause, weight=weight, evidence=evidence) for cause, weight in suspects.items()]
    if standstill.unseen_ranks or result.clues:
        return
    result.tags.add(tags.ALL_IN_COLLECTIVE)
    on_gpu = any(call.process.uses_gpu for call in calls)
    result.tags |= {tags.GPU_WAIT} if on_gpu else set()
    if not on_gpu:
        suspects = {"config.network_interface": HINT, "network.fabric": HINT}
    elif _at_first_collective(standstill):
        suspects = {"platform.p2p": 2 * HINT, "config.nccl": HINT, "config.network_interface": HINT}
    else:
        suspects = {"platform.p2p": HINT, "hardware.gpu": HINT, "network.fabric": HINT}
    # Without a flight recorder, sizes and earlier operations could not be compared.
    if not all(call.entry for call in calls):
        suspects["code.collective_mismatch"] = (
            2.5 if len({location(call.stack) for call in calls}) > 1 else 0.8
        ) * HINT
    result.clues += [Clue(cause=cause, weight=weight, evidence=evidence) for cause, weight in suspects.items()]
    if calls[0].operation in _ROOTED and not _at_first_collective(standstill):
        clue = Clue(cause="code.collective_mismatch", weight=2.2 * HINT, evidence=evidence)
        clue.summary = f"All ranks are in the {calls[0].operation}, but they may name different ranks as its root."
        clue.remedy, clue.next_test = "Pass the same src= or dst= on every rank.", "Print that argument on each rank."
        result.clues.append(clue)


def _at_first_collective(standstill: Standstill) -> bool:
    if any(subject.process.steps for subject in standstill.subjects):
        return False
    if standstill.calls and not standstill.awaited:
        calls = [calls[0] for calls in standstill.calls.values()]
        return all(
            call.sequence <= _EARLY_COLLECTIVES if call.sequence is not None else _sets_up(call.process)
            for call in calls
        )
    return any(subject.wait.kind == "gpu" and _sets_up(subject.process) for subject in standstill.awaited)


def _sets_up(process: Process) -> bool:
    stack = process.threads[0].stack
    files = ("/torch/cuda/nccl.py", "/nn/parallel/comm.py", "/nn/parallel/replicate.py")
    names = ("_verify_param_shape_across_processes", "init_process_group")
    return any(frame.file.endswith(files) or frame.function in names for frame in python_frames(stack)) or any(
        "CommInit" in frame.function or "initNCCLComm" in frame.function for frame in stack
    )
