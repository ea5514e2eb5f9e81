"""Follows a value across the lines of a log: past rank prefixes, through boxes and down the columns of tables."""

import re
from collections.abc import Iterable, Iterator

from stallwart.privacy.labels import common_start, looks_random

Span = tuple[int, int]
RULES = "|\u2502\u2503\u2551\u2506\u250a\u00a6"
_LONGEST_LINE, _MOST_LINES, _MOST_COLUMNS = 500, 12, 12
_ALL_DIGITS_ALIKE = str.maketrans("123456789", "000000000")
_NO_DIGITS = str.maketrans("", "", "0123456789")
_PREFIX = rf"(?:\[[\w:,. -]{{1,40}}\](?::|(?= ))|[0-9]{{1,6}}: |[{RULES[1:]}])*"
_ONE_WORD_IN_A_BOX = (
    rf"(?m)[ {RULES}]*[{RULES}]\r?\n(?:\[\w+\]:|[0-9]+:)?[ {RULES}]+([\w+/=.~-]+)(?=[\"']?,?[ {RULES}]+\r?$)"
)


def lines_with(clues: Iterable[str], text: str) -> list[Span]:
    """Looking for plain words first is many times quicker than a pattern, and a restart waits for this."""
    lines = set()
    for clue in clues:
        at = text.find(clue)
        while at >= 0:
            end = text.find("\n", at)
            lines.add((text.rfind("\n", 0, at) + 1, len(text) if end < 0 else end))
            at = end if end < 0 else text.find(clue, end)
    return sorted(lines)


def shape_of(text: str, line: Span) -> int:
    """Return a hash that a line and its neighbours share with those of other steps and ranks."""
    start, end = line
    above = text[line_around(text, max(0, start - 1))[0] : start]
    own = text[start:end].translate(_ALL_DIGITS_ALIKE)
    may_head_others = not re.search(r"[ =]0", own[-40:]) or own.rstrip().endswith((":", "{", "[", "("))
    below = text[end : end + 2 * _LONGEST_LINE if may_head_others else line_around(text, end + 1)[1]]
    return hash((above.translate(_NO_DIGITS), own, below.translate(_NO_DIGITS)))


def line_around(text: str, position: int) -> Span:
    """Of a very long line, return the part near the position."""
    least, most = max(0, position - _LONGEST_LINE), min(len(text), position + _LONGEST_LINE)
    end = text.find("\n", position, most)
    return max(least, text.rfind("\n", least, position) + 1), most if end < 0 else end


def following_lines(text: str, position: int) -> Iterator[tuple[int, int, bool]]:
    """Yield where the content of each starts and ends, and whether it is indented more than this line."""
    start, end = line_around(text, position)
    lead = text[start:position].translate(_ALL_DIGITS_ALIKE)
    for _ in range(_MOST_LINES):
        if text[end : end + 1] != "\n":
            return
        start, end = end + 1, line_around(text, end + 1)[1]
        line = text[start:end].translate(_ALL_DIGITS_ALIKE)
        # What two lines begin with alike is a logger's or a launcher's prefix.
        shared = line[: common_start(lead, line)].rstrip("\"'").rpartition(" ")[0]
        prefix = re.match(_PREFIX, line)
        skipped = max(len(shared), prefix.end() if prefix else 0)
        indent = _indent(line[skipped:])
        yield start + skipped + indent, end, indent > _indent(lead[skipped:]) or line[skipped + indent :][:2] == "- "


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t" + RULES[1:]))


def continuation(text: str, span: Span) -> Iterator[Span]:
    """Yield the rest of a value that a box or a table's cell has folded."""
    end = span[1]
    for _ in range(_MOST_LINES if end - span[0] >= 8 else 0):
        if not (rest := re.compile(_ONE_WORD_IN_A_BOX).match(text, end, end + _LONGEST_LINE)):
            return
        yield rest.span(1)
        end = rest.end()


def in_column(text: str, position: int) -> Iterator[Span]:
    """Yield the random words below a column's heading."""
    start, end = line_around(text, position)
    header = text[start:end]
    divider = next((each for each in (f"[{RULES}]", "\t", ",", " {2,}") if re.search(each, header)), None)
    if divider is None or re.search(r"[=\"]", header):
        return
    column = len(re.findall(divider, text[start:position]))
    columns = len(re.findall(divider, header.rstrip()))
    if columns > _MOST_COLUMNS:
        return
    for _ in range(_MOST_LINES):
        if text[end : end + 1] != "\n":
            return
        start, end = end + 1, line_around(text, end + 1)[1]
        row = text[start:end].rstrip()
        cells = re.split(divider, row)
        if len(cells) == columns + 1:
            cell = cells[column].strip() if column < len(cells) else ""
            if re.fullmatch(r"[\w+/.~-]+=*", cell) and looks_random(cell):
                yield start + row.index(cell), start + row.index(cell) + len(cell)
        elif re.search(r"[A-Za-z0-9]", row):
            return
