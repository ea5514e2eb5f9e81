"""The evidence of `stallwart stress`. None means that the machine does not report it."""

from typing import Literal

from msgspec import Struct

from stallwart.evidence.gpu import GpuIdentity

StressTest = Literal["gpu-memory", "compute", "transfer", "host-memory"]
Ending = Literal["finished", "stopped", "crashed", "hung", "unable"]
"""`stopped` is ended early by Stallwart. `unable` is a reason that is no fault of the hardware, such as no memory."""


class WrongWord(Struct, kw_only=True, omit_defaults=True):
    """Eight bytes, or one element of a matrix, that were not what they should be."""

    step: str
    offset: int
    """In bytes, from the start of the tested buffer."""
    expected: int
    actual: int
    address: int | None = None
    """Virtual, in the worker."""
    physical_address: int | None = None
    place: str | None = None
    """Where that is in the test's own terms: a matrix element, a leg of a round trip, a core."""

    @property
    def flipped_bits(self) -> list[int]:
        return [bit for bit in range(64) if (self.expected ^ self.actual) >> bit & 1]


class Work(Struct, kw_only=True, omit_defaults=True):
    """What one step of a test, such as one pattern or number format, has done and checked."""

    seconds: float = 0.0
    bytes_verified: int = 0
    bytes_moved: int = 0
    """Read plus written or, for transfers, sent plus received."""
    operations: int = 0
    launches: int = 0
    elements: int = 0
    """Of products, recomputed on the CPU."""
    wrong_words: int = 0


class PlantedBit(Struct, frozen=True, kw_only=True):
    """A bit that a self-test flipped on purpose."""

    offset: int
    bit: int


class StressResult(Struct, kw_only=True, omit_defaults=True):
    """One test's results so far, as its worker reports them."""

    step: str | None = None
    """The step in progress."""
    work: dict[str, Work] = {}
    wrong: list[WrongWord] = []
    """The first few; `work` counts them all."""
    buffer_bytes: int = 0
    free_bytes: int | None = None
    """The GPU's free memory before the buffer was taken."""
    cache_bytes: int | None = None
    """A host worker's share of the CPU's last-level caches."""
    cores: list[int] = []
    """Those on which the checked computation ran."""
    digests: dict[str, int] = {}
    """Checksums of products, by a name that holds all that may change their bits."""
    planted: PlantedBit | None = None
    notes: list[str] = []

    @property
    def bytes_verified(self) -> int:
        return sum(work.bytes_verified for work in self.work.values())

    @property
    def wrong_words(self) -> int:
        return sum(work.wrong_words for work in self.work.values())


class StressRun(Struct, kw_only=True, omit_defaults=True):
    """One child process, from start to end."""

    tests: dict[StressTest, StressResult]
    together: bool = False
    """It ran while every other part was under load too."""
    gpu: int | None = None
    core: int | None = None
    """The core that a host worker was pinned to."""
    ending: Ending
    reason: str | None = None
    pcie_replays: int | None = None


class GpuRecord(Struct, kw_only=True, omit_defaults=True):
    """A tested GPU, and what NVML showed of it meanwhile. Counters hold their rise, not their level."""

    identity: GpuIdentity
    shared: bool = False
    """Others were using it."""
    samples: int = 0
    peak_temperature: int | None = None
    peak_power_watts: float | None = None
    power_limit_watts: float | None = None
    throttled_seconds: dict[str, float] = {}
    xids: list[int] | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    pcie_replays: int | None = None
    fault: str | None = None
    overheated_at: int | None = None
    """The temperature limit that it reached, which stopped the run."""


class HostRecord(Struct, kw_only=True, omit_defaults=True):
    """The CPU's temperature and the rise in the RAM's ECC counts during the run."""

    name: str | None = None
    memory_total: int | None = None
    peak_temperature: int | None = None
    overheated_at: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None


class Skipped(Struct, kw_only=True, omit_defaults=True):
    """A test that was asked for and never started."""

    test: StressTest
    gpu: int | None = None
    reason: str
    remedy: str | None = None


class UnfinishedRun(Struct, kw_only=True):
    """An earlier run that was still going when the machine went down."""

    phase: str
    phase_began_at: float


class StressEvidence(Struct, kw_only=True):
    """All that one stress run did and measured."""

    schema: int = 1
    started_at: float = 0.0
    seconds: float = 0.0
    self_test: bool = False
    runs: list[StressRun] = []
    skipped: list[Skipped] = []
    gpus: list[GpuRecord] = []
    host: HostRecord | None = None
    stopped: str | None = None
    """Why the run ended early."""
    nvml_trouble: str | None = None
    """Why the GPUs could not be watched to the end."""
    driver_hang: str | None = None
    unfinished: UnfinishedRun | None = None
