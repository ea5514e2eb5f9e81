"""Stands in for a GPU behind the interface of `workers.card`: real PyTorch and the real kernels, on the CPU.

Run as a script, it is a Python whose workers get this card. STAND_IN_GPUS then lists each card's fault, or null.
"""

import contextlib
import ctypes
import json
import os
import sys
import time
from types import SimpleNamespace

GOOD_LAUNCHES = 8
"""Fewer than the one lap that every test makes however slow the machine is."""


def list_cards():
    faults = json.loads(os.environ["STAND_IN_GPUS"])
    # CUDA's order is not nvidia-smi's.
    return [{"index": index, "uuid": f"GPU-{len(faults) - 1 - index}"} for index in range(len(faults))]


class Card:
    name, multiprocessors, capability, shares_host_memory = "Stand-in", 4, (8, 6), False

    def __init__(self, ordinal=0, free=48 << 20):
        import torch

        self._torch, self.device, self.free = torch, torch.device("cpu"), free
        self._kernels = ctypes.CDLL(os.environ["STAND_IN_KERNELS"])
        self.fault = json.loads(os.environ.get("STAND_IN_GPUS", "[null]"))[-1 - ordinal]
        self.launches = 0

    def free_bytes(self):
        return self.free

    def allocate(self, byte_count):
        self.free -= byte_count
        return self.allocate_on_host(byte_count, pinned=False)

    def allocate_on_host(self, byte_count, pinned):
        return self._torch.full((byte_count // 8,), 0x0BAD, dtype=self._torch.int64)

    def new_stream(self):
        return SimpleNamespace(synchronize=lambda: None)

    def using(self, stream):
        return contextlib.nullcontext()

    def launcher(self, kernel, blocks, threads, job, stream):
        def launch():
            self.launches += 1
            if self.before_launch(kernel, job) != "drop":
                getattr(self._kernels, f"launch_{kernel}")(blocks, threads, ctypes.byref(job))

        return launch

    def before_launch(self, kernel, job):
        if self.fault == "stuck bit" and kernel == "sweep" and job.first_word == 0:
            ctypes.c_uint64.from_address(job.data + 0x1238).value |= 1 << 41
        elif self.fault == "launch failure" and self.launches > GOOD_LAUNCHES:
            raise RuntimeError("CUDA error: unspecified launch failure\nCUDA kernel errors might be reported later")
        elif self.fault == "hang" and self.launches > GOOD_LAUNCHES:
            time.sleep(600)


if __name__ == "__main__":
    sys.modules["workers.card"] = sys.modules["__main__"]
    sys.path[0] = ""  # as under `python -c`
    program, sys.argv = sys.argv[2], ["-c", *sys.argv[3:]]
    exec(program, {})
