"""One process of one active check. It runs on the user's Python (3.8 or later) and imports nothing of Stallwart.

The only argument is the task, as JSON. Each report is a line of JSON in the task's `report` file: `ready` once
PyTorch is loaded, and then the result.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

SIZES = (1, 1 << 10, 1 << 18, 1 << 23)  # elements: NCCL changes protocol with size, and some faults start at 512 KiB
TIMED_REPEATS = 8
MATRIX = 1024
FILLER = -1.0


class WrongResult(Exception):
    """Data came back different from what was expected."""


def fresh(torch: Any, seed: int, *shape: int, below: int = 4096) -> Any:
    """Return whole numbers, so that sums are exact. None is 0, which is how lost data tends to arrive."""
    return torch.randint(1, below, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def expect(got: Any, wanted: Any, what: str) -> None:
    got = got.cpu()
    wrong = got != wanted
    if count := int(wrong.sum()):
        how = "all zeros" if not got[wrong].any() else "never written" if (got[wrong] == FILLER).all() else "garbled"
        raise WrongResult(f"{what}: {count} of {wanted.numel()} values wrong ({how})")


def speed(torch: Any, devices: list[Any], step: Callable[[], object]) -> float:
    """Return GB/s of payload for a step that moves the largest size."""
    started = 0.0
    for repeats in (1, TIMED_REPEATS):  # the first round warms up, and lines the ranks up
        started = time.perf_counter()
        for _ in range(repeats):
            step()
        for device in devices:
            torch.cuda.synchronize(device)
    return TIMED_REPEATS * SIZES[-1] * 4 / (time.perf_counter() - started) / 1e9


def devices(torch: Any, task: dict[str, Any], _: list[Any]) -> dict[str, Any]:
    if not torch.cuda.is_available():
        if torch.version.cuda:
            torch.cuda.init()  # raises the reason
        return {"outcome": "skipped", "detail": f"PyTorch {torch.__version__} is built without CUDA"}
    found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {"uuids": [str(getattr(properties, "uuid", "")) for properties in found]}


def compute(torch: Any, task: dict[str, Any], gpus: list[Any]) -> dict[str, Any]:
    # Factors this small are exact also where the GPU multiplies in TF32.
    left, right = (fresh(torch, task["seed"] + side, MATRIX, MATRIX, below=16) for side in (0, 1))
    expect(left.to(gpus[0]), left, "copy to the GPU and back")
    expect(left.to(gpus[0]) @ right.to(gpus[0]) + 1, left @ right + 1, "matrix product")
    return {}


def peer_copy(torch: Any, task: dict[str, Any], gpus: list[Any]) -> dict[str, Any]:
    staged = task["through_host"]
    direct = not staged and gpus[0] != gpus[1] and torch.cuda.can_device_access_peer(gpus[0].index, gpus[1].index)

    def copy() -> None:
        target.copy_(source.cpu() if staged else source)

    for position, size in enumerate(SIZES):
        for way, (origin, destination) in enumerate((gpus, gpus[::-1])):
            # New values each time: a copy through the CPU can leave the right ones behind.
            values = fresh(torch, task["seed"] + 2 * position + way, size)
            source, target = values.to(origin), torch.full((size,), FILLER, device=destination)
            copy()
            expect(target, values, f"copy of {4 * size} bytes from the {('first', 'second')[way]} GPU")
    return {"gigabytes_per_second": speed(torch, gpus, copy), "transports": ["P2P" if direct else "host"]}


def _check_sums(torch: Any, task: dict[str, Any], mine: dict[int, Any], reduce: Callable[[list[Any]], object]) -> float:
    """`mine` maps the ranks of this process to their GPUs."""
    ranks = range(task["world_size"])
    for position, size in enumerate(SIZES):
        base = fresh(torch, task["seed"] + position, size)
        tensors = [(base * (rank + 1)).to(gpu) for rank, gpu in mine.items()]
        reduce(tensors)
        for tensor in tensors:
            expect(tensor, base * sum(rank + 1 for rank in ranks), f"sum of {4 * size} bytes")
    return speed(torch, list(mine.values()), lambda: reduce(tensors))


def all_reduce(torch: Any, task: dict[str, Any], gpus: list[Any]) -> dict[str, Any]:
    distributed, rank = torch.distributed, task["rank"]
    if not (distributed.is_available() and distributed.is_nccl_available()):
        return {"outcome": "skipped", "detail": "this PyTorch has no NCCL"}
    torch.cuda.set_device(gpus[rank])
    store = distributed.FileStore(task["store"], task["world_size"])
    distributed.init_process_group("nccl", store=store, rank=rank, world_size=task["world_size"])
    rate = _check_sums(torch, task, {rank: gpus[rank]}, lambda tensors: distributed.all_reduce(tensors[0]))
    return {"gigabytes_per_second": rate}


def all_reduce_one_process(torch: Any, task: dict[str, Any], gpus: list[Any]) -> dict[str, Any]:
    """Take the way of nn.DataParallel, through ncclCommInitAll."""
    if not hasattr(torch._C, "_nccl_all_reduce"):
        return {"outcome": "skipped", "detail": "this PyTorch has no NCCL"}
    return {"gigabytes_per_second": _check_sums(torch, task, dict(enumerate(gpus)), torch.cuda.nccl.all_reduce)}


def _report(task: dict[str, Any], **fields: Any) -> None:
    with open(task["report"], "a") as file:
        file.write(json.dumps(fields) + "\n")


def _run(task: dict[str, Any]) -> dict[str, Any]:
    import torch
    import torch.cuda.nccl
    import torch.distributed

    _report(task, ready=True)

    gpus = [torch.device("cuda", ordinal) for ordinal in task["ordinals"]]
    trials = (devices, compute, peer_copy, all_reduce, all_reduce_one_process)
    return {trial.__name__: trial for trial in trials}[task["kind"]](torch, task, gpus)


def main() -> None:
    task = json.loads(sys.argv[1])
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a supervisor blocks its signals, and that is inherited
    signal.alarm(task["lifetime"])  # ends this process also if its parent was killed
    try:
        _report(task, **{"outcome": "ok", **_run(task)})
    except WrongResult as wrong:
        _report(task, outcome="wrong", detail=str(wrong))
    except Exception as error:  # noqa: BLE001 - whatever PyTorch raises is the result
        _report(task, outcome="error", detail=f"{type(error).__name__}: {error}")
    # Leaving now would cut off peers that are still receiving. The parent ends all ranks together.
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


if __name__ == "__main__":
    main()
