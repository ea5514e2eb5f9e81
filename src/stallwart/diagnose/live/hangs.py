"""Says which rank blocks a hung job, and which causes its wait suggests."""

from stallwart import assessment as tags
from stallwart.analysis.activity import Activity
from stallwart.analysis.calls import different_roots, root_of
from stallwart.analysis.collectives import Call, Mismatch, group_calls
from stallwart.analysis.failures import ancestors
from stallwart.analysis.frames import location, python_frames
from stallwart.analysis.parties import Parties, blame, pid_of, who, who_first
from stallwart.analysis.remote import RemoteProcess
from stallwart.analysis.rendezvous import RendezvousProblem, asked_by, describe_request
from stallwart.analysis.wait_graph import RENDEZVOUS, WaitGraph, is_loader_worker, other_python_threads
from stallwart.analysis.waits import JOINS_THE_JOB
from stallwart.assessment import DECISIVE, HINT, STRONG, Assessment, Clue
from stallwart.diagnose.knowledge import Knowledge, built_in_knowledge
from stallwart.diagnose.live.nodes import describe_missing
from stallwart.diagnose.live.suspects import of_blocker, of_stack, sides_of, thread_of
from stallwart.diagnose.mistakes import find_mistake, name_mistake
from stallwart.diagnosis import Citation, Culprit
from stallwart.evidence.job import Frame, JobEvidence, Process, Thread
from stallwart.util.text import name_ranks, shorten

FAILURE_EXPLAINED = "failure_explained"
"""The mistake that is named rests on a child's death or on an error, so that is no cause beside it."""
_EARLY_COLLECTIVES = 3
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_LIKELY = STRONG + HINT
_COMPARE_EACH_CALL = "Run with TORCH_DISTRIBUTED_DEBUG=DETAIL, which stops at the first collective that differs."
_SAME_LINE = "See whether a second run stops at the same line."
_REMEDIES = {
    "lock": "Find the thread that should release it, and why that one waits too. Take locks in one order everywhere.",
    "thread": "See where that thread waits, and make it end: tell it to stop before you join it.",
    "shared_lock": "Find the process that should release it. One that was killed while it held a lock never does.",
    "child": "See why the child does not end. If it waits for input or a message, send that before you wait for it.",
    "pipe": "Find the process at the other end. A reader waits until every copy of the writing end is closed.",
}


def assess_stall(graph: WaitGraph, job: JobEvidence, knowledge: Knowledge | None = None) -> Assessment:
    """Return culprit, parties, clues and tags; the symptom and the headline are the caller's."""
    result, parties, knowledge = Assessment(), Parties(job), knowledge or built_in_knowledge()
    if graph.mismatch:
        _mismatch(graph.mismatch, job, knowledge, result, parties)
    elif graph.departed:
        blame_departure(graph.departed, _first_call(graph), job, result, parties)
        if not graph.has_deadlock:
            result.clues[-1].weight, result.clues[-1].proof = STRONG + HINT, False
    elif graph.rendezvous:
        _blame_request(graph.rendezvous, graph, job, knowledge, result, parties)
    elif graph.awaited:
        _blame_blocker(graph, job, knowledge, result, parties)
    elif roots := different_roots(graph.calls):
        _mismatch(roots, job, knowledge, result, parties)
    elif graph.calls:
        _nobody_late(graph, knowledge, result)
    if not graph.nodes and not graph.unseen_ranks:  # the whole job is on this host
        result.clues = [clue for clue in result.clues if clue.cause != "network.fabric"]
    list_subjects(graph, parties)
    result.parties = parties.finish()
    if any(activity.wait.kind == "gpu" for activity in graph.awaited):
        result.tags.add(tags.GPU_WAIT)
    if _at_first_collective(graph) and not graph.mismatch:
        result.tags.add(tags.FIRST_COLLECTIVE)
    return result


def list_subjects(graph: WaitGraph, parties: Parties) -> None:
    for process in graph.snapshot.processes:
        if isinstance(process, RemoteProcess) and process.subject.failure:
            parties.add_consequence(process, process.subject.failure, process.threads[0].stack)
    for subject in graph.subjects:
        if calls := graph.calls.get(subject.process.pid):
            parties.add("waiting", subject.process, _describe_call(calls[0]), calls[0].stack)
        else:
            parties.add(
                "working" if subject.light_work else "other", subject.process, describe(subject), subject.main.stack
            )
    for worker, work in graph.workers[:3]:
        parties.add("working", worker.process, work, worker.main.stack)


def _describe_call(call: Call) -> str:
    given = asked_by(call.process)
    return (
        f"{call}: world size {given.world_size}" + f" at {given.address}" * bool(given.address) if given else str(call)
    )


def _first_call(graph: WaitGraph) -> Call | None:
    return next((calls[0] for calls in graph.calls.values()), None)


def _cite(calls: list[Call], *, with_size: bool = False) -> list[Citation]:
    alike = group_calls(calls, with_size=with_size)
    return [Citation(source=who(*processes), text=text) for text, processes in alike.items()]


def _mismatch(mismatch: Mismatch, job: JobEvidence, knowledge: Knowledge, result: Assessment, parties: Parties) -> None:
    sides = sides_of(mismatch, job)
    found = find_mistake([suspect for suspect, _ in sides], knowledge)
    if found and len(side := next(calls for suspect, calls in sides if suspect is found[1])) < len(mismatch.calls):
        mismatch = mismatch._replace(odd=side)
    odd_ones = set(mismatch.odd)
    in_order = [*mismatch.odd, *(call for call in mismatch.calls if call not in odd_ones)]
    for call in in_order:
        size = f" of {call.entry.elements} elements" if mismatch.sizes_differ and call.entry else ""
        size = f" with root {root_of(call)}" if mismatch.roots_differ else size
        thread = f" in {name}" if (name := thread_of(call)) else ""
        parties.add("culprit" if call in odd_ones else "waiting", call.process, f"{call}{size}{thread}", call.stack)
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
        if odd.has_moved_on:
            remedy = (
                f"Its {odd.operation} comes from a backward pass before that line. Give every rank the same number of "
                "backward passes, through the same layers."
            )
        elif place and all(location(call.stack) == location(odd.stack) for call in mismatch.calls):
            remedy = (
                f"They part ways inside the call at {place}. Look for a callback, a setting or a number of batches "
                "that differs from rank to rank."
            )
        elif place and odd.operation:
            remedy = (
                f"Make every rank call the {odd.operation} at {place}, or none. "
                "If a rank gets there early because it has fewer batches, give each the same number."
            )
    elif len(places := {location(call.stack) for call in mismatch.calls}) == 1 and None not in places:
        result.culprit = Culprit(location=places.pop())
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
            next_test=None if mismatch.proven else _SAME_LINE if in_order[0].presumed else _COMPARE_EACH_CALL,
        )
    )
    if found and (not mismatch.sizes_differ or found[0].frames):
        name_mistake(result.clues[-1], *found)


def blame_departure(
    gone: list[Process], call: Call | None, job: JobEvidence, result: Assessment, parties: Parties
) -> None:
    for process in gone:
        stack = process.threads[0].stack if process.threads else process.ending.stack if process.ending else []
        if stack and stack[0].file.endswith("/multiprocessing/popen_fork.py"):
            stack = []  # its function has returned, and the frames that are left are its parent's
        parties.add("culprit", process, "finished" if process.ending or process.finished else "left the group", stack)
        result.culprit = result.culprit or blame(process, stack, job)
    needed = f"in {call}" if call else "for it"
    remedy = (
        "Give every rank the same number of steps (DistributedSampler, drop_last, or DDP's join()), and let "
        "the ranks agree on an early exit through a collective."
    )
    if call is None and any(each.uses_gpu and not each.left_group_at for each in gone):
        remedy += " Call dist.destroy_process_group() before a rank exits, or its last sends may be cut off."
    result.clues.append(
        Clue(
            cause="code.collective_mismatch",
            weight=DECISIVE if call else STRONG + HINT,
            proof=call is not None,
            evidence=_cite([call] if call else []),
            summary=f"{who(*gone).capitalize()} finished while the others still waited {needed}.",
            remedy=remedy,
        )
    )


def _blame_request(
    problem: RendezvousProblem,
    graph: WaitGraph,
    job: JobEvidence,
    knowledge: Knowledge,
    result: Assessment,
    parties: Parties,
) -> None:
    calls = {pid: own[0] for pid, own in graph.calls.items() if asked_by(own[0].process)}
    first = calls[problem.at_fault[0].pid] if problem.at_fault else next(iter(calls.values()))
    result.culprit = (
        blame(first.process, first.stack, job) if problem.at_fault else Culprit(location=location(first.stack))
    )
    for process in problem.at_fault:
        name = f"{who(process)} (pid {pid_of(process)})" if problem.fact == "rank_twice" else None
        parties.add("culprit", process, _describe_call(calls[process.pid]), calls[process.pid].stack, name)
    cited = dict.fromkeys([*(each.pid for each in problem.at_fault[:2]), *calls])
    requests = ((calls[pid].process, asked_by(calls[pid].process)) for pid in list(cited)[:4])
    evidence = [
        Citation(source=f"pid {pid_of(process)}", text=f"asked for {describe_request(given)}")
        for process, given in requests
        if given
    ]
    clue = Clue(cause="config.rendezvous", weight=DECISIVE, proof=problem.is_certain, evidence=evidence)
    suspect = of_stack(problem.at_fault or [first.process], first.stack, "joining", problem.fact)
    suspect.words["problem"] = problem.text
    if found := find_mistake([suspect], knowledge):
        name_mistake(clue, *found)
    result.clues.append(clue)
    if not (problem.is_certain or problem.is_on_one_host):
        result.clues.append(Clue(cause="config.network_interface", weight=1.5 * HINT, evidence=evidence))


def _blame_blocker(
    graph: WaitGraph, job: JobEvidence, knowledge: Knowledge, result: Assessment, parties: Parties
) -> None:
    first = graph.awaited[0]
    focus = graph.focus(first)
    # Ranks that are all stuck alike, with none waiting for another, share the blame; the first stands for them.
    worker = _loader_worker_at_or_above(focus, graph)
    stack = worker.stack if worker and location(worker.stack) else first.stack if location(first.stack) else focus.stack
    result.culprit = blame(first.process, stack, job)
    is_trainer = bool(first.process.steps) and (worker is not None or not location(focus.stack))
    if first.process.rank is None and not is_trainer and (location(focus.stack) or not location(first.stack)):
        result.culprit = blame(focus.process, focus.stack, job)  # a wrapper, or a launcher whose worker has no rank
    if not result.culprit.location and (thread := _awaited_thread(focus)):
        result.culprit = blame(focus.process, thread.stack, job)
        parties.add("culprit", focus.process, f"{describe(focus)}: {thread.name}", thread.stack)
    if worker and worker is not focus:
        parties.add("culprit", worker.process, describe(worker), worker.stack, _name_below(worker, first))
    for subject in graph.awaited:
        inner = graph.focus(subject)
        if inner is not subject and subject is first:
            parties.add("culprit", inner.process, describe(inner), inner.stack, _name_below(inner, subject))
        parties.add("culprit" if inner is subject else "waiting", subject.process, describe(subject), subject.stack)
    clues = clues_for_blocker(first, focus, graph)
    if found := find_mistake([of_blocker(first, focus, graph, job)], knowledge):
        mistake, suspect = found
        if focus is not first and is_loader_worker(focus):
            suspect.words["who"] = f"the {_name_below(focus, first)}"
        name_mistake(max(clues, key=lambda clue: clue.weight), mistake, suspect)
        reader = graph.activities.get(focus.process.parent)
        if {"writing_to_pipe", "parent_waits"} <= {*mistake.when} and reader and location(reader.stack):
            rank = first.process if first.process.rank is not None else reader.process
            result.culprit = blame(rank, reader.stack, job)  # the line to change is the one that does not read
        result.tags |= {FAILURE_EXPLAINED} if {"child_died", "retrying"} & {*mistake.when} else set()
    result.clues += clues


def _loader_worker_at_or_above(activity: Activity, graph: WaitGraph) -> Activity | None:
    """A worker may itself wait for a program that it has started, such as a decoder."""
    above = (graph.activities.get(each.pid) for each in ancestors(activity.process, graph.snapshot))
    return next((each for each in (activity, *above) if each and is_loader_worker(each)), None)


def _awaited_thread(activity: Activity) -> Thread | None:
    """A process that waits for a thread at its exit has no line of the user's in its main thread."""
    threads = [each for each in other_python_threads(activity) if not each.daemon and location(each.stack)]
    threads.sort(key=lambda each: each.tid != activity.main.joins)
    return threads[0] if threads and activity.wait.kind == "thread" else None


def _name_below(inner: Activity, subject: Activity) -> str | None:
    owner = "" if subject.process.rank is None else f" of rank {subject.process.rank}"
    kind = "DataLoader worker" if is_loader_worker(inner) else inner.process.name
    return f"{kind}{owner} (pid {inner.process.pid})"


def _nobody_late(graph: WaitGraph, knowledge: Knowledge, result: Assessment) -> None:
    calls = [calls[0] for calls in graph.calls.values()]
    evidence = _cite(calls)
    if all(call.operation in (*JOINS_THE_JOB, RENDEZVOUS) for call in calls):
        suspects = {"config.rendezvous": 2 * HINT, "config.network_interface": 1.5 * HINT}
        result.clues += [Clue(cause=cause, weight=weight, evidence=evidence) for cause, weight in suspects.items()]
        if found := find_mistake([of_stack([call.process], call.stack, "joining") for call in calls[:8]], knowledge):
            name_mistake(result.clues[0], *found)
    if graph.unseen_ranks or result.clues:
        return
    if all(call.point_to_point for call in calls) and not any(call.entry for call in calls):
        clue = Clue(cause="code.collective_mismatch", weight=_LIKELY, evidence=evidence)
        clue.summary = "Every rank waits in a send or a receive, and none of them is answered."
        clue.remedy = "Make each pair of ranks send and receive in the same order, or post them with batch_isend_irecv."
        clue.next_test = "Print the peer and the tag before each send and receive."
        result.clues.append(clue)
        return
    result.tags.add(tags.ALL_IN_COLLECTIVE)
    on_gpu = any(call.process.uses_gpu for call in calls)
    result.tags |= {tags.GPU_WAIT} if on_gpu else set()
    if not on_gpu:
        suspects = {"config.network_interface": HINT, "network.fabric": HINT}
    elif _at_first_collective(graph):
        suspects = {"platform.p2p": 2 * HINT, "config.nccl": HINT, "config.network_interface": HINT}
    else:
        suspects = {"platform.p2p": HINT, "hardware.gpu": HINT, "network.fabric": HINT}
    # Without a flight recorder, sizes and earlier operations could not be compared.
    if not all(call.entry for call in calls):
        suspects["code.collective_mismatch"] = (
            2.5 if len({location(call.stack) for call in calls}) > 1 else 0.8
        ) * HINT
    result.clues += [Clue(cause=cause, weight=weight, evidence=evidence) for cause, weight in suspects.items()]
    if calls[0].operation in _ROOTED and not (_at_first_collective(graph) or None not in map(root_of, calls)):
        clue = Clue(cause="code.collective_mismatch", weight=2.2 * HINT, evidence=evidence)
        clue.summary = f"All ranks are in the {calls[0].operation}, but they may name different ranks as its root."
        clue.remedy, clue.next_test = "Pass the same src= or dst= on every rank.", "Print that argument on each rank."
        result.clues.append(clue)


def _at_first_collective(graph: WaitGraph) -> bool:
    if any(subject.process.steps for subject in graph.subjects):
        return False
    if graph.calls and not graph.awaited:
        calls = [calls[0] for calls in graph.calls.values()]
        return all(
            call.sequence <= _EARLY_COLLECTIVES if call.sequence is not None else _sets_up(call.process)
            for call in calls
        )
    return any(subject.wait.kind == "gpu" and _sets_up(subject.process) for subject in graph.awaited)


def _sets_up(process: Process) -> bool:
    stack = process.threads[0].stack
    files = ("/torch/cuda/nccl.py", "/nn/parallel/comm.py", "/nn/parallel/replicate.py")
    names = ("_verify_param_shape_across_processes", "init_process_group")
    return any(frame.file.endswith(files) or frame.function in names for frame in python_frames(stack)) or any(
        "CommInit" in frame.function or "initNCCLComm" in frame.function for frame in stack
    )


def describe(activity: Activity) -> str:
    if work := activity.light_work or activity.side_work:
        return work
    if activity.gpu_work:
        return "computing on the GPU"
    prints = " between tries" if activity.held.says_it_waits and activity.wait.kind == "sleep" else ""
    return ("at exit, " if activity.process.finished else "") + activity.wait.text + prints


def clues_for_blocker(subject: Activity, focus: Activity, graph: WaitGraph) -> list[Clue]:
    place = location(focus.stack)
    code = next((frame.code for frame in python_frames(focus.stack)[:1] if frame.code), None)
    state = describe(focus) + (f" at {place}" if place else "")
    text = state + (f": {code}" if code and place and place == location(python_frames(focus.stack)[:1]) else "")
    evidence = [Citation(source=who(focus.process), text=text), *_other_threads(focus)]
    name = who(subject.process)
    if graph.workers:
        return _slow(name, state, evidence, is_waited_for=bool(graph.calls))
    if subject.wait.kind == "loader" or is_loader_worker(focus):
        return _loader(name, state, evidence, subject, focus)
    clues = _by_kind(focus, f"{who_first(focus.process)} is {state}", evidence)
    fetches = any(frame.file.endswith("/data/_utils/fetch.py") for frame in subject.main.stack)
    if fetches and not any(clue.proof for clue in clues) and focus.wait.kind not in ("stopped", "gpu", "file"):
        summary = f"The dataset of {name} delivers nothing: it is {state}."
        clue = Clue(cause="code.dataloader", weight=_LIKELY + HINT, evidence=evidence, summary=summary)
        clue.remedy, clue.next_test = "Give that call a timeout.", "Load the same sample on its own, outside the job."
        clues.append(clue)
    return clues


def _other_threads(activity: Activity) -> list[Citation]:
    if activity.wait.kind not in ("lock", "thread"):
        return []
    threads = sorted(other_python_threads(activity), key=lambda t: (t.tid != activity.main.joins, t.daemon))
    return [
        Citation(source=f"its thread {thread.name}", text=f"at {location(thread.stack) or _innermost(thread.stack)}")
        for thread in threads[:3]
    ]


def _innermost(stack: list[Frame]) -> str:
    frame = python_frames(stack)[0]
    return f"{frame.file.rpartition('/')[2]}:{frame.line} in {frame.function}"


def _slow(name: str, state: str, evidence: list[Citation], *, is_waited_for: bool) -> list[Clue]:
    endless = Clue(
        cause="code.deadlock",
        weight=HINT if is_waited_for else 2 * HINT,
        evidence=evidence,
        summary=f"The loop that {name} runs may never end.",
        remedy="Check the loop's condition. If the work is meant to take this long, raise the limit.",
    )
    summary = f"The others waited for {name}, which was {state}."
    return [Clue(cause="code.slow_rank", weight=_LIKELY, evidence=evidence, summary=summary)] * is_waited_for + [
        endless
    ]


def _loader(name: str, state: str, evidence: list[Citation], subject: Activity, focus: Activity) -> list[Clue]:
    summary = f"The DataLoader of {name} delivers nothing"
    summary += "." if focus is subject else f": its worker is {state}."
    remedy = None
    if focus is not subject and location(focus.main.stack):
        remedy = (
            "Give that call a timeout. Open files, connections and locks inside the worker, not before it is forked, "
            'or pass multiprocessing_context="spawn" to the DataLoader.'
        )
    clues = [Clue(cause="code.dataloader", weight=_LIKELY + HINT, evidence=evidence, summary=summary, remedy=remedy)]
    if focus.wait.kind == "file":
        clues.append(Clue(cause="resource.storage", weight=_LIKELY, evidence=evidence))
    return clues


def _by_kind(focus: Activity, sentence: str, evidence: list[Citation]) -> list[Clue]:
    def clue(cause: str, weight: float, ending: str = "", remedy: str | None = None, test: str | None = None) -> Clue:
        summary = f"{sentence}{ending}." if ending or remedy else None
        proof = weight >= DECISIVE
        return Clue(
            cause=cause, weight=weight, proof=proof, evidence=evidence, summary=summary, remedy=remedy, next_test=test
        )

    main, kind = focus.main, focus.wait.kind
    if kind == "stopped":
        remedy = f"`kill -CONT {focus.process.pid}` resumes a stopped process. Find what sent SIGSTOP or SIGTSTP."
        test = "Look for a debugger, a profiler, a CPU limiter or a scheduler's suspend that acted on this process."
        return [clue("scheduler.stopped", _LIKELY, "", remedy, test)]
    if kind == "thread" and focus.process.finished:
        remedy = "End that thread before the program ends, or start it with daemon=True."
        return [clue("code.deadlock", _LIKELY, ", and the thread does nothing", remedy, _SAME_LINE)]
    if kind == "lock" and main.timed is False and not other_python_threads(focus):
        remedy = (
            "Release the lock before it is taken again, or use threading.RLock. For a queue or an event, find out why "
            "the thread that should serve it is gone."
        )
        return [clue("code.deadlock", DECISIVE, ", and no other thread is left that could release it", remedy)]
    if kind in ("lock", "thread", "shared_lock", "child", "pipe"):
        return [clue("code.deadlock", _LIKELY, ", and nobody is working towards that", _REMEDIES[kind], _SAME_LINE)]
    if kind == "file":
        return [
            clue("resource.storage", STRONG, ", and nothing moves"),
            clue("platform.driver_bug", HINT * focus.process.uses_gpu),
        ]
    if kind == "gpu":
        test = "Run with CUDA_LAUNCH_BLOCKING=1: the stack then shows the launch that does not end."
        remedy = "Find the kernel that was launched before this line; a loop or a barrier in it never finishes."
        return [
            clue("code.kernel_bug", 1.5 * HINT, ", which shows no work; a kernel may never end", remedy, test),
            clue("platform.driver_bug", HINT),
            clue("hardware.gpu", HINT),
        ]
    if kind == "socket":
        remedy = "Check the service that it waits for, and give the call a timeout."
        return [
            clue("code.deadlock", 2 * HINT, ", and no data comes", remedy, _SAME_LINE),
            clue("network.fabric", HINT),
        ]
    remedy = "Find what that line waits for. If the pause is intended, raise --hang-timeout."
    return [clue("code.deadlock", 2 * HINT, "", remedy, _SAME_LINE)]


def describe_graph(graph: WaitGraph) -> str:
    """Say in a sentence who is being waited for, and what that one does."""
    calls = [calls[0] for calls in graph.calls.values()]
    waiters = " and ".join(
        f"{who(*waiting)} {'waits' if len(waiting) == 1 else 'wait'} in {text}"
        for text, waiting in group_calls(calls, with_place=not graph.awaited).items()
    )
    waiters = shorten(waiters, 600)
    if graph.nodes and (missing := describe_missing(graph, graph.nodes)):
        return f"{missing}; {waiters}" if waiters else missing
    if graph.rendezvous:
        return f"{waiters}: {graph.rendezvous.text}"
    if not graph.awaited:
        unseen = f"; {name_ranks(graph.unseen_ranks)} cannot be seen from here" if graph.unseen_ranks else ""
        return waiters + unseen
    awaited = next((each for each in graph.awaited if each.light_work), graph.awaited[0])
    focus = graph.focus(awaited)
    place = location(focus.stack) or location(awaited.stack)
    state = describe(focus) + (f" at {place}" if place else "")
    if focus is not awaited:
        below = f"its worker (pid {focus.process.pid})" if is_loader_worker(focus) else who(focus.process)
        state = f"{awaited.wait.text}: {below} is {state}"
    others = [(worker, work) for worker, work in graph.workers if worker not in (awaited, focus)]
    if others and len(others) == len(graph.workers):
        state += f", while {who(others[0][0].process)} is {others[0][1]}"
    name = who(awaited.process)
    if isinstance(awaited.process, RemoteProcess) and awaited.process.rank is not None:
        name += f" on {awaited.process.node.host}"
    return f"{waiters} for {name}, which is {state}" if calls else f"{name} is {state}"
