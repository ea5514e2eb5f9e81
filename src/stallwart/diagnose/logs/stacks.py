"""Reads where each process of a hung job stands, and picks the one that is not merely waiting for the others."""

from dataclasses import dataclass

from msgspec import structs

from stallwart.assessment import ALL_IN_COLLECTIVE, STRONG, Clue
from stallwart.diagnose.knowledge import Knowledge, Rule
from stallwart.diagnose.logs.failures import ClueCounter
from stallwart.diagnose.logs.ranks import RankTable, brief, is_users, location_in
from stallwart.diagnosis import Citation, Party
from stallwart.evidence.log import LineSource, LogEvidence, LogFrame, Stack


@dataclass
class StackPosition:
    """The thread of one process that does the job's work."""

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


def find_stands(logs: list[LogEvidence], roster: RankTable, knowledge: Knowledge) -> list[StackPosition]:
    stands = []
    for log in logs:
        processes: dict[object, list[Stack]] = {}
        for stack in log.stacks:
            processes.setdefault((stack.process, stack.writer), []).append(stack)
        # Ctrl-C makes each process print where it was, and people paste such frames without the last line.
        for event in log.events:
            if event.exception in ("KeyboardInterrupt", None) and event.frames:
                processes[event.line] = [Stack(line=event.line, writer=event.writer, frames=event.frames)]
        for stacks in processes.values():
            threads = [_read(log, stack, roster, knowledge) for stack in stacks]
            stands.append(max(threads, key=_importance))
    latest = {stand.writer.pid or id(stand): stand for stand in stands}
    return [stand for stand in latest.values() if not stand.is_idle]


def _read(log: LogEvidence, stack: Stack, roster: RankTable, knowledge: Knowledge) -> StackPosition:
    """The innermost frame with a specific rule decides. A bare wait counts only if no caller says what it is for."""
    matches = [(rule, frame) for frame in stack.frames for rule in knowledge.match_frame(str(frame)) if not rule.when]
    specific = [(rule, frame) for rule, frame in matches if not rule.vague and rule.role != "noise"]
    rule, frame = next(iter(specific or matches), (None, stack.frames[0]))
    stand = StackPosition(log, stack, roster.complete(log, stack.writer), rule, frame)
    if stand.tagged("loader_worker"):
        # Further out, a forked worker still has its parent's frames.
        own = stack.frames[: stack.frames.index(frame)]
        stand.stack = structs.replace(stack, frames=[*own, frame])
        stand.is_idle = not any("fetch" in each.file or is_users(each) for each in own)
    stand.is_idle |= stand.tagged("bystander")
    return stand


def _importance(stand: StackPosition) -> tuple[bool, bool, bool, int]:
    is_specific = stand.rule is not None and not stand.rule.vague
    is_main = "MainThread" in stand.stack.thread or stand.stack.thread.startswith("Current")
    return stand.location is not None or (is_main and stand.is_idle), is_main, is_specific, len(stand.stack.frames)


def weigh_stands(stands: list[StackPosition], tally: ClueCounter) -> tuple[StackPosition | None, list[Party]]:
    """Count what the stacks show, and return the process to blame, if one stands out."""
    waiting = [stand for stand in stands if stand.tagged("waits_for_peers")]
    others = [stand for stand in stands if not stand.tagged("waits_for_peers")]
    suspects = others or _odd_ones(waiting, tally)
    for stand in others or waiting:
        if stand.rule:
            tally.count(stand.rule, stand.citation())
            if stand.rule.strength >= STRONG:
                tally.establish("explained")
        else:
            tally.establish("stack_in_own_code", stand.citation())
    if waiting and others:
        tally.establish("late_rank", others[0].citation())
    workers = [stand for stand in suspects if stand.tagged("loader_worker")]
    is_clear = len(workers or suspects) == 1 or (bool(waiting) and 0 < len(suspects) < len(stands))
    culprit = (workers or suspects)[0] if is_clear else None
    return culprit, _parties(stands, culprit)


def _odd_ones(waiting: list[StackPosition], tally: ClueCounter) -> list[StackPosition]:
    places: dict[str | None, list[StackPosition]] = {}
    for stand in waiting:
        places.setdefault(stand.location, []).append(stand)
    groups = sorted(places.values(), key=len)
    if len(groups) > 1:
        evidence = [groups[0][0].citation(), groups[-1][0].citation()]
        summary = "The ranks wait for each other at different places in the code."
        tally.clues.append(
            Clue(cause="code.collective_mismatch", weight=STRONG + 1, evidence=evidence, summary=summary)
        )
        return groups[0] if len(groups[0]) < len(groups[-1]) else []
    if len(waiting) > 1:
        tally.establish(ALL_IN_COLLECTIVE, waiting[0].citation())
    return waiting if len(waiting) == 1 else []


def _parties(stands: list[StackPosition], culprit: StackPosition | None) -> list[Party]:
    parties: dict[object, Party] = {}
    for stand in sorted(stands, key=lambda stand: stand is not culprit):
        doing = "fetching a sample" if stand.tagged("loader_worker") else f"in {stand.frame.function or stand.frame}"
        party = Party(role="other", state=doing, location=stand.location)
        if stand is culprit:
            party.role, party.stack = "culprit", brief(stand.stack.frames)
        elif stand.tagged("waits_for_peers"):
            party.role = "waiting"
        party = parties.setdefault((party.role, party.state, party.location), party)
        party.ranks += [] if stand.writer.rank is None else [stand.writer.rank]
        party.pids += [] if stand.writer.pid is None else [stand.writer.pid]
    for party in parties.values():
        if len(party.pids) > 1 and not party.ranks:
            party.name = f"{len(party.pids)} processes"
    return list(parties.values())
