"""What the tasks write to each other. The directory holds, for meeting 7:

    7.json                      Minutes, which the chair rewrites every second
    7/members/TOKEN             Member
    7/STEP/orders/TOKEN         Order
    7/STEP/calls/TOKEN          Call, to the task of that token from its partner
    7/STEP/answers/TOKEN        Readiness or Half

Only the chair lists a directory or reads more than a few files, so the traffic grows as the number of nodes does.
"""

from typing import Literal

from msgspec import Struct

from stallwart.evidence.fleet import Backend, FleetNode
from stallwart.evidence.machine import Outcome

LONGEST_TEST = 3
"""In timeouts, for a test that keeps moving."""


class RoundState(Struct, kw_only=True):
    chair: str
    state: Literal["open", "reported", "abandoned"] = "open"
    beat: int = 0
    step: int = 0
    status: int = 0
    missed_tasks: list[int] = []


class Registration(Struct, kw_only=True):
    task: int | None
    node: FleetNode | None
    """None when another task speaks for its host."""


class PairAssignment(Struct, kw_only=True):
    """One node's part in the test of a pair."""

    partner: str
    backend: Backend
    first_rank: int
    """The node of rank 0 listens."""
    world_size: int
    seed: int
    timeout: float


class TestCommand(Struct, kw_only=True):
    match: PairAssignment | None = None
    """None asks the node to get ready."""


class ListenerAddress(Struct, kw_only=True):
    """Where the listener waits, or that its partner is on the way. No port means that it could not listen."""

    address: str = ""
    port: int = 0


class NodeResult(Struct, kw_only=True):
    """How a test went on one of its two nodes."""

    outcome: Outcome
    detail: str | None = None
    gigabytes_per_second: float | None = None
    quiet: float = 0
    """For how many seconds nothing had happened before the end."""
