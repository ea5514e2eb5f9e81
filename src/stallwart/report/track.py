"""Thins a growing row of slots. Sums, extremes and pauses survive, so a dip or a stall stays visible."""

import msgspec

from stallwart.report.timeline import Slot, Stretch

MOST_SLOTS = 640


class Track:
    """Finished slots are kept as JSON, which takes a tenth of the memory and makes saving them almost free."""

    def __init__(self, start: float = 0, most: int = MOST_SLOTS) -> None:
        self._start = self._open_since = start
        self._most = most
        self._width = 0.9
        self._closed: list[bytes] = []
        self._open: Slot | None = None

    def add(self, slot: Slot) -> None:
        self._open = (self._open or Slot(slot.end)).absorb(slot)
        if slot.end - self._open_since >= self._width:
            self._closed.append(msgspec.json.encode(self._open))
            self._open, self._open_since = None, slot.end
        if len(self._closed) >= self._most:
            pairs = zip(self._closed[::2], self._closed[1::2], strict=True)
            self._closed = [msgspec.json.encode(unpack(first).absorb(unpack(second))) for first, second in pairs]
            self._width = max(2 * self._width, 0.95 * (self._open_since - self._start) / len(self._closed))

    def stretch(self) -> Stretch:
        slots = [*self._closed, msgspec.json.encode(self._open)] if self._open else self._closed
        end = self._open.end if self._open else self._open_since
        return Stretch(start=self._start, end=end, slots=msgspec.Raw(b"[" + b",".join(slots) + b"]"))


def unpack(slot: bytes) -> Slot:
    return msgspec.json.decode(slot, type=Slot)
