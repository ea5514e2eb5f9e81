"""Takes the snapshot of the machine in a child, so that neither its time nor its memory is the supervisor's."""

import contextlib
import os
import subprocess
import sys
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct, structs

from stallwart.collect import procfs
from stallwart.findings import Finding
from stallwart.util.process import end_helper, end_with_reader, python_running, start_helper

if TYPE_CHECKING:
    from stallwart.evidence.machine import Machine

_MOST_EXTRA_SECONDS = 8


class CheckRequest(Struct, kw_only=True):
    """The job for which the machine is checked."""

    environment: dict[str, str]
    command: list[str]
    own_pids: set[int]
    uses_gpu: bool
    several_gpus: bool
    nvml_deadline: float


class MachineCheck(Struct):
    """A snapshot of the machine, left as JSON until it is needed, and its findings."""

    snapshot: msgspec.Raw
    findings: list[Finding]
    """Those that matter to this job."""

    def machine(self) -> "Machine":
        from stallwart.evidence.machine import Machine

        return msgspec.json.decode(self.snapshot, type=Machine)


def check_machine(request: CheckRequest) -> MachineCheck | None:
    """Return None when it could not be taken in time."""
    plain = {name: value for name, value in request.environment.items() if (name + value).isprintable()}
    program = [word for word in request.command[:1] if word.isprintable()]
    question = msgspec.json.encode(structs.replace(request, environment=plain, command=program))
    try:
        child = start_helper(
            python_running(__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError:
        return None
    try:
        return msgspec.json.decode(_answer(child, question, request.nvml_deadline + 3), type=MachineCheck)
    except subprocess.TimeoutExpired:
        end_helper(child)
    except msgspec.MsgspecError:
        pass
    return None


def _answer(child: "subprocess.Popen[bytes]", question: bytes, deadline: float) -> bytes:
    """Ranks that spin on every core slow it down, so it gets more time for as long as it works."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return child.communicate(question, timeout=deadline - 1)[0]
    for _ in range(_MOST_EXTRA_SECONDS):
        before = procfs.stat(child.pid)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=1)[0]
        now = procfs.stat(child.pid)
        if not (before and now and (now.cpu_seconds > before.cpu_seconds or now.state == "R")):
            break
    return child.communicate(timeout=0)[0]


def main() -> None:
    from stallwart.collect.evidence import knowledge_for_a_job
    from stallwart.diagnose.machine import findings_for_job, judge_machine
    from stallwart.machine.interpreter import job_python
    from stallwart.machine.snapshot import take_snapshot

    end_with_reader(sys.stdout.fileno())
    os.nice(5)
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=CheckRequest)
    knowledge, _ = knowledge_for_a_job()
    python = job_python(request.command, request.environment)
    machine = take_snapshot(
        environment=request.environment,
        python=python,
        knowledge=knowledge,
        nvml_deadline=request.nvml_deadline,
        deadline=request.nvml_deadline + 1.5,
    )
    for gpu in machine.gpus:  # the job's own stopped or dying ranks are no leftovers
        gpu.users = gpu.users and [user for user in gpu.users if user.pid not in request.own_pids]
    findings = judge_machine(machine, knowledge)
    relevant = findings_for_job(findings, uses_gpu=request.uses_gpu, several_gpus=request.several_gpus)
    sys.stdout.buffer.write(msgspec.json.encode(MachineCheck(msgspec.Raw(msgspec.json.encode(machine)), relevant)))
    sys.stdout.flush()
    os._exit(0)  # a collector may be stuck
