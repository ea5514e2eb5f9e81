"""Prints what PyTorch does in a script that asks for cuDNN, pinned memory and workers."""

import json
import os

import torch
from torch.utils.data import DataLoader


class Pids:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.tensor(os.getpid())


torch.backends.cudnn.enabled = True
loader = DataLoader(Pids(), num_workers=1, persistent_workers=True, pin_memory=True)
batch = next(iter(loader))
with torch.backends.cudnn.flags(enabled=True):
    seen = {"cudnn": torch.backends.cudnn.enabled, "pins": loader.pin_memory, "worker": int(batch) != os.getpid()}
if torch.cuda.is_available():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(2, 8, 16, 16).cuda()).sum().item()
    seen["cudnn_ran"] = any("cudnn" in event.name for event in profile.events())
    seen["pinned"] = [batch.is_pinned(), torch.ones(4).pin_memory().is_pinned()]
print(json.dumps(seen))
