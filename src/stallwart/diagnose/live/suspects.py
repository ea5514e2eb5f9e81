"""Describes the processes of a live hang for the mistakes in the knowledge base: their frames, threads and branches."""

import os
import re

from stallwart.analysis.activity import Activity
from stallwart.analysis.calls import Call, Mismatch, times_made_before
from stallwart.analysis.frames import location, python_frames
from stallwart.analysis.parties import who
from stallwart.analysis.wait_graph import WaitGraph, other_python_threads
from stallwart.analysis.waits import lock_file_of
from stallwart.diagnose.logs.failures import group_by
from stallwart.diagnose.mistakes import BACKWARD, Suspect
from stallwart.evidence.job import Frame, JobEvidence, Process, SourceLine
from stallwart.util.text import shorten

# `local_rank != -1` only asks whether the job is distributed.
_TESTS_THE_RANK = re.compile(
    r"(?<!lora_)(?<!low_)rank(?![a-z]| (?:[!=]= -1|> -1|>= 0|is (?:not )?None))"
    r"|is_\w*(main|master|zero|primary|chief)|(main|master)_process|process_index",
    re.IGNORECASE,
)
_FRAMES_THAT_TELL_A_THREAD = 6
Lines = dict[tuple[str, int], SourceLine]


def sides_of(mismatch: Mismatch, job: JobEvidence) -> list[tuple[Suspect, list[Call]]]:
    """Return the odd side, or all if none is odd.

    A side that calls from a thread may be at fault too, and so may a few ranks that go through routine code alone.
    """
    odd, lines = set(mismatch.odd), _by_place(job)
    sides = group_by(mismatch.calls, lambda call: (call.operation, location(call.stack), call in odd))
    found, alone = [], []
    for side in sides:
        other = max((each for each in sides if each is not side), key=len, default=None)
        suspect = _describe_side(side, other[0] if other else None, lines)
        suspect.facts |= _facts_of_mismatch(mismatch)
        is_from_thread = "background_thread" in suspect.facts and "rank_branch" not in suspect.facts
        if not odd or side[0] in odd or is_from_thread:
            found.append((suspect, side))
        elif "rank_branch" in suspect.facts and len(side) <= len(odd) and not mismatch.is_cycle:
            alone.append((suspect, side))
    return found if any("rank_branch" in suspect.facts for suspect, _ in found) else found + alone


def _facts_of_mismatch(mismatch: Mismatch) -> set[str]:
    calls = mismatch.calls
    pairs = {(call.rank, call.peer, call.sends): call.tag for call in calls if call.peer is not None}
    signs = {
        "roots_differ": mismatch.roots_differ,
        "tags_differ": any(
            pairs.get((peer, rank, not sends), tag) != tag for (rank, peer, sends), tag in pairs.items()
        ),
        "transfer_cycle": mismatch.is_cycle and all(call.point_to_point for call in calls),
        "group_cycle": mismatch.is_cycle and all(call.entry and not call.point_to_point for call in calls),
        "all_make_groups": all(call.operation == "new_group" for call in calls),
    }
    return {fact for fact, holds in signs.items() if holds}


def _describe_side(side: list[Call], other: Call | None, lines: Lines) -> Suspect:
    call = side[0]
    stack = [] if call.has_moved_on else _whole_stack(call)
    thread = thread_of(call)
    frames = call.entry.stack if thread and call.entry else stack
    suspect = of_stack([each.process for each in side], frames, "mismatch")
    other_stack = _whole_stack(other) if other else frames
    suspect.others = frame_texts(other_stack)
    suspect.words |= {"operation": call.operation} if call.operation else {}
    signs = {
        "background_thread": thread is not None,
        "new_call": call.entry is not None and bool(call.entry.stack) and not times_made_before(call),
        "others_in_backward": other is not None and _in_backward(other) and not _in_backward(call),
        "steps_ahead": other is not None and call.process.steps > other.process.steps > 0,
        "have_a_group": _have_a_smaller_group(side),
    }
    suspect.facts |= {fact for fact, holds in signs.items() if holds}
    if other:
        _add_control_flow(suspect, stack, other_stack, lines)
    return suspect


def _have_a_smaller_group(side: list[Call]) -> bool:
    ranks, used = sorted(call.rank for call in side), side[0].group
    is_larger = used is not None and len(used.ranks) > len(ranks) > 1
    return is_larger and any(sorted(group.ranks) == ranks for group in side[0].process.groups)


def of_stack(processes: list[Process], stack: list[Frame], *facts: str) -> Suspect:
    place = (location(stack) or "").partition(" in ")[0]
    return Suspect(frame_texts(stack), set(facts), {"who": who(*processes)} | ({"place": place} if place else {}))


def frame_texts(stack: list[Frame]) -> list[str]:
    return [f"{f.file} in {f.function}" if f.native else f"{f.file}:{f.line} in {f.function}" for f in stack]


def of_blocker(subject: Activity, focus: Activity, graph: WaitGraph, job: JobEvidence) -> Suspect:
    """`focus` is the process below `subject` in which it is held up, or itself."""
    suspect = of_stack([focus.process], focus.stack, "busy" if graph.workers else "stuck")
    since, lines = job.look.time - job.stalled_for - 10, _by_place(job)
    endings = (each.ending for each in graph.snapshot.processes if each.parent == focus.process.pid and each.ending)
    parent = graph.activities.get(focus.process.parent)
    signs = {
        "child_died": any(ending.time > since and ending.status and not ending.by_us for ending in endings),
        "only_thread": not other_python_threads(focus),
        "writing_to_pipe": (focus.main.syscall, focus.main.target) == ("write", "pipe"),
        "parent_waits": focus is not subject and parent is not None and parent.wait.kind in ("child", "pipe"),
        "lock_file": lock_file_of(focus.held) is not None,
        "lock_held": bool(focus.held.lock_holders),
        "lock_stale": focus.held.lock_holders == [],
        "retrying": focus.wait.kind == "sleep" and any(each.fate == "handling" for each in focus.process.errors),
        "says_it_waits": focus.held.says_it_waits,
        "endless_generator": any(line.yields_for_ever for line in _known_lines(focus.stack, lines)[:1]),
    }
    suspect.facts |= {fact for fact, holds in signs.items() if holds}
    holders = " and ".join(f"{each.name} (pid {each.pid})" for each in (focus.held.lock_holders or [])[:2])
    errors = [f"{e.chain[0].type}: {e.chain[0].message}" for e in focus.process.errors if e.fate == "handling"]
    words = {"lock": lock_file_of(focus.held), "holder": holders, "error": errors and shorten(errors[0], 160)}
    suspect.words |= {name: text for name, text in words.items() if text}
    return suspect


def thread_of(call: Call) -> str | None:
    """Return the thread that has made a recorded call, unless that is the main one or autograd's."""
    issued = python_frames(call.entry.stack) if call.entry else []
    callers = _callers(issued[:_FRAMES_THAT_TELL_A_THREAD])
    for index, thread in enumerate(call.process.threads if callers else ()):
        if _callers(thread.stack)[: len(callers)] == callers:
            return f"thread {thread.name}" if index and not thread.foreign else None
    main = python_frames(call.process.threads[0].stack) if call.process.threads else []
    # A child that a thread has forked keeps that thread's frames.
    return "a background thread" if _starts_a_thread(issued) and main and not _starts_a_thread(main) else None


def _callers(stack: list[Frame]) -> list[tuple[str, int]]:
    """Without the innermost frame, which goes on to another line to wait for the call."""
    return [(frame.file, frame.line) for frame in python_frames(stack)[1:]]


def _starts_a_thread(stack: list[Frame]) -> bool:
    return any(frame.function == "_bootstrap_inner" for frame in stack[-2:])


def _whole_stack(call: Call) -> list[Frame]:
    """The recorder's stacks are cut short, and on NCCL the thread may have moved on since."""
    live = python_frames(call.process.threads[0].stack) if call.process.threads else []
    callers = _callers(call.stack)
    is_still_there = _callers(live)[: len(callers)] == callers
    return live if live and is_still_there else python_frames(call.stack)


def _in_backward(call: Call) -> bool:
    stack = call.entry.stack if call.entry else call.stack
    if call.entry and not stack:
        return call.entry.synchronous  # on a GPU, autograd's thread issues DDP's calls, and it has no Python frames
    return any(map(BACKWARD.search, frame_texts(stack)))


def _by_place(job: JobEvidence) -> Lines:
    return {(line.file, line.line): line for line in job.source}


def _known_lines(stack: list[Frame], lines: Lines) -> list[SourceLine]:
    return [lines[frame.file, frame.line] for frame in stack if (frame.file, frame.line) in lines]


def _add_control_flow(suspect: Suspect, stack: list[Frame], other: list[Frame], lines: Lines) -> None:
    """Compare two ranks from the function in which their ways part: what branch did one take, or what loop leave?"""
    own, theirs = _known_lines(stack, lines)[::-1], _known_lines(other, lines)[::-1]
    shared = next((at for at, pair in enumerate(zip(own, theirs, strict=False)) if pair[0] is not pair[1]), None)
    shared = min(len(own), len(theirs)) if shared is None else shared
    own, theirs = own[shared:], theirs[shared:]
    if not own:
        return
    common = theirs[0].branches if theirs and theirs[0].file == own[0].file else []
    branches = [branch.text for line in own for branch in line.branches if branch not in common]
    by_rank = [text for text in branches if _TESTS_THE_RANK.search(text)]
    if branches:
        suspect.facts |= {"branch", "rank_branch"} if by_rank else {"branch"}
        suspect.words["branch"] = by_rank[0] if by_rank else branches[-1]
    if skipped := next((line for line in own[1:] if line.returns), None):  # they share the outermost one's function
        suspect.facts.add("after_return")
        suspect.words["jumps"] = " or ".join(f"{os.path.basename(skipped.file)}:{at}" for at in skipped.returns[:3])
    is_further_on = bool(theirs) and theirs[0].file == own[0].file and theirs[0].line < own[0].line
    if by_rank or not is_further_on or ("others_in_backward" not in suspect.facts and not _is_in_forward(other)):
        return
    around = {loop.line for loop in own[0].loops}
    left = [(line, loop) for line in theirs for loop in line.loops if line is not theirs[0] or loop.line not in around]
    for line, loop in left[:1]:
        name = os.path.basename(line.file)
        signs = {"left_loop": True, "loop_skips": loop.skips, "loop_breaks": loop.breaks}
        suspect.facts |= {fact for fact, holds in signs.items() if holds}
        jumps = " or ".join(f"{name}:{number}" for number in sorted({*loop.skips, *loop.breaks})[:3])
        suspect.words |= {"loop": f"{name}:{loop.line}", "jumps": jumps}


def _is_in_forward(stack: list[Frame]) -> bool:
    return any(frame.function == "_call_impl" and frame.file.endswith("/nn/modules/module.py") for frame in stack)
