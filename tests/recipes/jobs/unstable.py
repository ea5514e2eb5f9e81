"""Any program on a machine that fails in the way and at the step that FAULT names, such as "cuda 31"."""

import ctypes
import os
import time

fault, _, failing_step = os.environ["FAULT"].partition(" ")
for step in range(60):
    if str(step) == failing_step:
        if fault == "segfault":
            ctypes.string_at(0)
        raise RuntimeError("CUDA error: unspecified launch failure")
    print(f"step {step} loss {1 / (step + 1):.3f}", flush=True)
    time.sleep(0.005)
