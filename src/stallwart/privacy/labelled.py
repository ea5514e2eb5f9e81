"""Finds the labels of secrets in a text, and has the value of each looked for."""

from collections.abc import Iterator
from functools import lru_cache

from stallwart.privacy.labels import CLUES, LONGEST_LABEL, is_doubtful, kind_of, words_of
from stallwart.privacy.layout import Span, continuation, lines_with, shape_of

_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789_-"
_SURROUNDINGS = 600


def labelled_secrets(text: str, lower: str) -> Iterator[Span]:
    """`lower` is the text in lower case, and of the same length."""
    harmless = set()
    for line in lines_with(CLUES, lower):
        if (shape := shape_of(lower, line)) not in harmless:
            spans = list(_in_line(text, lower, line))
            harmless.update([] if spans else [shape])
            yield from spans


def _in_line(text: str, lower: str, line: Span) -> Iterator[Span]:
    if not (labels := _labels(text, lower, line)):
        return
    from stallwart.privacy.beside import secrets_beside  # its patterns take long to compile, and most runs need none

    done, harmless = 0, set()
    for start, end in labels:
        surroundings = hash((text[max(0, start - _SURROUNDINGS) : start], text[start : end + _SURROUNDINGS]))
        if end <= done or surroundings in harmless:  # a long line may repeat itself
            continue
        spans = secrets_beside(text, start, end)
        harmless.update([] if spans else [surroundings])
        for span in spans:
            yield span
            yield from continuation(text, span)
            done = max(done, span[1]) if span[0] < line[1] else done


def _labels(text: str, lower: str, line: Span) -> list[Span]:
    found = set()
    for clue in CLUES:
        at = lower.find(clue, *line)
        while at >= 0:
            before = lower[max(0, at - LONGEST_LABEL) : at]
            start = at - len(before) + len(before.rstrip(_NAME_CHARACTERS))
            after = lower[at : at + LONGEST_LABEL]
            end = at + len(after) - len(after.lstrip(_NAME_CHARACTERS))
            if start and text[start - 1] == "\\" and text[start] in "nrt":  # an escaped line break
                start += start < at
            if _may_be_a_label(name := text[start:end].rstrip("-_")):
                found.add((start, start + len(name)))
            at = lower.find(clue, end, line[1])
    return sorted(found)


@lru_cache(maxsize=4096)
def _may_be_a_label(name: str) -> bool:
    is_a_rate = not {"per", "sec", "s", "num", "max", "total"}.isdisjoint(words_of(name))
    return bool(kind_of(name)) or name.lower() == "string" or (is_doubtful(name) and not is_a_rate)
