"""What the user can set for a search."""

from dataclasses import dataclass

from stallwart.bisect.search import DEFAULT_MIN_RATE

DEFAULT_BUDGET = 4 * 3600.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    command: list[str]
    hang_timeout: float | None = None
    hard_timeout: float | None = None
    """Both as for `run`."""
    budget: float = DEFAULT_BUDGET
    """Seconds that this call may take."""
    min_rate: float = DEFAULT_MIN_RATE
    """The rarest failure to wait for, as a share of the runs."""
    reset: str | None = None
    """A shell command that puts the job back to its start."""
