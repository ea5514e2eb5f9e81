"""Removes tokens and passwords, in time linear in the text. Line breaks stay, so line numbers hold."""

import functools
import json
import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate, pairwise
from urllib.parse import quote, unquote

from stallwart.privacy.forms import secrets_by_form
from stallwart.privacy.labelled import labelled_secrets
from stallwart.privacy.labels import (
    common_start,
    is_path,
    is_secret,
    is_secret_variable,
    is_unlike_a_word,
    kind_of,
    looks_random,
)
from stallwart.privacy.layout import Span

REMOVED = "***"
_SHORTEST_KNOWN = 6
"""A shorter value is too likely to occur by chance, and is removed only beside its label."""
_ORDINARY = r"[a-z]{,11}|[0-9]{,7}"
"""So is a plain word or a small number."""
_MOST_LEARNT_FROM_TEXT = 200
_SHORTEST_PIECE, _SHORTEST_CUT_PIECE, _LONGEST_PIECE = 10, 4, 500
_LONG_TEXT = 50_000
_COLOUR = r"(?:\x1b|\\(?:x1b|033|u001b|e))\[[0-9;:?]{0,40}[mKhl]"


class Scrubber:
    """Removes secrets by their labels and forms, and the values that it has learnt wherever they appear."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._known: dict[str, bool] = {}
        """Each value, and whether a piece of it is still unmistakable. Threads add to it without a lock."""
        self._learnt_from_text = 0
        self.learn((os.environ if environment is None else environment).items())

    @property
    def known(self) -> list[str]:
        return sorted(self._known.copy(), key=len, reverse=True)

    def learn(self, labelled: Iterable[tuple[str, str]]) -> None:
        for label, value in labelled:
            if len(value) >= _SHORTEST_KNOWN and is_secret_variable(label, value):
                self._note(value.strip())
            if "@" in value and "://" in value:  # a proxy's or a database's password
                self.learn_text(value)

    def learn_command(self, command: list[str]) -> None:
        self.command(command)

    def learn_text(self, text: str) -> None:
        """A log that shows a secret beside its label may show it again without."""
        text = without_colours(text)
        self._learn_spans(text, _recognised(text))

    def without_known(self, text: str) -> str:
        return _without(text, self._known_in(text))

    def text(self, text: str, *, learn: bool = False) -> str:
        """With `learn`, it also does what `learn_text` does."""
        text = without_colours(text)  # one may come between a label and its value
        spans = _recognised(text)
        if learn:
            self._learn_spans(text, spans)
        return _without(text, [*spans, *self._known_in(text)])

    def lines(self, text: str, *, learn: bool = False) -> str:
        """Like `text`, but lines without a secret keep their colours."""
        plain, cleaned = without_colours(text), self.text(text, learn=learn)
        if cleaned == plain:
            return text
        if plain == text:
            return cleaned
        versions = zip(*(re.split(r"([\r\n])", each) for each in (text, plain, cleaned)), strict=True)
        return "".join(line if before == after else after for line, before, after in versions)

    def labelled(self, labelled: Collection[tuple[str, str]]) -> dict[tuple[str, str], str]:
        """Return what becomes of each text under its label. A secret in one of them is removed from all."""
        self.learn(pair for pair in labelled if kind_of(pair[0]))
        plain = {text: without_colours(text.encode(errors="replace").decode()) for _, text in labelled}
        found = {text: _recognised(text) for text in plain.values()}
        for text, spans in found.items():
            self._learn_spans(text, spans)
        cleaned = {text: _without(text, [*spans, *self._known_in(text)]) for text, spans in found.items()}
        return {(label, text): REMOVED if is_secret(label, text) else cleaned[plain[text]] for label, text in labelled}

    def command(self, command: list[str]) -> list[str]:
        words = [without_colours(word) for word in command]
        # As one line, for the forms that take several words, such as `docker login -p`.
        line, starts = " ".join(words), [0, *accumulate(len(word) + 1 for word in words)]
        within_words = [(start, min(end, starts[bisect_right(starts, start)] - 1)) for start, end in _recognised(line)]
        spans = _merged([*within_words, *_secret_arguments(words, starts)])
        for start, end in spans:
            self._note(line[start:end])
        hidden = bytearray(len(line))
        for start, end in (*spans, *self._known_in(line)):
            hidden[start:end] = b"\1" * (end - start)
        return [
            _without(word, [run.span() for run in re.finditer(b"\1+", hidden[start : start + len(word)])])
            for word, start in zip(words, starts, strict=False)
        ]

    def environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        self.learn(environment.items())
        return {
            name: REMOVED if is_secret_variable(name, value) else self.text(value)
            for name, value in environment.items()
        }

    def _learn_spans(self, text: str, spans: list[Span]) -> None:
        for value in dict.fromkeys(text[start:end].removeprefix("Bearer ") for start, end in spans):
            if self._learnt_from_text >= _MOST_LEARNT_FROM_TEXT:
                return
            if value not in self._known and re.fullmatch(r"[^\s*]{8,500}", value) and is_unlike_a_word(value):
                self._learnt_from_text += 1
                self._note(value.removesuffix("..."))

    def _note(self, value: str) -> None:
        if value in self._known or len(value) < _SHORTEST_KNOWN or re.fullmatch(_ORDINARY, value):
            return
        if not (is_path(value) and value[0] in "/~."):  # that of a key's file
            plain = value.encode(errors="replace").decode()
            for spelling in {value, plain, quote(plain, safe=""), unquote(value), json.dumps(value)[1:-1]}:
                self._known[spelling] = bool(re.fullmatch(r"[\w+/=.~-]{16,}", spelling)) and looks_random(spelling)

    def _known_in(self, text: str) -> Iterator[Span]:
        for value, has_unique_pieces in self._known.copy().items() if len(text) >= _SHORTEST_KNOWN else ():
            yield from ((start, start + len(value)) for start in _occurrences(value, text))
            if has_unique_pieces:
                yield from _pieces(value, text)


def scrub_text(text: str) -> str:
    return Scrubber().text(text)


def scrub_command(command: list[str]) -> list[str]:
    return Scrubber().command(command)


def scrub_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return Scrubber().environment(environment)


def without_colours(text: str) -> str:
    return re.sub(_COLOUR, "", text) if "\x1b" in text or "\\" in text else text


def _recognised(text: str) -> list[Span]:
    return (_search_once if len(text) > _LONG_TEXT else _search)(text)


def _search(text: str) -> list[Span]:
    lower = text.encode("ascii", "replace").lower().decode()  # str.lower may change the length
    return [*secrets_by_form(text, lower), *labelled_secrets(text, lower)]


_search_once = functools.lru_cache(maxsize=1)(_search)
"""An incident's output is first learnt from and then saved, and a restart waits for both."""


def _secret_arguments(words: list[str], starts: list[int]) -> Iterator[Span]:
    """An argument goes whole, whatever blanks and quotes it holds."""
    for (previous, word), start in zip(pairwise(["", *words]), starts, strict=False):
        label, _, value = word.partition("=")
        is_taken = re.fullmatch(r"--?[\w.-]+", previous) and not word.startswith("--")
        if (is_taken and is_secret_variable(previous, word)) or (previous == "-p" and "sshpass" in words[:8]):
            yield start, start + len(word)
        elif re.match(r"[\w.+-]+=", word) and is_secret_variable(label, value):
            yield start + len(label) + 1, start + len(word)


def _occurrences(part: str, text: str) -> Iterator[int]:
    at = text.find(part)
    while at >= 0:
        yield at
        at = text.find(part, at + len(part))


def _pieces(value: str, text: str) -> Iterator[Span]:
    """Yield the start and the end of a value that was shortened or wrapped before it came here."""
    for start in _occurrences(value[:_SHORTEST_CUT_PIECE], text):
        end = start + common_start(value, text[start : start + _LONGEST_PIECE])
        is_cut = text.startswith(("...", "\u2026"), end) or (end == len(text) and end - start >= _SHORTEST_KNOWN)
        if is_cut or (end - start >= _SHORTEST_PIECE and looks_random(text[start:end].ljust(12))):
            yield start, end
    for at in _occurrences(value[-_SHORTEST_PIECE:], text):
        end = at + _SHORTEST_PIECE
        length = common_start(value[::-1], text[max(0, end - _LONGEST_PIECE) : end][::-1])
        if looks_random(text[end - length : end].ljust(12)):
            yield end - length, end


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif end > start:
            merged.append((start, end))
    return merged


def _without(text: str, spans: Iterable[Span]) -> str:
    parts, done = [], 0
    for start, end in _merged(spans):
        parts += [text[done:start], REMOVED, *re.findall(r"[\r\n]", text[start:end])]
        done = end
    return "".join([*parts, text[done:]])
