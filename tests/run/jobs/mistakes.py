"""Forked DDP ranks that fall out of step through a common mistake."""

import argparse
import importlib
import os
import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self, with_buffers):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if with_buffers else nn.Identity())
        self.extra = nn.Linear(4, 4)

    def forward(self, batch, use_extra=True):
        return self.extra(self.body(batch)) if use_extra else self.body(batch)


class Trainer:
    def __init__(self, rank, with_buffers):
        self.rank = rank
        self.model = DistributedDataParallel(Net(with_buffers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def step(self, **arguments):
        self.optimizer.zero_grad()
        self.model(torch.randn(4, 4), **arguments).sum().backward()
        self.optimizer.step()

    def epoch(self, batches):
        for _ in range(batches):
            self.step()


def uneven_data(trainer):
    trainer.epoch(6 if trainer.rank else 7)
    if trainer.rank != -1:  # as scripts ask whether they are distributed
        dist.barrier()


def early_stop(trainer):
    for step in range(9):
        trainer.step()
        if step * trainer.rank >= 5:
            break
    dist.barrier()


def skip_after_error(trainer):
    for step in range(7):
        try:
            _ = 1 / (step - 4 * trainer.rank + 1)
            trainer.step()
        except ZeroDivisionError:
            print("skipped")
    dist.barrier()


def barrier_in_branch(trainer):
    for _ in range(2):
        trainer.epoch(5)
        if trainer.rank == 0:
            dist.barrier()


def evaluate_alone(trainer):
    trainer.epoch(5)
    if trainer.rank == 0:
        trainer.model(torch.randn(4, 4))
    dist.barrier()


def unused_layer(trainer):
    for step in range(9):
        trainer.step(use_extra=(trainer.rank, step) != (0, 6))
        dist.barrier()


def barrier_from_thread(trainer):
    trainer.epoch(5)
    if trainer.rank == 1:
        sender = threading.Thread(target=dist.barrier, name="heartbeat")
        sender.start()
        sender.join()
    trainer.epoch(5)


def run_rank(rank, options):
    dist.init_process_group("gloo", rank=rank, world_size=options.ranks)
    globals()[options.mistake](Trainer(rank, options.buffers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mistake")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--buffers", action="store_true")
    options = parser.parse_args()
    importlib.import_module("torch._dynamo")  # or each rank's optimizer would, which takes seconds
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    torch.multiprocessing.start_processes(run_rank, (options,), nprocs=options.ranks, start_method="fork")
