"""Counts the progress that a job prints, for jobs whose steps the probe cannot see."""

import collections
import re
from dataclasses import dataclass, field

from stallwart.logs.steps import BAR, COUNTER

_LONGEST_LINE, _MOST_KINDS, _REMEMBERED = 400, 2000, 64
_LINE_END = re.compile(rb"[\r\n]")
_NO_PROGRESS = re.compile(
    r"error|exception|warn|fail|retr[yi]|attempt|wait|timed? ?out|nccl|stallwart|loading|download|fetch|tokeniz"
    r"|examples/s|b/s|fatal|abort|unreach|refus|unable|cannot|could not",
    re.IGNORECASE,
)
_REPORT_BEGINS = ("Traceback (most recent", "--- stallwart")
_WORD, _NOT_LETTERS = re.compile(r"\w", re.ASCII), re.compile(r"[^A-Za-z]+")


@dataclass
class _Kind:
    """Lines that differ only in their numbers."""

    count: int = 0
    bar_at: int = 0
    recent: collections.deque[list[int]] = field(default_factory=lambda: collections.deque(maxlen=_REMEMBERED))

    def see(self, numbers: list[int]) -> int:
        """Ranks that print the same step count once."""
        if numbers not in self.recent:
            self.recent.append(numbers)
            self.count += 1
        return self.count

    def move_bar(self, position: int) -> int:
        self.count += max(0, position - self.bar_at)
        self.bar_at = position
        return self.count


class Printed:
    def __init__(self) -> None:
        self.steps = 0
        """Lines with a new step or epoch, or the units of a progress bar."""
        self.repeated_lines = 0
        """How often the commonest other line has come, whatever its numbers."""
        self.first_position: list[int] = []
        self._kinds: dict[str, _Kind] = {}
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
            self.steps = max(self.steps, self._kind("bar", line[: bar.start()]).move_bar(int(bar[1])))
        elif step:
            numbers = [int(each["number"]) for each in COUNTER.finditer(line)]
            self.first_position = self.first_position or numbers
            self.steps = max(self.steps, self._kind("step", line[: step.end()]).see(numbers))
        elif not self._reporting and line[:1].strip() and _WORD.search(line):
            kind = self._kind("line", line)
            kind.count += 1
            self.repeated_lines = max(self.repeated_lines, kind.count)

    def _kind(self, sort: str, text: str) -> _Kind:
        key = sort + _NOT_LETTERS.sub("", text)
        if key not in self._kinds:
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds = dict(sorted(self._kinds.items(), key=lambda item: item[1].count)[_MOST_KINDS // 2 :])
            self._kinds[key] = _Kind()
        return self._kinds[key]
