"""Reads the commands of docs/recipes.md, with the output that the page shows for each."""

import re
import socket
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
_VARYING = re.compile(
    r"""(?<=pid\ )\d+ | [\d.]+(?:%|\ (?:s|min|more\ clean\ \w+)\b) | \d+\ \w+\ at\ \d\d:\d\d
    | \b(?:node07|"""
    + re.escape(socket.gethostname())
    + r")\b",
    re.VERBOSE,
)


class Step(NamedTuple):
    command: str
    shown: str


def recipes():
    """Return the steps under each heading. A step is a line with `$`, and the indented lines after it."""
    sections = re.split(r"^## (.+)\n", PAGE.read_text(), flags=re.MULTILINE)[1:]
    step = re.compile(r"^    \$ (.+)\n((?:\n*    (?!\$ ).*\n)*)", re.MULTILINE)
    titles, texts = sections[::2], sections[1::2]
    return {title: [Step(*each) for each in step.findall(text)] for title, text in zip(titles, texts, strict=True)}


def _steady(text):
    return _VARYING.sub("#", " ".join(text.split()))


def first_invented(shown, output):
    """Return the first passage that the output lacks. `...` stands for any text; hosts, pids and times differ."""
    rest = _steady(output)
    for passage in filter(None, map(_steady, shown.split("..."))):
        _, found, rest = rest.partition(passage)
        if not found:
            return passage
    return None
