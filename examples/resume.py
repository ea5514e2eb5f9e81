"""Training that survives its own death. It needs no GPU.

    stallwart run --max-restarts 1 -- python examples/resume.py ckpt --die-at 125

The first attempt is killed at step 125. The second resumes from step 120, and ends as an undisturbed run does.
"""

import argparse
import os
import signal

import torch

from stallwart.checkpoint import Checkpointer


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--die-at", type=int)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Dropout(0.1), torch.nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters())

    with Checkpointer(options.folder, {"model": model, "optimizer": optimizer}, every=10) as checkpoints:
        first = checkpoints.restore()
        print(f"starting at step {first}", flush=True)
        for step in range(first, 200):
            if step == options.die_at and first == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            inputs = torch.randn(32, 64)
            loss = (model(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            checkpoints.step()

    print(f"the weights add up to {sum(weight.sum().item() for weight in model.parameters())!r}")


if __name__ == "__main__":
    main()
