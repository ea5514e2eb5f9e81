"""Reads the epoch and the step that a line of training output reports."""

import re

_WORDS = r"(?:step|iter|iteration|batch|update)s?"
_BEFORE = r"(?:\b|(?<=global_)|(?<=train_))"
_GAP = r"[ \t'\":=#\[(]{1,12}"
"""Megatron pads its numbers."""
COUNTER = re.compile(rf"{_BEFORE}(?:(?P<epoch>epoch)|{_WORDS}){_GAP}(?P<number>\d{{1,12}})", re.IGNORECASE)
BAR = re.compile(r"\d%\|[^|]{0,300}\| *(\d{1,12})/")
_OTHER_WORK = re.compile(
    r"loading|download|fetch|tokeniz|examples/s|B/s|\b(?:eval|valid|test|predict)\w*(?=[^=|]*%\|)", re.I
)


def position_in(line: str) -> tuple[int | None, int | None]:
    """Return the epoch and the step. A bar gives the step, unless one is named or the bar is of other work."""
    counters = list(COUNTER.finditer(line))
    epoch = next((int(each["number"]) for each in counters if each["epoch"]), None)
    step = next((int(each["number"]) for each in counters if not each["epoch"]), None)
    if step is None and (bar := BAR.search(line)) and not _OTHER_WORK.search(line):
        step = int(bar[1])
    return epoch, step


def last_position(lines: list[str]) -> tuple[int, int] | None:
    """Return the last epoch and the last step that any of the lines reports."""
    epoch = step = None
    for line in reversed(lines):
        found = position_in(line)
        epoch, step = found[0] if epoch is None else epoch, found[1] if step is None else step
        if epoch is not None and step is not None:
            break
    return (epoch or 0, step or 0) if epoch or step else None
