"""A model that can no longer be read once CUDA has failed, at step 47."""

import torch

from stallwart.checkpoint import Checkpointer

model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
with Checkpointer("ckpt", {"model": model}, every=5, write_every=3600) as checkpoints:
    for step in range(checkpoints.restore(), 60):
        if step == 47:
            model.to("meta")
            raise RuntimeError("CUDA error: unspecified launch failure")
        model.weight += 1
        checkpoints.step()
        print(f"step {step} loss {1 / (step + 1):.3f}", flush=True)
