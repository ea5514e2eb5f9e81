"""What `doctor --nodes` finds on the nodes of a job and between them."""

from typing import Literal

from msgspec import Struct

from stallwart.evidence.machine import Machine, Outcome

SCHEMA = 1
KIND = "stallwart.fleet"
Backend = Literal["nccl", "gloo"]
Pair = tuple[str, str]


class Adapter(Struct, kw_only=True, omit_defaults=True):
    """A network interface."""

    mtu: int | None = None
    megabits: int | None = None


class RdmaPort(Struct, kw_only=True, omit_defaults=True):
    """A port of an InfiniBand or RoCE adapter."""

    name: str
    """As NCCL_IB_HCA writes it: mlx5_0:1."""
    state: str | None = None
    rate: str | None = None
    link_layer: str | None = None
    firmware: str | None = None


class Readiness(Struct, kw_only=True, omit_defaults=True):
    """Whether a node can take part in the tests, and with how many GPUs."""

    torch: bool
    gpus: int = 0
    """How many are idle and work with NCCL."""
    reason: str | None = None
    """Why PyTorch or some GPUs cannot be used."""
    broken: bool = False
    """That reason is a fault of the node."""


class FleetNode(Struct, kw_only=True, omit_defaults=True):
    """One node: its snapshot, its network adapters and its part in the tests."""

    host: str
    machine: Machine
    adapters: dict[str, Adapter] = {}
    ports: list[RdmaPort] | None = None
    readiness: Readiness | None = None
    lost: bool = False
    """It stopped answering during the tests."""


class PairTest(Struct, kw_only=True, omit_defaults=True):
    """The result of one all-reduce between two nodes."""

    hosts: Pair
    round: int
    outcome: Outcome
    detail: str | None = None
    gigabytes_per_second: float | None = None


class Attendance(Struct, kw_only=True, omit_defaults=True):
    """Which of the expected nodes did not answer."""

    folder: str
    waited: float
    absent_hosts: list[str] = []
    absent_tasks: list[int] = []
    unnamed: int = 0
    """How many more nodes were expected, whose names are not known."""
    trouble: str | None = None
    """Why the directory could not be used."""

    @property
    def is_complete(self) -> bool:
        return not (self.absent_hosts or self.absent_tasks or self.unnamed)


class Fleet(Struct, kw_only=True, omit_defaults=True):
    """All nodes and tests, as `doctor --nodes --save` writes them."""

    schema: int
    kind: str
    nodes: list[FleetNode]
    attendance: Attendance | None = None
    """None for saved snapshots."""
    backend: Backend | None = None
    """None unless tests were asked for."""
    tests: list[PairTest] = []


def fleet_of(nodes: list[FleetNode], attendance: Attendance | None = None) -> Fleet:
    return Fleet(schema=SCHEMA, kind=KIND, nodes=nodes, attendance=attendance)


def can_test(node: FleetNode, backend: Backend | None) -> bool:
    return node.readiness is not None and node.readiness.torch and (backend == "gloo" or node.readiness.gpus > 0)
