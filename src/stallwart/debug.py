"""The debug log: each decision with its reason, and the whole traceback of an error of ours."""

import logging
import os
from typing import IO

from stallwart.errors import UserError
from stallwart.privacy import gate
from stallwart.util.text import printable

VARIABLE = "STALLWART_DEBUG"
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Every line is marked as ours, so that in the job's own log file it is not taken for the job's."""
        text = printable(gate.clean_text(super().format(record)), keep_lines=True)
        start = f"stallwart: debug {self.formatTime(record, '%H:%M:%S')}.{record.msecs:03.0f} [{record.process}]"
        return "\n".join(f"{start} {line}" for line in text.splitlines())


def start_debug_log(setting: str) -> None:
    """`setting` is the variable's value: a word such as 1 for standard error, or a file to add to."""
    if setting.lower() in _OFF:
        return
    handler = logging.StreamHandler(None if setting.lower() in _ON else _open(setting))
    handler.setFormatter(_Formatter("%(name)s: %(message)s"))
    logging.raiseExceptions = False  # a full disk costs only the log
    logger = logging.getLogger("stallwart")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)


def _open(path: str) -> IO[str]:
    try:
        return open(path, "a", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        raise UserError(f"{VARIABLE}: cannot write to {path}: {error.strerror}") from None
