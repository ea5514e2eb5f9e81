"""One node's side of the tests between nodes. It runs on the user's Python (3.8 or later), and needs no Stallwart.

It loads PyTorch once, and forks the ranks of each test, so that a hung one can be killed. Each line of standard input
is a rank's task as JSON, or null to end all ranks. Each line of standard output is a rank's report.
"""

from __future__ import annotations

import contextlib
import datetime
import io
import json
import os
import runpy
import select
import signal
import time
from collections.abc import Callable
from typing import Any

LARGEST = {"nccl": 1 << 24, "gloo": 1 << 22}  # elements
TIMED_REPEATS = {"nccl": 8, "gloo": 2}
# After an all-reduce of this many seconds no larger one follows, or a slow link would pass for a hung one.
LONG_ENOUGH = 0.1
Report = Callable[..., None]
_single = runpy.run_path(os.path.join(os.path.dirname(__file__), "worker.py"))


def devices(torch: Any, task: dict[str, Any], _: Report) -> dict[str, Any]:
    if torch.cuda.is_available() and not torch.distributed.is_nccl_available():
        return {"outcome": "skipped", "detail": "this PyTorch has no NCCL"}
    return dict(_single["devices"](torch, task, []))


def all_reduce(torch: Any, task: dict[str, Any], report: Report) -> dict[str, Any]:
    distributed, rank, world = torch.distributed, task["rank"], task["world_size"]
    timeout = datetime.timedelta(seconds=task["lifetime"])
    report(stage=f"connecting to {task['address']}")
    # Rank 0 listens on a port of the system's choice, from now until it is killed.
    store = distributed.TCPStore(task["address"], task["port"], world, rank == 0, timeout, wait_for_workers=False)
    report(stage="setting up", port=store.port)
    device = torch.device("cpu") if task["ordinal"] is None else torch.device("cuda", task["ordinal"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(task["backend"], store=store, rank=rank, world_size=world, timeout=timeout)
    rate = _check_sums(torch, task, device, report)
    with contextlib.suppress(RuntimeError):  # the rank that finishes first is killed, perhaps with the store
        store.set(f"done{rank}", "")
        store.wait([f"done{other}" for other in range(world)])
    return {"gigabytes_per_second": rate}


def _check_sums(torch: Any, task: dict[str, Any], device: Any, report: Report) -> float:
    """Return GB/s of payload, at the size that went fastest."""

    def timed(tensor: Any) -> float:
        started = time.perf_counter()
        torch.distributed.all_reduce(tensor)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - started

    size, best, world = 1, 0.0, task["world_size"]
    while size <= LARGEST[task["backend"]]:
        what = f"sum of {4 * size} bytes"
        report(stage=f"in the {what}")
        base = _single["fresh"](torch, task["seed"] + size, size)
        tensor = (base * (task["rank"] + 1)).to(device)
        timed(tensor)
        _single["expect"](tensor, base * (world * (world + 1) // 2), what)
        timed(torch.zeros(1).to(device))  # lines the ranks up, or the first to come would time its wait
        seconds = min(timed(tensor) for _ in range(TIMED_REPEATS[task["backend"]]))
        best = max(best, 4 * size / seconds / 1e9)
        votes = torch.tensor([float(seconds > LONG_ENOUGH and size > 1 << 10)]).to(device)
        timed(votes)
        if votes.item():
            break
        size *= 4 if size >= 1 << 14 else 128
    return best


def _fork_rank(torch: Any, task: dict[str, Any], report: Report) -> int:
    if pid := os.fork():
        return pid
    try:
        _run_rank(torch, task, report)
    finally:
        os._exit(1)


def _run_rank(torch: Any, task: dict[str, Any], report: Report) -> None:
    signal.alarm(task["lifetime"])  # ends this process also if its parent was killed
    os.environ.update(task["settings"])
    try:
        report(**{"outcome": "ok", **{"devices": devices, "all_reduce": all_reduce}[task["kind"]](torch, task, report)})
    except _single["WrongResult"] as wrong:
        report(outcome="wrong", detail=str(wrong))
    except Exception as error:  # noqa: BLE001 - whatever PyTorch raises is the result
        report(outcome="error", detail=_describe(error))
    signal.pause()  # the other ranks of this node may still need its connections


def _describe(error: Exception) -> str:
    """NCCL's own message comes last. A line must stay short enough to reach the pipe in one piece."""
    lines = f"{type(error).__name__}: {error}".split("\nException raised from")[0].strip().splitlines()
    return " ".join(line[:300] for line in lines[:1] + lines[1:][-1:]).encode("ascii", "replace").decode()


def _reporter(channel: int, task: dict[str, Any]) -> Report:
    def report(**fields: Any) -> None:
        os.write(channel, json.dumps({"test": task["test"], "rank": task["rank"], **fields}).encode() + b"\n")

    return report


def _serve(torch: Any, channel: int) -> None:
    ranks: dict[int, Report] = {}
    tasks = io.FileIO(0)  # without a buffer, no line can lie unread where select does not see it
    while True:
        if select.select([0], [], [], 0.2)[0]:
            line = tasks.readline()
            if task := json.loads(line or "null"):
                report = _reporter(channel, task)
                ranks[_fork_rank(torch, task, report)] = report
                continue
            while ranks:
                os.kill(ranks.popitem()[0], signal.SIGKILL)
            if not line:
                return
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in ranks:
                    killed = os.WIFSIGNALED(ended[1])
                    how = signal.strsignal(os.WTERMSIG(ended[1])) if killed else f"status {os.WEXITSTATUS(ended[1])}"
                    ranks.pop(ended[0])(outcome="error", detail=f"the process ended: {how}")


def main() -> None:
    channel = os.dup(1)
    os.dup2(2, 1)  # libraries print too
    report = _reporter(channel, {"test": 0, "rank": 0})
    try:
        import torch
        import torch.distributed

        if not torch.distributed.is_available():
            raise ImportError("this PyTorch has no torch.distributed")
    except Exception as error:  # noqa: BLE001 - a broken installation raises anything
        report(outcome="error", detail=_describe(error))
    else:
        report(outcome="ok")
        _serve(torch, channel)
    os._exit(0)


if __name__ == "__main__":
    main()
