"""Removes secrets from all text that came from a job, its command line or its environment.

Everything that is printed, stored or sent passes one of the `clean` functions, before it is shortened or wrapped. They
share what they learn, so a secret that was once seen beside its label also goes where it stands alone. If the search
fails, the text is withheld.

Importing this costs nothing: the patterns are loaded with the first text.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from stallwart.privacy.secrets import Scrubber

Value = TypeVar("Value")
WITHHELD = "[withheld: the search for secrets failed]"


def learn_job(command: Iterable[str], environment: Mapping[str, str]) -> None:
    """Learn a job's secrets. Those in this process's own command line and environment are always known."""
    with contextlib.suppress(Exception):  # if the search is broken, the text is withheld later
        scrubber = _shared_scrubber()
        scrubber.learn(environment.items())
        scrubber.learn_command(list(command))


def learn_output(output: bytes) -> None:
    """Learn the secrets that output shows beside their labels."""
    with contextlib.suppress(Exception):
        _shared_scrubber().learn_text(output.decode(errors="surrogateescape"))


def learn_from(value: object) -> None:
    """Learn the secrets in a structure that is not itself printed or stored."""
    with contextlib.suppress(OSError):
        clean(value)


def clean_text(text: str) -> str:
    return _or_else(WITHHELD, lambda: _scrubber().text(text))


def clean_lines(text: str) -> str:
    """The same, but lines without a secret keep their colours."""
    return _or_else(f"{WITHHELD}\n", lambda: _scrubber().lines(text))


def clean_output(output: bytes) -> bytes:
    """Lines without a secret stay byte for byte."""
    text = output.decode(errors="surrogateescape")
    return _or_else(f"{WITHHELD}\n", lambda: _scrubber().lines(text, learn=True)).encode(errors="surrogateescape")


def clean(value: Value) -> Value:
    """Return a copy of a structure. It also loses the bytes that are not UTF-8, which JSON cannot hold.

    Raises OSError if the structure cannot be taken apart, since every writer is ready for that.
    """
    try:
        from stallwart.privacy.structures import map_labelled

        try:
            return _clean_structure(value)
        except Exception:  # noqa: BLE001 - statuses and ids are still worth having
            return map_labelled(value, lambda _label, _text: WITHHELD, keys=False)
    except Exception as error:  # noqa: BLE001
        raise OSError(0, f"the search for secrets failed ({type(error).__name__})") from None


def clean_command(command: list[str], environment: Mapping[str, str] | None = None) -> list[str]:
    """The result does not depend on what else has been learnt, so that a later run can compare it with its own."""
    learn_job(command, environment or {})
    return _or_else([WITHHELD], lambda: _new_scrubber(environment).command(command))


def clean_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Like `clean_command`, for variables."""
    learn_job((), environment)
    return _or_else(dict.fromkeys(environment, WITHHELD), lambda: _new_scrubber(None).environment(environment))


def _or_else(withheld: Value, work: Callable[[], Value]) -> Value:
    try:
        return work()
    except Exception:  # noqa: BLE001 - an error of ours must reach neither the job nor its status
        return withheld


def _new_scrubber(environment: Mapping[str, str] | None) -> "Scrubber":
    from stallwart.privacy.secrets import Scrubber

    return Scrubber(environment)


@functools.cache
def _shared_scrubber() -> "Scrubber":
    scrubber = _new_scrubber({})
    scrubber.learn_command(sys.argv)  # which ends with the job's command
    return scrubber


def _scrubber() -> "Scrubber":
    scrubber = _shared_scrubber()
    scrubber.learn(os.environ.copy().items())
    return scrubber


def _clean_structure(value: Value) -> Value:
    from stallwart.privacy.structures import labelled_text, map_labelled

    def as_command(words: list[str]) -> list[str]:
        return _scrubber().command(words)

    value = map_labelled(value, lambda _, text: text, commands=as_command)  # a copy, which no other thread changes
    if not (texts := labelled_text(value)):
        return value
    cleaned = _scrubber().labelled(texts)
    return map_labelled(value, lambda label, text: cleaned[label, text])
