"""How each rank of a running job fares: its pace, its memory and its weights. Times of a `Pace` are seconds a step."""

from typing import Literal

from msgspec import Struct

from stallwart.diagnosis import JobWarning

Memory = Literal["host", "gpu"]


class Line(Struct, frozen=True, array_like=True):
    """A line of Python."""

    function: str
    file: str
    line: int


class SampledLine(Struct, frozen=True, array_like=True):
    """Time spent under a line of the user's and, below that, in a library other than PyTorch."""

    seconds: float
    own: Line | None
    library: Line | None = None


class TimedStep(Struct, frozen=True, array_like=True):
    """The seconds of one step. On a GPU the first three are as its stream saw them."""

    seconds: float
    collective: float = 0
    loader: float = 0
    host_loader: float = 0
    collecting: float = 0


class Pace(Struct, kw_only=True, omit_defaults=True):
    """A rank's recent steps. The slowest seventh is left out, as evaluation and saving make those."""

    step: float
    collective: float = 0
    loader: float = 0
    collecting: float = 0
    """Garbage. With `loader`, it is of all steps, since both come in bursts."""
    host_loader: float = 0
    """The wait for the loader, also where the GPU had work meanwhile."""
    without_core: float = 0
    steps: int = 0
    is_settled: bool = False
    """It rests on enough steps to be judged."""
    error: float = 0
    """The standard error of `step`."""
    collective_error: float = 0
    least_wait: float = 0
    """In collectives. That much is the transfer itself."""
    mean_wait: float = 0
    ordinary_wait: float = 0
    """With the one before: over all steps, and over all but very long ones."""
    waits_when_quick: bool = False
    """Its wait falls as its own work rises."""
    waits_begin_anew: bool = False
    """One step's wait says little about the next one's, so no lead is carried over."""
    spread: float = 0
    """The steps' standard deviation."""
    on_gpu: bool = False
    lines: list[SampledLine] = []
    worker_lines: list[SampledLine] = []
    """Of its DataLoader's workers, as shares of their time."""


class Shares(Struct, kw_only=True):
    """Of a step's time. They add up to 1."""

    compute: float
    collective: float
    loader: float


class Growth(Struct, kw_only=True, omit_defaults=True):
    """Memory that has grown steadily."""

    memory: Memory
    since_step: int
    steps: int
    seconds: float
    start: int
    now: int
    seconds_left: float | None = None
    limit: str = ""
    """Whose limit it would reach, such as "the cgroup"."""
    in_workers: bool = False


class MemoryRecord(Struct, kw_only=True, omit_defaults=True):
    """The course of one rank's memory, for an out-of-memory failure."""

    memory: Memory
    rank: int | None = None
    pid: int
    points: list[tuple[float, int, int]]
    """The time, the step or -1 outside the training, and the bytes."""
    peak: int = 0
    """The most that any earlier step had allocated."""
    in_workers: bool = False


class KeptCheckpoint(Struct, kw_only=True):
    """Our link to the last checkpoint with finite weights."""

    path: str
    original: str
    step: int


class Divergence(Struct, kw_only=True, omit_defaults=True):
    """Weights that are not finite, or steps that are all skipped. Steps count from 1."""

    kind: Literal["weights", "gradients", "no_backward"]
    first_step: int
    last_step: int
    """It began in one of the steps from the first to this."""
    loss_step: int | None = None
    """The first of them in which this rank's own loss was not finite."""
    saw_losses: bool = False
    parameter: str | None = None
    """The first that is not finite, where others still are."""
    batches: int = 0
    checkpoint: KeptCheckpoint | None = None


class GpuState(Struct, kw_only=True, omit_defaults=True):
    """The latest readings of a rank's GPU."""

    index: int
    uuid: str | None = None
    utilisation: int | None = None
    power_watts: float | None = None
    temperature: int | None = None
    memory_total: int | None = None
    is_busy: bool = False
    """It computes all the time. A kernel that only waits for another rank does not count."""
    throttled_by: str | None = None


class RankHealth(Struct, kw_only=True):
    """One process that trains. `stallwart status --json` prints these."""

    rank: int | None = None
    host: str = ""
    pid: int = 0
    world: str = ""
    """Ranks that wait for each other have the same."""
    world_size: int = 1
    step: int = 0
    step_seconds: float | None = None
    shares: Shares | None = None
    host_memory: int | None = None
    gpu_memory: int | None = None
    host_memory_trend: float | None = None
    gpu_memory_trend: float | None = None
    """With the one before: in bytes a second, over the last minute."""
    gpu: GpuState | None = None
    pace: Pace | None = None
    usual: Pace | None = None
    """Its pace when it was at its quickest."""
    growth: list[Growth] = []
    divergence: Divergence | None = None

    @property
    def name(self) -> str:
        return "the job" if self.rank is None else f"rank {self.rank}"


class EarlierPace(Struct, kw_only=True):
    """The step time of earlier runs of the same command on the same kind of machine."""

    run: str
    step_seconds: float


class HealthEvidence(Struct, kw_only=True):
    """All that a warning is made from."""

    ranks: list[RankHealth]
    earlier_pace: EarlierPace | None = None
    diverged_before: tuple[int, int] | None = None
    """The steps in which the weights of the attempt before stopped being finite."""

    @property
    def has_every_rank(self) -> bool:
        return len(self.ranks) >= max((each.world_size for each in self.ranks), default=0)


class RunStatus(Struct, kw_only=True):
    """A running job, as one supervisor writes it or as `stallwart status` joins it from all of them."""

    schema: int = 1
    id: str
    job: str = ""
    """The same for all supervisors of a job."""
    command: list[str] = []
    hosts: list[str] = []
    began_at: float = 0
    written_at: float = 0
    interval: float = 2
    writer: str = ""
    stale: bool = False
    stale_hosts: list[str] = []
    attempt: int = 1
    step: int = 0
    step_seconds: float | None = None
    recent_step_seconds: list[float] = []
    """Oldest first, a few seconds apart."""
    paused_for: float = 0
    warnings: list[JobWarning] = []
    ranks: list[RankHealth] = []


class StatusListing(Struct, kw_only=True):
    """What `stallwart status --json` prints."""

    schema: int = 1
    runs: list[RunStatus] = []
    notes: list[str] = []
