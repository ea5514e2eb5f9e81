"""What a search records. These types are the JSON of its journal and of `--report`."""

from typing import Literal

from msgspec import Struct, field

from stallwart.diagnosis import Confidence, Symptom

Phase = Literal["baseline", "screen", "confirm"]
Outcome = Literal["passed", "failed", "failed_otherwise", "ended_early", "too_slow", "not_applied"]
Status = Literal[
    "confirmed", "promising", "no_help", "failed_otherwise", "ended_early", "too_slow", "not_applied", "overridden",
    "skipped", "undecided", "not_tried",
]  # fmt: skip
Conclusion = Literal["cured", "nothing_helped", "not_reproduced", "stopped_failing"]
Ending = Literal[Conclusion, "no_work_left", "out_of_time", "interrupted", "blocked"]


class TrialHeartbeat(Struct):
    """The progress that the supervisor of a running trial writes about once a second."""

    steps: int = 0
    last_progress: float = 0.0
    """On the monotonic clock, which all processes share."""
    step_seconds: float | None = None


class Reach(Struct, kw_only=True):
    """How far a trial got, by each measure that there is."""

    steps: int = 0
    """Of the optimizer."""
    printed_steps: int = 0
    repeated_lines: int = 0
    seconds: float = 0.0
    """Until its last progress, or its crash."""
    first_step_after: float | None = None

    @property
    def seconds_in_steps(self) -> float:
        return 0.0 if self.first_step_after is None else max(0.0, self.seconds - self.first_step_after)


class TrialFailure(Struct, kw_only=True):
    """The diagnosis of a failed trial, in short."""

    symptom: Symptom | None = None
    headline: str
    location: str | None = None
    causes: dict[str, Confidence] = {}
    """Most probable first."""


class Trial(Struct, kw_only=True):
    """One finished run of the command, with or without a switch."""

    number: int
    phase: Phase
    switch: str | None
    """None for the unchanged command, like `change`."""
    change: str | None
    candidate: str | None = None
    """The switch that was being confirmed."""
    outcome: Outcome
    began_at: float
    seconds: float
    exit_status: int | None
    """None if it was ended because it had run for long enough."""
    failure: TrialFailure | None = None
    reach: Reach = field(default_factory=Reach)
    step_seconds: float | None = None
    first_printed: list[int] = []
    """The first epoch and step in its output, which show a job that resumes."""
    probe_notes: list[str] = []
    output: str

    @property
    def counts_as_failed(self) -> bool:
        """Whatever is unclear counts against a verdict: as a failure of a switch, and as a pass of the baseline."""
        return self.outcome != "passed" if self.switch else self.failure is not None


class SwitchResult(Struct, kw_only=True):
    """What the trials of one switch have shown."""

    name: str
    change: str
    status: Status
    reason: str
    passed: int = 0
    trials: int = 0


class Verdict(Struct, kw_only=True):
    """The change that cures the failure, with its evidence, meaning and cost."""

    change: str
    cause: str | None
    switch: str
    evidence: str
    implies: str
    cost: str
    slowdown: float | None
    """The time of a step with the change, divided by that without."""
    fix: str
    also_passed: list[str] = []
    """Other changes that passed the screening. They were not confirmed."""


class BisectReport(Struct, kw_only=True):
    """The outcome of a search, finished or not."""

    schema: int = 1
    command: list[str]
    ending: Ending
    summary: str
    verdict: Verdict | None
    true_location: str | None = None
    """The line of a CUDA error under blocking launches."""
    notes: list[str] = []
    switches: list[SwitchResult]
    trials: list[Trial]
    folder: str
