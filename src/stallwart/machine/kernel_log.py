"""Reads the kernel log, live or from a machine's files, by whichever way this user is allowed to."""

import collections
import os
import re
import subprocess
import time

from stallwart.diagnose.knowledge import Knowledge
from stallwart.evidence.log import LogEvidence
from stallwart.evidence.machine import Machine
from stallwart.logs.scan import scan_bytes
from stallwart.machine.files import Files
from stallwart.util.process import run_helper

MOST_LINES = 20_000
MOST_BYTES = 64 << 20
_MOST_ARCHIVED = 4
_KERNEL_ONLY = ("/var/log/kern.log", "/var/log/dmesg")
_ARCHIVED = ("/dmesg*", "/sos_commands/kernel/dmesg")
_MIXED = ("/var/log/syslog", "/var/log/messages")
_FROM_KERNEL = re.compile(rb" kernel: |NVRM: |^\[ *\d+\.\d+\] ")
_BOOT, _LOAD = b" Linux version ", b"NVRM: loading NVIDIA "


class KernelLogUnreadable(Exception):
    """This user can read neither /dev/kmsg nor the journal."""


def read_kernel_log(since: float | None = None, deadline: float = 1.5) -> str:
    """Return this boot's kernel messages, the newest `MOST_LINES`, from the Unix time `since` on."""
    try:
        return _read_ring_buffer(since)
    except OSError as error:
        reason = error.strerror
    journal = _read_journal(since, deadline)
    if journal is None:
        raise KernelLogUnreadable(f"/dev/kmsg: {reason}, and the journal shows no kernel messages to this user")
    return journal


def _read_ring_buffer(since: float | None) -> str:
    booted_at = time.time() - time.monotonic()
    lines: collections.deque[str] = collections.deque(maxlen=MOST_LINES)
    with open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as device:
        for _ in range(50 * MOST_LINES):
            try:
                record = os.read(device.fileno(), 8192)
            except BrokenPipeError:  # the kernel overwrote records while we read
                continue
            except BlockingIOError:
                break
            if not record:
                raise OSError(0, "not the kernel's ring buffer")  # containers mount /dev/null there
            header, _, text = record.decode(errors="replace").partition(";")
            seconds = int(header.split(",")[2]) / 1e6
            if since is None or booted_at + seconds >= since:
                first_line = text.partition("\n")[0]
                lines.append(f"[{seconds:12.6f}] {first_line}\n")
    return "".join(lines)


def _read_journal(since: float | None, deadline: float, *options: str) -> str | None:
    """Return the kernel messages that the journal has kept for this user."""
    command = ["journalctl", "--dmesg", "--quiet", "--no-pager", "--output=short-unix", f"--lines={MOST_LINES}"]
    try:
        result = run_helper([*command, *options], deadline)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = result.stdout.decode(errors="replace").splitlines(keepends=True)
    if result.returncode or not lines:  # without the right group, journalctl succeeds and prints nothing
        return None
    kept = []
    wanted = since is None
    for line in lines:
        stamp = line.partition(" ")[0]
        if since is not None and stamp.replace(".", "", 1).isdigit():
            wanted = float(stamp) >= since
        if wanted:
            kept.append(line)
    return "".join(kept)


def read_live_log(machine: Machine, knowledge: Knowledge) -> None:
    try:
        _add(machine, "kernel log", read_kernel_log().encode(errors="replace"), knowledge)
    except KernelLogUnreadable as error:
        machine.unread["kernel_logs"] = str(error)
    # A lost GPU or a machine check forces a reboot, and only then does anyone look.
    if text := _read_journal(None, 1.0, "--boot=-1"):
        log = _add(machine, "kernel log of the previous boot", text.encode(errors="replace"), knowledge)
        machine.last_boot_lines[log.source] = log.lines + 1


def read_log_files(files: Files, machine: Machine, knowledge: Knowledge) -> None:
    archived = [path for pattern in _ARCHIVED for path in files.glob(pattern)][:_MOST_ARCHIVED]
    for path in (*_KERNEL_ONLY, *archived, *_MIXED):
        log = _add_file(files, machine, path, knowledge, mixed=path in _MIXED)
        older = _last_rotated(files, path) if path not in archived else None
        rotated = _add_file(files, machine, older, knowledge, mixed=path in _MIXED) if older else None
        if log and rotated and log.source in machine.last_boot_lines:
            machine.last_boot_lines[rotated.source] = rotated.lines + 1


def _last_rotated(files: Files, path: str) -> str | None:
    """Debian numbers its rotated logs, and Red Hat dates them."""
    dated = [each for each in files.glob(f"{path}-*") if each[-8:].isdigit()]
    return f"{path}.1" if files.exists(f"{path}.1") else max(dated, default=None)


def _add_file(files: Files, machine: Machine, path: str, knowledge: Knowledge, *, mixed: bool) -> LogEvidence | None:
    data = files.data(path, MOST_BYTES, from_end=True)
    if data is None and files.is_forbidden(path):
        machine.unread.setdefault("kernel_logs", f"this user may not read {path}")
    if not data or data.isspace():
        return None
    if mixed and not (b" kernel: " in data or b"NVRM: " in data or data.startswith(b"[")):
        return None
    source = path if len(data) < MOST_BYTES else f"{path} (its last {MOST_BYTES >> 20} MiB)"
    log = _add(machine, source, data, knowledge)
    if mixed and log.events:  # what other programs log there is neither evidence nor ours to keep
        lines = data.split(b"\n")
        log.events = [each for each in log.events if _FROM_KERNEL.search(b"".join(lines[each.line - 1 : each.line]))]
    return log


def _add(machine: Machine, source: str, data: bytes, knowledge: Knowledge) -> LogEvidence:
    scanned = scan_bytes(source, data, knowledge)
    log = LogEvidence(source=source, lines=scanned.lines, events=[event for event in scanned.events if event.rules])
    for mark, lines in ((_BOOT, machine.last_boot_lines), (_LOAD, machine.last_load_lines)):
        if (position := data.rfind(mark)) > 0:
            lines[source] = data.count(b"\n", 0, position) + 1
    machine.kernel_logs.append(log)
    return log
