"""Pure rules for several nodes: which one differs, which pairs to test, and what the tests show."""

from stallwart.diagnose.fleet.judge import fleet_status, judge_fleet

__all__ = ["fleet_status", "judge_fleet"]
