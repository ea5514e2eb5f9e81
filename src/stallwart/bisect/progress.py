"""Reads how far a trial has got, and measures that against the trials of the unchanged command."""

import collections
import contextlib
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec

from stallwart.bisect.callback import PULSE_FILE
from stallwart.bisect.records import Outcome, Reach, Trial, TrialFailure, TrialHeartbeat
from stallwart.logs.steps import BAR, COUNTER

_LONGEST_LINE, _MOST_GROUPS, _RECENT_LINES = 400, 2000, 64
_LINE_END = re.compile(rb"[\r\n]")
_NO_PROGRESS = re.compile(
    r"error|exception|warn|fail|retr[yi]|attempt|wait|timed? ?out|nccl|stallwart|loading|download|fetch|tokeniz"
    r"|examples/s|b/s|fatal|abort|unreach|refus|unable|cannot|could not",
    re.IGNORECASE,
)
_REPORT_BEGINS = ("Traceback (most recent", "--- stallwart")
_WORD, _NOT_LETTERS = re.compile(r"\w", re.ASCII), re.compile(r"[^A-Za-z]+")
_READ_BYTES = 1 << 20
_LEAST_TIMED_SECONDS = 1.0
_KEPT_READS = 50_000
_READ_LAG_SECONDS = 0.2
_UNITS = {"steps": 1, "printed_steps": 2, "repeated_lines": 3}
"""The measures of work, the best first, each with the least count that means anything."""
_MARGINS = (10, 5, 3)
"""How many times the usual failure point a trial must reach, after one failure, two, and more."""
_BEYOND_LATEST, _LEAST_MORE_STEPS, _LEAST_SECONDS = 1.5, 20, 3.0
_MOST_SLOWDOWN = 20
_VARYING = re.compile(r"0x[0-9a-f]+|/\S+|\d+")


@dataclass
class _LineGroup:
    """Counts the lines that differ only in their numbers."""

    count: int = 0
    bar_at: int = 0
    recent: collections.deque[list[int]] = field(default_factory=lambda: collections.deque(maxlen=_RECENT_LINES))

    def see(self, numbers: list[int]) -> int:
        """Count a printed step. Ranks that print the same one count once."""
        if numbers not in self.recent:
            self.recent.append(numbers)
            self.count += 1
        return self.count

    def move_bar(self, position: int) -> int:
        self.count += max(0, position - self.bar_at)
        self.bar_at = position
        return self.count


class PrintedProgress:
    """Counts the steps and the recurring lines in a job's output."""

    def __init__(self) -> None:
        self.steps = 0
        """Lines with a new step or epoch, or the units of a progress bar."""
        self.repeated_lines = 0
        """How often the commonest other line has come, whatever its numbers."""
        self.first_position: list[int] = []
        self._groups: dict[str, _LineGroup] = {}
        self._unfinished = b""
        self._reporting = False

    def feed(self, data: bytes) -> None:
        *lines, rest = _LINE_END.split(self._unfinished + data)
        self._unfinished = rest[:_LONGEST_LINE]
        for line in lines:
            self._take(line[:_LONGEST_LINE].decode(errors="replace"))

    def _take(self, line: str) -> None:
        self._reporting = self._reporting or any(mark in line for mark in _REPORT_BEGINS)
        bar, step = BAR.search(line), COUNTER.search(line)
        if _NO_PROGRESS.search(line[: step.start()] if step else line):  # after the step, "error" may be a metric
            return
        if bar:
            self.steps = max(self.steps, self._group("bar", line[: bar.start()]).move_bar(int(bar[1])))
        elif step:
            numbers = [int(each["number"]) for each in COUNTER.finditer(line)]
            self.first_position = self.first_position or numbers
            self.steps = max(self.steps, self._group("step", line[: step.end()]).see(numbers))
        elif not self._reporting and line[:1].strip() and _WORD.search(line):
            group = self._group("line", line)
            group.count += 1
            self.repeated_lines = max(self.repeated_lines, group.count)

    def _group(self, sort: str, text: str) -> _LineGroup:
        key = sort + _NOT_LETTERS.sub("", text)
        if key not in self._groups:
            if len(self._groups) >= _MOST_GROUPS:
                self._groups = dict(sorted(self._groups.items(), key=lambda item: item[1].count)[_MOST_GROUPS // 2 :])
            self._groups[key] = _LineGroup()
        return self._groups[key]


class TrialProgress:
    """Tracks a running trial, from its supervisor's heartbeat and its output."""

    def __init__(self, directory: Path, output: BinaryIO) -> None:
        self.printed = PrintedProgress()
        self.elapsed = 0.0
        self._heartbeat_file, self._output = directory / PULSE_FILE, output
        self._began = time.monotonic()
        self._heartbeat = TrialHeartbeat()
        self._timed_from = self._timed_to = (0, 0.0)
        self._first_step_after: float | None = None
        self._lines_by_time = collections.deque([(0.0, 0)], maxlen=_KEPT_READS)

    def read(self) -> bool:
        """Take in what is new. Say whether more output is waiting."""
        self.elapsed = time.monotonic() - self._began
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._heartbeat = msgspec.json.decode(self._heartbeat_file.read_bytes(), type=TrialHeartbeat)
        self.printed.feed(data := self._output.read(_READ_BYTES))
        if self.printed.steps > self._timed_to[0]:
            self._timed_to = (self.printed.steps, self.elapsed)
            if self._timed_from[0] <= 1:  # the first step includes the warm-up
                self._timed_from = self._timed_to
        if self._first_step_after is None and (self._heartbeat.steps or self.printed.steps):
            self._first_step_after = round(self.elapsed, 3)
        if self._lines_by_time[-1][1] != self.printed.repeated_lines:
            self._lines_by_time.append((self.elapsed, self.printed.repeated_lines))
        return len(data) == _READ_BYTES

    def read_rest(self) -> None:
        while self.read():
            pass
        self.printed.feed(b"\n")

    def repeated_lines_at(self, seconds: float) -> int:
        earlier = (count for moment, count in reversed(self._lines_by_time) if moment <= seconds + _READ_LAG_SECONDS)
        return next(earlier, 0)

    @property
    def reach(self) -> Reach:
        return Reach(
            steps=self._heartbeat.steps,
            printed_steps=self.printed.steps,
            repeated_lines=self.printed.repeated_lines,
            seconds=round(max(0.0, self._heartbeat.last_progress - self._began), 3),
            first_step_after=self._first_step_after,
        )

    @property
    def step_seconds(self) -> float | None:
        if self._heartbeat.steps:
            return self._heartbeat.step_seconds
        steps, seconds = (last - first for first, last in zip(self._timed_from, self._timed_to, strict=True))
        return seconds / steps if seconds >= _LEAST_TIMED_SECONDS else None


class Baseline:
    """Judges a trial by the trials of the unchanged command."""

    def __init__(self, baselines: list[Trial], hang_timeout: float) -> None:
        self._failed = [trial for trial in baselines if trial.failure]
        self._passed = [trial for trial in baselines if trial.outcome == "passed"]
        self._hang_shows_after = 2 * hang_timeout + 10

    def has_outlasted(self, reach: Reach, elapsed: float) -> bool:
        """Say whether a running trial is well beyond the usual failure point."""
        if not self._failed or elapsed < _LEAST_SECONDS:
            return False
        unit = _unit(reach, self._failed)
        if unit is None or (unit == "repeated_lines" and elapsed - reach.seconds > self._hang_shows_after):
            # Wait until the supervisor would have reported a hang.
            return elapsed >= self._time_goal() + self._hang_shows_after
        points = _counts(self._failed, unit)
        if getattr(reach, unit) < max(self._goal(points), max(points) + _LEAST_MORE_STEPS):
            return False
        # Some failures come with time, not with steps.
        if unit == "repeated_lines":
            return reach.seconds >= self._goal([trial.reach.seconds for trial in self._failed])
        return reach.seconds_in_steps >= 2 * statistics.median(trial.reach.seconds_in_steps for trial in self._failed)

    def is_too_slow(self, elapsed: float) -> bool:
        return bool(self._failed) and elapsed > _MOST_SLOWDOWN * self._time_goal() + self._hang_shows_after

    def _time_goal(self) -> float:
        return self._goal([trial.seconds for trial in self._failed])

    def _goal(self, points: Sequence[float]) -> float:
        margin = _MARGINS[min(len(points), len(_MARGINS)) - 1]
        return max(margin * statistics.median(points), _BEYOND_LATEST * max(points))

    def judge_finished(self, reach: Reach) -> Outcome:
        """A job that exits with 0 before the failure point, or with under half of its work done, has shown nothing."""
        for trials, share in ((self._failed, 1.0), (self._passed, 0.5)):
            if trials and (unit := _unit(reach, trials)):
                usual = statistics.median_low(_counts(trials, unit))
                least = usual * (0.5 if unit == "repeated_lines" else share)
                if usual >= _UNITS[unit] and getattr(reach, unit) < least:
                    return "ended_early"
        return "passed"

    def judge_failure(self, failure: TrialFailure) -> Outcome:
        known = {_kind(trial.failure) for trial in self._failed if trial.failure}
        return "failed" if _kind(failure) in known else "failed_otherwise"


def _counts(trials: list[Trial], unit: str) -> list[int]:
    return [getattr(trial.reach, unit) for trial in trials]


def _unit(reach: Reach, trials: list[Trial]) -> str | None:
    shown = (unit for unit, least in _UNITS.items() if max(getattr(reach, unit), *_counts(trials, unit)) >= least)
    return next(shown, None)


def _kind(failure: TrialFailure) -> tuple[str | None, str]:
    """Classify a failure without its location: random failures move, as do CUDA errors under blocking launches."""
    if failure.symptom is None:
        return None, failure.headline
    return failure.symptom, _VARYING.sub("", failure.headline) if failure.symptom == "exception" else ""
