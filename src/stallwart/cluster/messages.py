"""What the supervisors of one job write for each other.

A time whose name ends in `_at` is on the writer's monotonic clock, and means something only beside its `now`.
"""

from typing import Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stallwart.diagnosis import Incident, Workaround
from stallwart.evidence.job import Occasion
from stallwart.evidence.nodes import Nodes, Sight
from stallwart.privacy import gate

SCHEMA = 1
OWN, ABORTED, CONSEQUENCE = range(3)
"""How likely a failure is to be the node's own. NCCL's watchdog aborts a rank for the faults of others."""
Scope = Literal["nothing", "failed_ranks", "ranks", "everything"]
TiesKind = Literal["unknown", "coupled", "independent"]
Message = TypeVar("Message")
Kept = TypeVar("Kept")
_KEPT_ORDERS = 16


class Trouble(Struct, kw_only=True, omit_defaults=True):
    """The first failure on a node."""

    time: float
    grade: int
    rank: int | None = None
    timed_out: bool = False
    minor: bool = False
    """The job may well go on: programs end their own workers, and scripts try things that may fail."""
    verdict: int = 0
    """The one that covers it."""


class Vote(Struct, kw_only=True, omit_defaults=True):
    veto: str | None = None
    hopeless: str | None = None
    """Why this node sees no use in a restart. Another may have seen the progress that it has not."""
    workarounds: list[Workaround] = []
    proposal: Workaround | None = None
    replaces_gpu: bool = False


class Status(Struct, kw_only=True, omit_defaults=True):
    ties: TiesKind = "unknown"
    ranks: list[int] = []
    world_size: int | None = None
    steps: int = 0
    progress_at: float
    worked_at: float
    hang_timeout: float
    step_seconds: float | None = None
    warn_only: bool = False
    restarts: bool = False
    aloof: bool = False
    """It follows no orders: its watching has failed, or its command ended before the job was known to be one."""
    paused: bool = False
    looked: float | None = None
    """The time of the look that the sight shows."""
    answered: int = 0
    obeyed: int = 0
    trouble: Trouble | None = None
    cancelled_by: str | None = None
    cancelled: float = 0
    exit_status: int | None = None
    vote: Vote | None = None
    left: bool = False
    incident: Incident | None = None
    """What it diagnosed while aloof."""


class Summary(Struct, kw_only=True, omit_defaults=True):
    """Each supervisor replaces its own at every beat."""

    schema: int
    name: str
    host: str
    job: str | None = None
    task: int | None = None
    tasks: int | None = None
    elastic: bool = False
    beat: int
    interval: float
    """The next one is due within this."""
    now: float
    clock: float
    status: Status
    sight: msgspec.Raw = msgspec.Raw(b"null")


class Bulletin(Struct, kw_only=True, omit_defaults=True):
    """The leader replaces it at every beat. Its size does not depend on the job's."""

    schema: int
    leader: str
    job: str | None = None
    beat: int = 0
    interval: float = 0
    members: int = 1
    coupled: bool = False
    complete: bool = False
    """Every rank is accounted for, so a command with no known ties is no part of the job."""
    urgent: bool = False
    idle: bool = False
    """Nobody is known to work, so a verdict may be on its way."""
    ask: int = 0
    """Rises when the leader wants a fresh, close look from everyone."""
    orders: int = 0
    resigned: bool = False
    closed: bool = False
    """The run is over."""


class Judge(Struct, kw_only=True, omit_defaults=True, tag=True):
    """One node is to diagnose, and all are to take its verdict."""

    verdict: int = 0
    speaker: str | None = None
    """None if the verdict has been asked for before."""
    occasion: Occasion = "failure"
    stop: Scope = "nothing"
    older_than: float = 0
    """Younger ranks belong to a launcher's next attempt."""
    stalled_for: float = 0
    idle_for: float | None = None
    last_work: str | None = None


class Cancelled(Struct, kw_only=True, omit_defaults=True, tag=True):
    """Every node was told to end."""

    speaker: str
    reason: str | None = None


class Ended(Struct, kw_only=True, omit_defaults=True, tag=True):
    """The command has ended on every node that is still heard."""

    speaker: str
    failed: bool
    may_restart: bool


class Decision(Struct, kw_only=True, omit_defaults=True, tag=True):
    reason: str | None = None
    """Why not to restart."""
    workarounds: list[Workaround] = []
    proposal: Workaround | None = None


Order = Judge | Cancelled | Ended | Decision
"""Each is a numbered file that only one writer can make, so two leaders cannot disagree."""


class Dossier(Struct, kw_only=True):
    """What the leader hands to the node that is to diagnose."""

    nodes: Nodes
    looked: float | None = None
    """Which of that node's looks belongs with these."""


class Verdict(Struct, kw_only=True, omit_defaults=True):
    host: str
    incident: Incident
    folder: str | None = None
    hosts_at_fault: list[str] = []


def ends_the_run(order: Order) -> bool:
    return not order.may_restart if isinstance(order, Ended) else isinstance(order, Decision) and bool(order.reason)


def orders_of_the_attempt(earlier: list[Kept], order: Order, entry: Kept) -> list[Kept]:
    """Add the entry for an order to those before it. A decision on a restart begins a new attempt."""
    return [] if isinstance(order, Decision) else [*earlier, entry][-_KEPT_ORDERS:]


def encode(message: object) -> bytes:
    return msgspec.json.encode(_without_secrets(message))


def _without_secrets(message: object) -> object:
    """Only the parts with a job's text. Names, ids and workarounds must arrive as they are, and a beat stay cheap."""
    if isinstance(message, Sight):
        subjects, any_work, excuse = gate.clean((message.subjects, message.any_work, message.excuse))
        return replace(message, subjects=subjects, any_work=any_work, excuse=excuse)
    if isinstance(message, Summary) and (message.status.incident or message.status.vote):
        status = replace(message.status, incident=gate.clean(message.status.incident))
        if vote := status.vote:
            status.vote = replace(vote, veto=gate.clean(vote.veto), hopeless=gate.clean(vote.hopeless))
        return replace(message, status=status)
    if isinstance(message, Verdict):
        return replace(message, incident=gate.clean(message.incident))
    if isinstance(message, Judge):
        return replace(message, last_work=gate.clean(message.last_work))
    return replace(message, reason=gate.clean(message.reason)) if isinstance(message, Decision) else message


def decode(data: bytes | msgspec.Raw | None, kind: type[Message]) -> Message | None:
    """Return None for what is missing, damaged or from a release that we cannot read."""
    try:
        message = msgspec.json.decode(data, type=kind) if data else None
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
    return message if getattr(message, "schema", SCHEMA) == SCHEMA else None
