"""What the user asked of a stress run, and how its time is divided among phases."""

import math
from dataclasses import dataclass
from typing import get_args

from stallwart.evidence.stress import StressTest

ALL_TESTS: tuple[StressTest, ...] = get_args(StressTest)
LONGEST_ROUND = 1200.0
"""A long run goes in rounds, so that every test also runs on a warm machine, and has run if the user stops early."""
CORES = "cores"
_SHARES = {"gpu-memory": 20, "compute": 30, "transfer": 10, "host-memory": 16, CORES: 4, "together": 20}


@dataclass(frozen=True, kw_only=True)
class StressSettings:
    """The options of `stallwart stress`."""

    python: str
    """The interpreter, with PyTorch, that runs the GPU tests."""
    seconds: float
    """Of testing; starting the workers comes on top."""
    tests: tuple[StressTest, ...] = ALL_TESTS
    gpus: tuple[str, ...] = ()
    """Indices as nvidia-smi shows them, or UUIDs. Empty for all that CUDA sees."""
    force: bool = False
    host_bytes: int | None = None
    max_temperature: int | None = None
    hang_timeout: float = 30.0
    self_test: bool = False

    @property
    def gpu_tests(self) -> tuple[StressTest, ...]:
        return tuple(test for test in self.tests if test != "host-memory")


@dataclass(frozen=True)
class Phase:
    """Tests that run at the same time, and for how long."""

    name: str
    tests: tuple[StressTest, ...]
    seconds: float


def plan_round(tests: tuple[StressTest, ...], seconds: float) -> tuple[list[Phase], int]:
    """Return the phases of one round, and how many rounds there are."""
    contents: dict[str, tuple[StressTest, ...]] = {test: (test,) for test in tests}
    if "host-memory" in tests:
        contents[CORES] = ("host-memory",)
    if len(tests) > 1:
        contents["together"] = tests
    rounds = math.ceil(seconds / LONGEST_ROUND)
    unit = seconds / rounds / (sum(_SHARES[name] for name in contents) or 1)
    return [Phase(name, contents[name], share * unit) for name, share in _SHARES.items() if name in contents], rounds
