"""Rebuilds Python tracebacks from the lines of one process: CPython's, IPython's, Rich's, loguru's and pytest's."""

import functools
import re
from collections import deque
from typing import Literal

from stallwart.evidence.log import Fate, LineSource, LogEvent, LogFrame
from stallwart.logs.lines import Line

ANCHORS = (
    "Traceback (",
    '", line ',
    "Error",
    "Exception",
    "KeyboardInterrupt",
    "terminated with the following",
    "-- Logging error",
)
MOST_FRAMES = 60
_LONGEST_FRAME = 1000
_MOST_IDLE_LINES = 30  # lines without a frame, after which a traceback counts as cut off

_HEADER = re.compile(r"Traceback \((?:most recent call last|innermost last)\)")
_FUNCTION = r"(?P<function>[^\s(]{1,200})"
_FRAMES = [
    re.compile(frame)
    for frame in (
        r"File [\"“](?P<file>[^\"”]{1,400})[\"”], line (?P<line>\d{1,9})"
        r"(?:, in (?P<function>[^\s(]{1,200}?)(?=\s|$|\(|Traceback)|(?:, in)?$)",  # CPython
        rf"^File (?P<file>[^:]{{1,2}}:?[^:]{{1,400}}):(?P<line>\d{{1,9}})(?:, in {_FUNCTION}|$)",  # IPython
        rf"^(?P<file>(?:Cell|Input) In ?\[\d{{0,6}}\]), (?:line (?P<line>\d{{1,9}}))?(?:,? ?in {_FUNCTION})?",
        r"^\[?(?P<file>[^\s\]]{1,400}\.py|<ipython-input-[\w-]{1,40}>)(?:\]\(\S{1,80}\))?(?::(?P<line>\d{1,9}):?)?"
        rf" in {_FUNCTION}(?:\(|$| line: )",  # Rich, pytest, older IPython, Colab
    )
]
_MODULE = r"(?:[A-Za-z_]\w{0,60}\.){0,12}"
_USUAL_EXCEPTION = re.compile(
    rf"({_MODULE}(?:(?:[A-Z_]\w{{0,60}})?Exception|[A-Z_]\w{{0,60}}Error|KeyboardInterrupt))"
    r"(?:\(\w{1,60}\)| \(see above for traceback\))?(?::|$)"
)
_ANY_EXCEPTION = re.compile(
    rf"({_MODULE}_?[A-Z][A-Z\d_]{{0,20}}[a-z]\w{{0,60}}|(?:\w{{1,60}}\.){{1,8}}(?:\w{{0,20}}error|timeout))(?::|$)"
)
_GLUED_EXCEPTION = re.compile(r"\b([A-Z][A-Za-z]{1,60}(?:Error|Exception)): ")
_NOT_EXCEPTIONS = re.compile(
    r"(?:\w*Warning|Epoch|Step|Loss|Train\w*|Iter\w*|Note|Killed|Aborted|Terminated|Failures|Message|Arguments)$"
)
_FIGURE = re.compile(r" {0,8}(?:-?\d{1,9}\.\d{1,20}(?![.\d])|tensor\(|nan\b)")
_DECORATION = re.compile(r"^(?:E {3,7}(?=\S)| {0,8}[|│] |traceback : |`{1,3}|\*\*)")
_ENTRY_POINTS = {"<module>", "_run_module_as_main", "_bootstrap", "_wrap", "spawn_main", "<cell", None}
_OPENINGS: dict[str, Fate] = {
    "Exception ignored": "ignored",
    "Error in atexit": "ignored",
    "--- Logging error": "ignored",
    "Exception in thread": "thread",
}
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error")


class TracebackReader:
    """Rebuilds the tracebacks in one stream of lines. Unlabelled processes share a stream, and may interleave."""

    def __init__(self) -> None:
        self._frames: deque[LogFrame] = deque(maxlen=MOST_FRAMES)
        self._outermost: LogFrame | None = None
        self._raised_at: dict[str, list[LogFrame]] = {}
        self._last: Line | None = None
        self._open = 0
        self._interleaved = self._has_header = False
        self._idle = 0
        self._column = 0
        self._after_frame = False
        self._fate: Fate | None = None
        self._chained: Literal["cause", "context"] | None = None
        self._spawned_rank: int | None = None
        self._opener: LineSource | None = None
        """From a logger's header on the traceback's first line, which the others lack."""

    @property
    def is_open(self) -> bool:
        return self._open > 0

    def cut_off(self) -> LogEvent | None:
        """Return the traceback that the log ends in, if it never got to its error."""
        if not self._open or not self._frames or self._interleaved or self._last is None:
            return None
        event = self._finish(self._last, "", "Traceback, cut off before its error" if self._has_header else "")
        event.exception = None
        return event

    def read(self, line: Line) -> LogEvent | bool:
        """Return the exception that the line gives, or else whether the line is a mere part of a traceback."""
        # Drop as much as stood before the header, once the frames have shown that every line has such a prefix.
        message = line.message[self._column :] if self._open and self._frames else line.message
        text = _DECORATION.sub("", message).strip(" \t│`")
        if self._read_opening(text):
            return True
        frame = parse_frame(text)
        if frame:
            self._add(frame, line)
        if header := _HEADER.search(line.message):
            self._begin(line, header.start())
            # A logger or a wrapper may put an error of its own before the header.
            return len(text) < header.end() - header.start() + 60 or bool(frame) or "──" in text
        if frame:
            return True
        return self._read_exception(line, message, text) or self._read_source(message, text)

    def _read_opening(self, text: str) -> bool:
        if text.startswith("During handling of the above"):
            self._chained = "context"
        elif text.startswith("The above exception was the direct"):
            self._chained = "cause"
        elif spawned := _SPAWNED.search(text):
            self._spawned_rank, self._fate, self._open = int(spawned[1]), "uncaught", 0
        elif fate := next((fate for start, fate in _OPENINGS.items() if text.startswith(start)), None):
            self._fate, self._chained = fate, None
        else:
            return False
        return True

    def _begin(self, line: Line, column: int) -> None:
        if not self._open or self._chained or self._idle > 3:
            self._reset()
        self._open += 1
        self._has_header = True
        self._interleaved |= self._open > 1
        self._idle, self._column = 0, column
        self._opener = None if self._interleaved else LineSource(rank=line.rank, local_rank=line.local_rank)
        if line.from_excepthook and not line.has_header:
            self._fate = self._fate or "uncaught"
        elif line.level:
            self._fate = self._fate or "logged"

    def _reset(self) -> None:
        self._frames.clear()
        self._has_header = False
        self._raised_at.clear()
        self._outermost, self._interleaved, self._open, self._column = None, False, 0, 0

    def _add(self, frame: LogFrame, line: Line) -> None:
        if not self._open:
            self._reset()
            self._open = 1
        if not self._frames and line.message.find("File ") != self._column + 2:
            self._column = 0
        self._outermost = self._outermost or frame
        self._frames.append(frame)
        self._last = line
        self._idle, self._after_frame = 0, True

    def _read_source(self, message: str, text: str) -> bool:
        if not self._open:
            return False
        self._idle += 1
        if self._idle > _MOST_IDLE_LINES:
            self._open = 0
        is_source = message.startswith(("  ", "\t", "│", "╰", "--", "-> ", "> ")) or text.startswith("raise ")
        is_source = self._after_frame and (is_source or not text) and "what():" not in text
        self._after_frame = is_source or (self._after_frame and self._idle == 1 and not _USUAL_EXCEPTION.match(text))
        if self._interleaved and text.startswith("raise ") and len(self._raised_at) < MOST_FRAMES:
            self._raised_at[text[6:].partition("(")[0]] = list(self._frames)[-1:]
        return is_source

    def _read_exception(self, line: Line, message: str, text: str) -> LogEvent | None:
        found = _USUAL_EXCEPTION.match(text)
        if found and not self._open and _FIGURE.match(text, found.end()):
            return None  # a metric, such as MeanSquaredError
        if found and self._after_frame and self._open and self._idle == 0 and ":" not in text and message[:4] == "    ":
            return None  # a line of source code that merely names an exception
        if not found and self._open and self._after_frame and not message.startswith(" "):
            found = _ANY_EXCEPTION.match(text)
            found = None if found and _NOT_EXCEPTIONS.match(found[1]) else found
        if not found and self._open and (self._interleaved or not message.startswith(" ")):
            found = _GLUED_EXCEPTION.search(text)
        return self._finish(line, found[1], text[found.start() :]) if found else None

    def _finish(self, line: Line, name: str, text: str) -> LogEvent:
        event = LogEvent(line=line.number, text=text, exception=name, writer=line.writer(), time=line.time)
        event.level, event.chained, event.fate = line.level, self._chained, self._fate
        if self._open:
            frames = self._raised_at.get(name, []) if self._interleaved else self._frames
            event.frames = list(reversed(frames))
            if event.fate is None and self._outermost and self._has_header:
                event.fate = None if self._outermost.function in _ENTRY_POINTS else "logged"
            self._open -= 1
        if self._opener is not None and event.writer == LineSource():
            event.writer = self._opener
        if self._spawned_rank is not None and event.writer.rank is None:
            event.writer = LineSource(local_rank=self._spawned_rank, host=line.host)
        self._chained = self._fate = self._opener = None
        self._after_frame = False
        return event


@functools.lru_cache(maxsize=1024)
def parse_frame(text: str) -> LogFrame | None:
    if len(text) > _LONGEST_FRAME or ("File " not in text and " in " not in text and " In" not in text):
        return None
    for form in _FRAMES:
        if found := form.search(text):
            return LogFrame(found["file"], int(found["line"]) if found["line"] else None, found["function"])
    return None
