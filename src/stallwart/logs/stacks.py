"""Reads dumps of running or crashing threads: py-spy, faulthandler, gdb, and native backtraces."""

import re
from collections import deque

from stallwart.evidence.log import LineSource, LogFrame, Stack
from stallwart.logs.lines import Line

ANCHORS = ("most recent call first", "Python v", "(idle)", "(active", "#0  ", "backtrace (", "Process ", "stack trace")
MOST_STACKS = 2000
MOST_FRAMES = 60

_PROCESS = re.compile(r"Process (\d{1,9}): ")
_PARENT = re.compile(r"Parent Process: ?(\d{1,9})")
_THREAD = re.compile(r"(?:Current thread|Thread) (?:0x[\dA-Fa-f]{1,16}|\d{1,20}) [(\[]|Stack \(most recent call first")
_FRAMES = [
    re.compile(frame)
    for frame in (
        r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,9}) in (?P<function>\S{1,200})$',  # faulthandler
        r"(?P<function>[^\s(][^(]{0,200}?) {1,40}\((?P<file>[^\s():]{1,2}:?[^():]{0,400}?\.(?:pyx?|so[.\d]{0,20}|"
        r"cc?|cpp|h)|<[\w .]{1,60}>)(?::(?P<line>\d{1,9}))?\)$",  # py-spy
        r"#\d{1,3} (?P<function>\S{1,200}) from (?P<file>\S{1,400}):(?P<line>\d{1,9})$",  # the NCCL watchdog
        r"#\d{1,3} {1,3}(?:0x[\da-f]{1,16} in )?(?P<function>[^(]{1,300}?) ?\((?:.{0,900}\) (?:from|at) "
        r"(?P<file>[^\s:]{1,400})(?::(?P<line>\d{1,9}))?$)?",  # gdb
        r"\d{1,3} 0x[\da-f]{8,16} (?P<function>[^(]{1,300})\(\) {1,3}(?P<file>[^\s:]{1,400})(?P<line>)",  # UCX
    )
]


def parse_dumped_frame(text: str) -> LogFrame | None:
    for form in _FRAMES:
        # Many errors end in their place, "reason (file.cc:12)". A function's name has no colon before a space.
        if (found := form.match(text)) and ": " not in found["function"]:
            return LogFrame(found["file"] or "", int(found["line"]) if found["line"] else None, found["function"])
    return None


class StackDumpReader:
    """Collects the stacks in one log, thread by thread."""

    def __init__(self) -> None:
        self.stacks: deque[Stack] = deque(maxlen=MOST_STACKS)
        self._current: dict[str, Stack] = {}
        self._process = 0
        self._pid: int | None = None
        self._parent: int | None = None

    def read(self, line: Line) -> bool:
        """Say whether the line belongs to a dump."""
        text = line.message.strip()
        if process := _PROCESS.match(text):
            self._process, self._pid, self._parent = line.number, int(process[1]), None
            self._current.pop(line.stream, None)
            return False
        if parent := _PARENT.match(text):
            self._parent = int(parent[1])
            return True
        if _THREAD.match(text):
            self._begin(line, text)
            return True
        frame = parse_dumped_frame(text) if text.endswith(")") or text[:1] in "F#0123456789" else None
        if frame is None:
            if text and not line.message.startswith((" ", "\t")):
                self._current.pop(line.stream, None)
            return False
        stack = self._current.get(line.stream)
        if stack is None or (stack.frames and text.startswith("#0 ")):
            stack = self._begin(line, "")
        if len(stack.frames) < MOST_FRAMES:
            stack.frames.append(frame)
        return True

    def _begin(self, line: Line, thread: str) -> Stack:
        writer = LineSource(rank=line.rank, local_rank=line.local_rank, host=line.host, pid=self._pid or line.pid)
        stack = Stack(line=line.number, writer=writer, process=self._process, parent=self._parent, thread=thread[:200])
        if len(self._current) >= MOST_STACKS:
            self._current.clear()
        self.stacks.append(stack)
        self._current[line.stream] = stack
        return stack
