"""Freezes in the driver at step 40, and then ignores SIGTERM. Blocking launches hide that."""

import ctypes
import os
import time
from pathlib import Path

import cards

cuda, checkpoint = ctypes.CDLL("./libcuda.so.1"), Path("checkpoint")


def train_step(step):
    time.sleep(0.02)
    if step == 40 and not os.environ.get("CUDA_LAUNCH_BLOCKING"):
        cards.use(0, utilisation=3, watts=27)
        cuda.cuStreamSynchronize()


cards.use(0)
for step in range(int(checkpoint.read_text()) if checkpoint.exists() else 0, 50):
    train_step(step)
    checkpoint.write_text(str(step + 1))
    print(f"step {step} loss {1 / (step + 1):.3f}", flush=True)
