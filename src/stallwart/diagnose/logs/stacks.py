"""Reads where each process of a hung job is, and picks the one that is not just waiting for the others."""

from dataclasses import dataclass

from msgspec import structs

from stallwart.analysis.calls import odd_side
from stallwart.assessment import ALL_IN_COLLECTIVE, HINT, STRONG, Clue
from stallwart.diagnose.knowledge import Rule
from stallwart.diagnose.logs.context import LogAnalysis
from stallwart.diagnose.logs.failures import group_by
from stallwart.diagnose.logs.ranks import brief, is_users, location_in
from stallwart.diagnose.mistakes import BACKWARD, Suspect, find_mistake, name_mistake
from stallwart.diagnosis import Citation, Party
from stallwart.evidence.log import LineSource, LogEvidence, LogFrame, Stack
from stallwart.util.text import name_ranks

_MOST_SUSPECTS = 16


@dataclass
class StackPosition:
    """Where one process is, by the stack of the thread that does the job's work."""

    log: LogEvidence
    stack: Stack
    writer: LineSource
    rule: Rule | None
    frame: LogFrame
    is_idle: bool = False
    """A launcher, or a worker that has nothing to do."""

    def tagged(self, tag: str) -> bool:
        return self.rule is not None and tag in self.rule.tags

    @property
    def location(self) -> str | None:
        return location_in(self.stack.frames)

    def citation(self) -> Citation:
        caller = f", from {self.location}" if self.location and self.location != str(self.frame) else ""
        return Citation(source=self.log.source, line=self.stack.line, text=f"{self.frame}{caller}")


def _find_positions(analysis: LogAnalysis) -> list[StackPosition]:
    positions = []
    for log in analysis.logs:
        processes = group_by(log.stacks, lambda stack: (stack.process, stack.writer))
        # Ctrl-C makes each process print where it was, and people paste such frames without the last line.
        interrupted = (event for event in log.events if event.exception in ("KeyboardInterrupt", None) and event.frames)
        for event in {event.line: event for event in interrupted}.values():
            processes.append([Stack(line=event.line, writer=event.writer, frames=event.frames)])
        positions += [max((_read(analysis, log, stack) for stack in threads), key=_importance) for threads in processes]
    latest = {position.writer.pid or id(position): position for position in positions}
    return [position for position in latest.values() if not position.is_idle]


def _read(analysis: LogAnalysis, log: LogEvidence, stack: Stack) -> StackPosition:
    """The innermost frame with a specific rule decides. A bare wait counts only if no caller says what it is for."""
    rules_for = analysis.knowledge.match_frame
    matches = [(rule, frame) for frame in stack.frames for rule in rules_for(str(frame)) if not rule.when]
    specific = [(rule, frame) for rule, frame in matches if not rule.vague and rule.role != "noise"]
    rule, frame = next(iter(specific or matches), (None, stack.frames[0]))
    position = StackPosition(log, stack, analysis.table.complete(log, stack.writer), rule, frame)
    if position.tagged("loader_worker"):
        # Further out, a forked worker still has its parent's frames.
        own = stack.frames[: stack.frames.index(frame)]
        position.stack = structs.replace(stack, frames=[*own, frame])
        position.is_idle = not any("fetch" in each.file or is_users(each) for each in own)
    position.is_idle |= position.tagged("bystander")
    return position


def _importance(position: StackPosition) -> tuple[bool, bool, bool, int]:
    is_specific = position.rule is not None and not position.rule.vague
    is_main = "MainThread" in position.stack.thread or position.stack.thread.startswith("Current")
    is_telling = position.location is not None or (is_main and position.is_idle)
    return is_telling, is_main, is_specific, len(position.stack.frames)


def compare_stacks(analysis: LogAnalysis) -> None:
    """Count what the stacks show, and blame the process that stands out, if one does."""
    positions, tally = _find_positions(analysis), analysis.tally
    if analysis.result.symptom != "hang" and len(positions) < 2:
        return  # the stack of the rank that reports a timeout says nothing of the one that caused it
    waiting = [position for position in positions if position.tagged("waits_for_peers")]
    others = [position for position in positions if not position.tagged("waits_for_peers")]
    suspects = others or _odd_ones(waiting, analysis)
    for position in others or waiting:
        if position.rule:
            tally.count(position.rule, position.citation())
            if position.rule.strength >= STRONG:
                tally.establish("explained")
        else:
            tally.establish("stack_in_own_code", position.citation())
    if waiting and others:
        tally.establish("late_rank", others[0].citation())
    workers = [position for position in suspects if position.tagged("loader_worker")]
    is_clear = len(workers or suspects) == 1 or (bool(waiting) and 0 < len(suspects) < len(positions))
    culprit = (workers or suspects)[0] if is_clear else None
    parties = _parties(positions, culprit)
    if others and (culprit or len(parties) == 1):  # any other may be a victim, as a producer at a full queue is
        _name_mistake_of(culprit or others[0], analysis)
    if culprit or not analysis.result.parties:
        analysis.result.parties = parties
    if culprit:
        analysis.blame(culprit.writer, culprit.location)
    elif len(parties) == 1:
        analysis.blame(LineSource(), parties[0].location)


def _name_mistake_of(position: StackPosition, analysis: LogAnalysis) -> None:
    if found := find_mistake([_as_suspect([position], "stuck")], analysis.knowledge):
        cause, strength = (position.rule.favourite, position.rule.strength) if position.rule else (None, 0)
        # It must outweigh the frame's own rule, since the words of the strongest clue are shown.
        clue = Clue(cause=cause or "code.deadlock", weight=strength + HINT, evidence=[position.citation()])
        name_mistake(clue, *found)
        analysis.tally.clues.append(clue)


def _as_suspect(side: list[StackPosition], *facts: str) -> Suspect:
    first, ranks = side[0], [each.writer.rank for each in side if each.writer.rank is not None]
    own = first.stack.process, first.stack.writer
    threads = [each for each in first.log.stacks if (each.process, each.writer) == own]
    # The position of a worker lacks the frames of its parent, which show the fork.
    whole = next((each for each in threads if each.line == first.stack.line), first.stack)
    suspect = Suspect(list(map(str, whole.frames)), set(facts))
    suspect.facts |= {"only_thread"} if len(threads) == 1 else set()
    if ranks or first.writer.pid:
        suspect.words["who"] = name_ranks(ranks) if ranks else f"the process {first.writer.pid}"
    if first.location:
        suspect.words["place"] = first.location.partition(" in ")[0]
    return suspect


def _in_backward(position: StackPosition) -> bool:
    return any(BACKWARD.search(str(frame)) for frame in position.stack.frames)


def _odd_ones(waiting: list[StackPosition], analysis: LogAnalysis) -> list[StackPosition]:
    tally, groups = analysis.tally, sorted(group_by(waiting, lambda position: position.location), key=len)
    if len(groups) > 1:
        odd = odd_side(waiting, [position.location for position in waiting], _in_backward)
        usual = next(group for group in groups[::-1] if not odd or group[0] is not odd[0])
        sides = [odd] if odd else groups[:_MOST_SUSPECTS]
        facts = ["mismatch", *["others_in_backward"] * (bool(odd) and _in_backward(usual[0]))]
        suspects = [_as_suspect(side, *facts) for side in sides]
        for suspect, side in zip(suspects, sides, strict=True):
            other = next(group for group in groups[::-1] if group[0] is not side[0])
            suspect.others = list(map(str, other[0].stack.frames))
        evidence = [sides[0][0].citation(), usual[0].citation()]
        summary = "The ranks wait for each other at different places in the code."
        clue = Clue(cause="code.collective_mismatch", weight=STRONG + 1, evidence=evidence, summary=summary)
        if found := find_mistake(suspects, analysis.knowledge):
            name_mistake(clue, *found)
            odd = next(side for side, suspect in zip(sides, suspects, strict=True) if suspect is found[1])
        tally.clues.append(clue)
        return odd
    if len(waiting) > 1:
        tally.establish(ALL_IN_COLLECTIVE, waiting[0].citation())
    return waiting if len(waiting) == 1 else []


def _parties(positions: list[StackPosition], culprit: StackPosition | None) -> list[Party]:
    parties: dict[object, Party] = {}
    for position in sorted(positions, key=lambda position: position is not culprit):
        function = position.frame.function or position.frame
        doing = "fetching a sample" if position.tagged("loader_worker") else f"in {function}"
        party = Party(role="other", state=doing, location=position.location)
        if position is culprit:
            party.role, party.stack = "culprit", brief(position.stack.frames)
        elif position.tagged("waits_for_peers"):
            party.role = "waiting"
        party = parties.setdefault((party.role, party.state, party.location), party)
        party.ranks += [] if position.writer.rank is None else [position.writer.rank]
        party.pids += [] if position.writer.pid is None else [position.writer.pid]
    for party in parties.values():
        if len(party.pids) > 1 and not party.ranks:
            party.name = f"{len(party.pids)} processes"
    return list(parties.values())
