"""Says when a failure may come from one of the few things that a job finds different under `stallwart run`."""

import re

from stallwart.diagnose.job.failures import principal_failures
from stallwart.evidence.job import JobEvidence

_IMPORT = re.compile(r"ModuleNotFoundError|ImportError|No module named|PYTHONPATH")
_THREADS = re.compile(r"multi-?threaded|single-?threaded|\b(unshare|setns)\b")
_CAPTURE = re.compile(r"stream is capturing|during capture|StreamCapture|capturing stream")
_TERMINAL = re.compile(r"Inappropriate ioctl for device")
_NO_PROBE = "If it works with --no-probe, the fault is ours."


def notes_on_interference(job: JobEvidence, headline: str) -> list[str]:
    failures = principal_failures(job.look)
    stacks = [frame for failure in failures for frame in failure.stack]
    text = "\n".join([headline, *(each.text for each in failures), *(frame.function for frame in stacks)])
    has_probe = any(process.probed for process in job.look.processes)
    notes = []
    if job.set_pythonpath and _IMPORT.search(text):
        notes.append(
            "Stallwart set PYTHONPATH to load its probe, so a script that sets it only when it is empty did not. "
            f"Set it before `stallwart run`. {_NO_PROBE}"
        )
    if any(re.search(r"/stallwart/probe/\w+\.py$", frame.file) for frame in stacks):
        notes.append(f"It failed inside Stallwart's probe. {_NO_PROBE}")
    if has_probe and _THREADS.search(text):
        notes.append(f"Stallwart's probe adds a thread to a process that loads a GPU library. {_NO_PROBE}")
    if has_probe and _CAPTURE.search(text) and any(each.process.rank is not None for each in failures):
        notes.append(f"Stallwart's probe asks CUDA about collectives, except in captures made from Python. {_NO_PROBE}")
    if _TERMINAL.search(text):
        notes.append("Under Stallwart a job's output goes to a pseudo-terminal that is not its controlling terminal.")
    return notes
