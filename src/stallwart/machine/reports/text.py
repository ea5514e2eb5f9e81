"""Searches a pasted text for the output of other tools."""

import re
from collections.abc import Iterator

from stallwart.diagnosis import Citation
from stallwart.evidence.machine import Gpu, Machine, blank_machine

Needle = str | re.Pattern[str]
_MOST_LINES, _LONGEST = 2000, 4000
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")


class PastedText:
    """One pasted text, and the partial snapshot that the readers fill in from it."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        text = _COLOUR.sub("", text) if "\x1b" in text else text
        self.text = (text.replace("\r\n", "\n") if "\r" in text else text).replace("\xa0", " ")
        self.machine = blank_machine("reports")

    def lines_with(self, needle: Needle) -> Iterator[Citation]:
        """Search for a literal, or a pattern that starts with one: any other pattern is slow over a whole log."""
        text, number, counted, end = self.text, 1, 0, 0
        for _ in range(_MOST_LINES):
            if isinstance(needle, str):
                position = text.find(needle, end)
            else:
                position = found.start() if (found := needle.search(text, end)) else -1
            if position < 0:
                return
            start, end = text.rfind("\n", 0, position) + 1, text.find("\n", position)
            end = len(text) if end < 0 else end
            number, counted = number + text.count("\n", counted, start), start
            yield Citation(source=self.name, line=number, text=text[start : min(end, start + _LONGEST)])

    def matches(self, needle: Needle, pattern: str) -> Iterator[tuple[re.Match[str], Citation]]:
        for line in self.lines_with(needle):
            if match := re.search(pattern, line.text, re.ASCII):
                yield match, line

    def take(self, field: str, needle: Needle, pattern: str) -> None:
        """Set a field of the snapshot that is still unknown to the first group of the first matching line."""
        if getattr(self.machine, field) is None:
            for match, line in self.matches(needle, pattern):
                setattr(self.machine, field, match[1])
                self.machine.sources[field] = line
                return

    def gpu(self, index: int, line: Citation) -> Gpu:
        self.machine.sources.setdefault(f"gpu{index}", line)
        return gpu_at(self.machine, index)


def gpu_at(machine: Machine, index: int) -> Gpu:
    gpu = next((gpu for gpu in machine.gpus if gpu.index == index), None)
    if gpu is None:
        machine.gpus.append(gpu := Gpu(index=index))
    return gpu


def number(text: str | None) -> int | None:
    """Read the whole number that a cell such as `38C`, `16x` or `42 MiB` starts with."""
    match = re.match(r"\s*(\d{1,12})(?!\d)", text or "", re.ASCII)
    return int(match[1]) if match else None


def pci_address(text: str) -> str:
    """Write an address as the kernel does."""
    *domain, bus, device = text.lower().split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{device}"
