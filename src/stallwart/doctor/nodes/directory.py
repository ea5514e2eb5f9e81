"""The shared directory, with a deadline on every call, since a stalled mount never returns one."""

import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from stallwart.privacy import gate
from stallwart.util import files
from stallwart.util.background import BackgroundCall

T = TypeVar("T")


class DirectoryError(Exception):
    pass


def polls(seconds: float) -> Iterator[None]:
    """Yield at once, and then ever more rarely, the last time after the deadline."""
    started = time.monotonic()
    while True:
        waited = time.monotonic() - started
        yield
        if waited >= seconds:
            return
        time.sleep(min(1, 0.03 + waited / 10))


class SharedDirectory:
    def __init__(self, path: Path, deadline: float) -> None:
        self.path, self._deadline = path, deadline

    def names(self, name: str = "") -> list[str]:
        return self._call(lambda: files.names_in(self.path / name))

    def read(self, name: str, kind: type[T]) -> T | None:
        """What cannot be decoded is not there yet: a file system without links shows a file as it is written."""
        data = self._call(lambda: files.read_afresh(self.path / name))
        try:
            return None if data is None else msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError):
            return None

    def write(self, name: str, message: msgspec.Struct) -> None:
        self._call(lambda: files.replace(self.path / name, msgspec.json.encode(gate.clean(message))))

    def create(self, name: str, message: msgspec.Struct) -> bool:
        return self._call(lambda: files.create(self.path / name, msgspec.json.encode(gate.clean(message))))

    def remove(self, name: str) -> None:
        path = self.path / name
        self._call(lambda: shutil.rmtree(path, ignore_errors=True) if path.is_dir() else files.remove(path))

    def _call(self, work: Callable[[], T]) -> T:
        call = BackgroundCall(work)
        if not call.wait(self._deadline):
            raise DirectoryError(f"it did not answer within {self._deadline:g} s")
        try:
            return call.result()
        except OSError as error:
            raise DirectoryError(error.strerror or str(error)) from None
