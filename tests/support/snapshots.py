"""Made-up threads, processes and snapshots."""

from stallwart.evidence.gpu import GpuSample
from stallwart.evidence.job import (
    Collective,
    Frame,
    Group,
    JobSnapshot,
    Process,
    Thread,
    Usage,
)
from tests.support.simulated_job import C10D


def thread(code, *inner, tid=10, **fields):
    stack = [*inner, Frame("main", "/work/train.py", 7, code=code)]
    return Thread(**{"tid": tid, "usage": Usage(), "still_for": 60, "stack": stack, **fields})


def locked(**fields):
    return thread("with lock:", **{"syscall": "futex", "private": True, "timed": False, **fields})


def spinning(**fields):
    return thread("loss.item()", **{"state": "R", "usage": Usage(cpu_seconds=1, wakeups=2), **fields})


def in_call(operation, **fields):
    return thread("", Frame(operation, C10D, 1), syscall="futex", private=True, timed=True, **fields)


def process(*threads, **fields):
    return Process(
        **{
            "pid": threads[0].tid,
            "parent": 1,
            "name": "train.py",
            "started_at": 0,
            "python": True,
            "threads": list(threads),
            **fields,
        }
    )


def snapshot(*processes, gpu=None):
    samples = [GpuSample(index=0, time=0, utilisation=gpu[0], memory_utilisation=gpu[1])] if gpu else []
    return JobSnapshot(time=0, window=1, root=10, processes=list(processes), gpu_samples=samples)


def rank(number, backend, main, *others, pending=(), **entry):
    main.tid = 10 * (number + 1)
    entries = [
        Collective(group=group, backend=backend, sequence=1, operation=name, done=False, **entry)
        for group, name in pending
    ]
    groups = [
        Group(name=name, backend=backend, ranks=[0, 1], sequence=sum(e.group == name for e in entries)) for name in "01"
    ]
    return process(
        main, *others, rank=number, world_size=2, uses_gpu=backend == "nccl", groups=groups, collectives=entries or None
    )
