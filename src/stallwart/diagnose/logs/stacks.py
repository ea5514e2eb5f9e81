"""Reads where each process of a hung job is, and picks the one that is not just waiting for the others."""

from dataclasses import dataclass

from msgspec import structs

from stallwart.assessment import ALL_IN_COLLECTIVE, STRONG
from stallwart.diagnose.knowledge import Rule
from stallwart.diagnose.logs.context import LogAnalysis
from stallwart.diagnose.logs.failures import ClueCounter, group_by
from stallwart.diagnose.logs.ranks import brief, is_users, location_in
from stallwart.diagnosis import Citation, Party
from stallwart.evidence.log import LineSource, LogEvidence, LogFrame, Stack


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
    suspects = others or _odd_ones(waiting, tally)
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
    if culprit or not analysis.result.parties:
        analysis.result.parties = parties
    if culprit:
        analysis.blame(culprit.writer, culprit.location)
    elif len(parties) == 1:
        analysis.blame(LineSource(), parties[0].location)


def _odd_ones(waiting: list[StackPosition], tally: ClueCounter) -> list[StackPosition]:
    groups = sorted(group_by(waiting, lambda position: position.location), key=len)
    if len(groups) > 1:
        evidence = [groups[0][0].citation(), groups[-1][0].citation()]
        summary = "The ranks wait for each other at different places in the code."
        tally.add_clue("code.collective_mismatch", STRONG + 1, evidence, summary)
        return groups[0] if len(groups[0]) < len(groups[-1]) else []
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
