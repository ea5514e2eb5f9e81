"""Counts the progress that a job prints, for jobs whose steps the probe cannot see."""

import collections
import re
from dataclasses import dataclass, field

_LONGEST_LINE, _MOST_KINDS, _REMEMBERED = 400, 2000, 64
_LINE_END = re.compile(rb"[\r\n]")
_STEP = re.compile(rb"(?:\b|global_)(?:epoch|step|iter|iteration|batch|update)\W{1,4}(\d{1,12})", re.IGNORECASE)
_BAR = re.compile(rb"\d%\|[^|]*\| *(\d{1,12})/")
_NO_PROGRESS = re.compile(
    rb"error|exception|warn|fail|retr[yi]|attempt|wait|timed? ?out|nccl|stallwart|loading|download|fetch|tokeniz"
    rb"|examples/s|b/s|fatal|abort|unreach|refus|unable|cannot|could not",
    re.IGNORECASE,
)
_REPORT_BEGINS = (b"Traceback (most recent", b"--- stallwart")
_WORD, _NOT_LETTERS = re.compile(rb"\w"), re.compile(rb"[^A-Za-z]+")


@dataclass
class _Kind:
    """Lines that differ only in their numbers."""

    count: int = 0
    bar_at: int = 0
    recent: collections.deque[list[bytes]] = field(default_factory=lambda: collections.deque(maxlen=_REMEMBERED))

    def see(self, numbers: list[bytes]) -> int:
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
        self._kinds: dict[bytes, _Kind] = {}
        self._unfinished = b""
        self._reporting = False

    def feed(self, data: bytes) -> None:
        *lines, rest = _LINE_END.split(self._unfinished + data)
        self._unfinished = rest[:_LONGEST_LINE]
        for line in lines:
            self._take(line[:_LONGEST_LINE])

    def _take(self, line: bytes) -> None:
        self._reporting = self._reporting or any(mark in line for mark in _REPORT_BEGINS)
        bar, step = _BAR.search(line), _STEP.search(line)
        if _NO_PROGRESS.search(line[: step.start()] if step else line):  # after the step, "error" may be a metric
            return
        if bar:
            self.steps = max(self.steps, self._kind(b"bar", line[: bar.start()]).move_bar(int(bar[1])))
        elif step:
            numbers = _STEP.findall(line)
            self.first_position = self.first_position or [int(number) for number in numbers]
            self.steps = max(self.steps, self._kind(b"step", line[: step.end()]).see(numbers))
        elif not self._reporting and line[:1].strip() and _WORD.search(line):
            kind = self._kind(b"line", line)
            kind.count += 1
            self.repeated_lines = max(self.repeated_lines, kind.count)

    def _kind(self, sort: bytes, text: bytes) -> _Kind:
        key = sort + _NOT_LETTERS.sub(b"", text)
        if key not in self._kinds:
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds = dict(sorted(self._kinds.items(), key=lambda item: item[1].count)[_MOST_KINDS // 2 :])
            self._kinds[key] = _Kind()
        return self._kinds[key]
