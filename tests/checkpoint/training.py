"""A training run in which every kind of state bears on the final weights."""

import os
import random
import signal
import sys
import time
import zlib
from typing import NamedTuple

import numpy
import torch
import torch.distributed as dist

from stallwart.checkpoint import Checkpointer


class Result(NamedTuple):
    resumed_at: int
    weights: dict


class Net(torch.nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embedding = torch.nn.Embedding(17, width)
        self.hidden = torch.nn.Linear(width, width)
        self.norm = torch.nn.BatchNorm1d(width)
        self.head = torch.nn.Linear(width, 17, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen = torch.nn.Parameter(torch.randn(3, dtype=torch.bfloat16), requires_grad=False)
        self.register_buffer("mask", torch.full((2,), -torch.inf))

    def forward(self, tokens):
        return self.head(torch.dropout(self.norm(self.hidden(self.embedding(tokens))), 0.2, self.training))


def digest(model):
    whole = {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in model.state_dict().items()}
    return {name: zlib.crc32(t.cpu().reshape(-1).view(torch.uint8).numpy()) for name, t in whole.items()}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def train(
    directory, steps=24, *, width=32, sharded=False, scaled=True, bare=False, device="cpu", on_step=None, **options
):
    """`on_step(step)` is called in mid-step: after the optimizer, before the scheduler."""
    torch.manual_seed(0)
    model = net = Net(width).to(device)
    if sharded:
        from torch.distributed.fsdp import fully_shard

        net.frozen.data = net.frozen.data.float()
        fully_shard(net, mesh=dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),)))
    elif dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=device == "cuda" or None)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [7, 19], 0.5)
    scaler = torch.amp.GradScaler(device, growth_interval=5, enabled=scaled and not sharded)
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(1 + rank())
    state = {"model": net if bare else model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    with Checkpointer(directory, state, **{"every": 5, **options}) as checkpoints:
        for step in range(first := checkpoints.restore(), steps):
            tokens = torch.randint(17, (2, 8), device=device)
            loss = torch.nn.functional.cross_entropy(model(tokens[0]), tokens[1])
            optimizer.zero_grad()
            scaler.scale(loss * (random.random() + numpy.random.rand())).backward()
            scaler.step(optimizer)
            scaler.update()
            if on_step:
                on_step(step)
            scheduler.step()
            checkpoints.step()
    return Result(first, digest(net))


class At(NamedTuple):
    """Does something at a step, on one rank."""

    step: int
    action: object
    rank: int = 0

    def __call__(self, step):
        if (step, rank()) == (self.step, self.rank):
            self.action()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def fail():
    raise ValueError("a bad batch")


def index_out_of_range():
    torch.zeros(4, device="cuda")[torch.tensor([99], device="cuda")].item()


def die_in_mid_copy():
    """In the next snapshot, when some of its tensors are in the buffer."""
    from stallwart.checkpoint.memory import Buffer

    tensor_at, calls = Buffer.tensor_at, []

    def dying(*arguments):
        calls.append(None)
        return die() if len(calls) == 4 else tensor_at(*arguments)

    Buffer.tensor_at = dying


def die_before_agreeing():
    """In the next snapshot, when the other ranks have all of theirs."""
    from stallwart.checkpoint.store import snapshot

    snapshot.seal = lambda *_: (time.sleep(0.3), die())


if __name__ == "__main__":
    fault = At(13, globals()[sys.argv[3]]) if os.environ["STALLWART_ATTEMPT"] == "1" else None
    print(tuple(train(sys.argv[1], device=sys.argv[2], on_step=fault)))
