"""How a job takes a stand-in GPU. `Driver` in recipes/hardware.py makes NVML show that while the process lives."""

import json
import os
import time
from pathlib import Path


def visible():
    return [int(name[-1]) for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]


def use(*indices, utilisation=98, watts=155):
    for index in indices:
        draft = Path(f"card{index}.draft")
        draft.write_text(json.dumps({"pid": os.getpid(), "utilisation": utilisation, "watts": watts}))
        draft.replace(f"card{index}.json")


def wait_until_seen():
    """A real job has run for minutes before it fails. NVML is asked every 5 s, and each second in a pause."""
    time.sleep(6)
