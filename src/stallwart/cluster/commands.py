"""The coordinator's commands, and the choice of the node that is to diagnose. A successor starts from the same log."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from msgspec import structs

from stallwart.analysis.remote import RemoteProcess
from stallwart.analysis.wait_graph import WaitGraph
from stallwart.cluster.members import Member
from stallwart.cluster.messages import (
    CoordinatorState,
    DiagnoseCommand,
    NodeCommand,
    NodeEvidence,
    SharedDiagnosis,
    commands_of_the_attempt,
    ends_the_run,
)
from stallwart.cluster.store import SharedStore
from stallwart.diagnosis import Incident
from stallwart.evidence.nodes import JobNodes
from stallwart.policy.stop import Scope

Kind = TypeVar("Kind")
_log = logging.getLogger(__name__)


class CommandLog:
    """Sends the coordinator's questions and commands, and remembers those of this attempt."""

    def __init__(
        self, store: SharedStore, state: CoordinatorState, past: list[NodeCommand], environment: Mapping[str, str]
    ) -> None:
        self.state = state
        self._store, self._environment = store, environment
        self._commands: list[tuple[NodeCommand, float]] = []
        """Those of this attempt, and when they were given."""
        self._asked_at: float | None = None
        self._diagnosed = 0
        self._ended_at: float | None = None
        for command in past:
            self._note(command)

    @property
    def _job(self) -> str:
        assert self.state.job
        return self.state.job

    def last(self, kind: type[Kind]) -> Kind | None:
        return next((command for command, _ in reversed(self._commands) if isinstance(command, kind)), None)

    def age_of(self, command: NodeCommand) -> float:
        return next(time.monotonic() - at for each, at in self._commands if each is command)

    def send(self, command: NodeCommand) -> None:
        number = self.state.orders + 1
        # A coordinator before us may have sent a command that it did not live to announce. That one stands.
        given = (
            command if self._store.give_command(self._job, number, command) else self._store.command(self._job, number)
        )
        if given:
            _log.debug("command %d to all nodes: %s", number, given)
            self.state.orders, self._asked_at = number, None
            self._note(given)

    @property
    def seconds_since_the_end(self) -> float:
        return time.monotonic() - self._ended_at if self._ended_at else 0

    def _note(self, command: NodeCommand) -> None:
        self._ended_at = time.monotonic() if ends_the_run(command) else None
        self._commands = commands_of_the_attempt(self._commands, command, (command, time.monotonic()))

    @property
    def is_asking(self) -> bool:
        return self._asked_at is not None

    def has_answers(self, members: list[Member], timeout: float) -> bool:
        """Ask everyone for a fresh snapshot, and say whether those are in. A cached answer cannot pass for one."""
        if self._asked_at is None:
            self.state.ask, self._asked_at = self.state.ask + 1, time.monotonic()
        return not self.awaits_answers(members, timeout)

    def awaits_answers(self, members: list[Member], timeout: float) -> bool:
        late = [member for member in members if member.present and member.status.answered < self.state.ask]
        if self._asked_at is None or not late:
            return False
        return time.monotonic() - self._asked_at < timeout + 2 * max(member.heartbeat.interval for member in late)

    def drop_question(self) -> None:
        self._asked_at = None

    def ask_for_diagnosis(self, command: DiagnoseCommand, evidence: NodeEvidence) -> None:
        assert command.speaker
        unanswered = self.awaits_diagnosis
        command.verdict = unanswered.verdict if unanswered else self.state.orders + 1
        self._store.hand_over(self._job, command.verdict, command.speaker, evidence)
        self.send(command)

    def adopt(self, host: str, incident: Incident, stop: Scope) -> None:
        number = self.state.orders + 1
        self._store.share_diagnosis(self._job, number, SharedDiagnosis(host=host, incident=incident))
        self.send(DiagnoseCommand(verdict=number, stop=stop))

    @property
    def awaits_diagnosis(self) -> DiagnoseCommand | None:
        command = next(
            (each for each, _ in reversed(self._commands) if isinstance(each, DiagnoseCommand) and each.speaker), None
        )
        if command and command.verdict > self._diagnosed and self._store.verdict(self._job, command.verdict):
            self._diagnosed = command.verdict
        return command if command and command.verdict > self._diagnosed else None

    def why_ending(self, *, warned: bool) -> str | None:
        """Only the coordinator asks Slurm, which thousands of nodes must not do at once."""
        if "SLURM_JOB_ID" not in self._environment:
            return None
        from stallwart.scheduler.slurm import why_ending

        return why_ending(self._environment, warned=warned)


@dataclass
class EarlierState:
    """How the job stood before anything failed."""

    graph: WaitGraph
    names: list[str]
    snapshots: dict[str, float | None]
    length: float
    was_stuck: bool
    near_timeout: bool
    at: float


def node_at_fault(graph: WaitGraph, members: list[Member]) -> Member | None:
    """Return the member with the process at fault. It has that process's output, kernel log and GPU."""
    suspect = next(iter(graph.at_fault), None)
    if not (isinstance(suspect, RemoteProcess) and graph.nodes):
        return None
    return next(each for each, node in zip(members, graph.nodes.members, strict=True) if node is suspect.node)


def request_diagnosis(
    commands: CommandLog, members: list[Member], wanted: Member | None, nodes: JobNodes, command: DiagnoseCommand
) -> None:
    speaker = _reporting_node(members, wanted)
    _hand_over(commands, speaker, [member.name for member in members], nodes, command, speaker.status.looked)


def request_earlier_diagnosis(
    commands: CommandLog,
    members: list[Member],
    earlier: EarlierState,
    timed_out: str | None,
    stop: Scope,
    older_than: float,
) -> None:
    assert earlier.graph.nodes
    by_name = {member.name: member for member in members}
    speaker = _reporting_node(
        members, node_at_fault(earlier.graph, [by_name.get(name) or members[0] for name in earlier.names])
    )
    nodes = structs.replace(earlier.graph.nodes, timed_out=timed_out)
    command = DiagnoseCommand(occasion="stall", stop=stop, older_than=older_than, stalled_for=earlier.length)
    _hand_over(commands, speaker, earlier.names, nodes, command, earlier.snapshots.get(speaker.name))


def _reporting_node(members: list[Member], wanted: Member | None) -> Member:
    return wanted if wanted and wanted.present else next(member for member in members if member.present)


def _hand_over(
    commands: CommandLog,
    speaker: Member,
    names: list[str],
    nodes: JobNodes,
    command: DiagnoseCommand,
    looked: float | None,
) -> None:
    marked = [structs.replace(node, here=name == speaker.name) for name, node in zip(names, nodes.members, strict=True)]
    command.speaker = speaker.name
    commands.ask_for_diagnosis(command, NodeEvidence(nodes=structs.replace(nodes, members=marked), looked=looked))
