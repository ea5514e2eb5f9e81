"""Decompresses a stream, converts it to chunks of UTF-8, and tells text from binary data."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

CHUNK = 1 << 20
LEAST_UNPACKED = 512 << 20
MOST_GROWTH = 200
"""A compressed file is read until it has grown by this factor, but at least to `LEAST_UNPACKED` bytes."""

_SNIFFED = 8192
_CONTROL = bytes(set(range(1, 32)) - set(b"\a\b\t\n\v\f\r\x1b"))
_NOT_ASCII = bytes(range(128, 256))


class _Counted(io.RawIOBase):
    """Counts the bytes read from a stream, and replays its head, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self.count = 0
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


def read_chunks(stream: IO[bytes], complain: Callable[[str], None]) -> Iterator[bytes]:
    """Yield the decompressed content. On damage or at the size limit, call `complain` and stop."""
    head = stream.read(CHUNK)
    source = _Counted(head, stream)
    unpacker = _open_unpacker(head, source)
    if unpacker is None:
        yield from _in_whole_lines(head, stream)
        return
    pieces: list[bytes] = []
    total = waiting = 0
    try:
        while piece := unpacker.read1(CHUNK // 8):
            pieces.append(piece)
            total, waiting = total + len(piece), waiting + len(piece)
            if total > max(LEAST_UNPACKED, MOST_GROWTH * source.count):
                complain(
                    f"was read only up to {total >> 20:,} MiB, the limit for its packed size; unpack it to read all"
                )
                break
            if waiting >= CHUNK:
                yield b"".join(pieces)
                pieces, waiting = [], 0
    except Exception as error:  # noqa: BLE001 - each format's module has error types of its own
        complain(f"is damaged or cut short after {total:,} unpacked bytes ({error})")
    if pieces:
        yield b"".join(pieces)


def _in_whole_lines(chunk: bytes, stream: IO[bytes]) -> Iterator[bytes]:
    """Chunks that end with a line save the scanner from copying them again."""
    while chunk:
        yield chunk + stream.readline(_SNIFFED)
        chunk = stream.read(CHUNK)


def _open_unpacker(head: bytes, source: Any) -> Any:
    if head.startswith(b"\x1f\x8b"):
        import gzip

        return gzip.GzipFile(fileobj=source)
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return _Zstandard(source)
    if head.startswith(b"\xfd7zXZ\0"):
        import lzma

        return lzma.LZMAFile(source)
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        import bz2

        return bz2.BZ2File(source)
    return None


class _Zstandard:
    """Reads zstd. Unlike the library's own reader, it raises for a frame that is cut short."""

    _READ_BYTES = 256  # packed bytes, which can hold up to 8 MiB

    def __init__(self, source: Any) -> None:
        import zstandard

        self._source = io.BufferedReader(source)
        self._decompressor = zstandard.ZstdDecompressor()
        self._frame: Any = None
        self._left = b""

    def read1(self, _size: int) -> bytes:
        while packed := self._left or self._source.read(self._READ_BYTES):
            self._frame = self._frame or self._decompressor.decompressobj()
            data: bytes = self._frame.decompress(packed)
            self._left = self._frame.unused_data
            self._frame = None if self._frame.eof else self._frame
            if data:
                return data
        if self._frame:
            raise EOFError("the last frame has no end")
        return b""


def wide_encoding(head: bytes) -> str | None:
    """Return the name of UTF-16, as PowerShell writes it, or of UTF-32. UTF-8 is scanned without decoding."""
    encoding = json.detect_encoding(head.lstrip(b"\0") if head.startswith(bytes(4)) else head)  # a rotated log's hole
    return None if encoding.startswith("utf-8") else encoding


def as_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    return (text.encode(errors="replace") for text in codecs.iterdecode(chunks, encoding, "replace"))


def is_binary(head: bytes) -> bool:
    """Long runs of NUL do not count: logs get them when they are rotated, or written over NFS."""
    sample = b"".join(head.strip(b"\0")[:_SNIFFED].split(b"\0" * 16))
    odd = len(sample) - len(sample.translate(None, _CONTROL + b"\0"))
    # A log in any language has ASCII spaces, digits and line ends. Binary data that passed for UTF-16 has hardly any.
    plain = len(sample.translate(None, _NOT_ASCII)) - odd
    return odd > 16 + len(sample) // 100 or odd > len(sample) // 4 or plain < len(sample) // 30
