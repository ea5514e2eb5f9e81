"""Forked DDP ranks that fall out of step through a common mistake."""

import argparse
import importlib
import os
import threading
import time
from pathlib import Path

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
        (loss := self.model(torch.randn(4, 4), **arguments).sum()).backward()
        self.optimizer.step()
        loss.item()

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
    trainer.epoch(5)  # NCCL lets the first pair pass


def epoch_alone(trainer):
    """Rank 0 keeps to a routine, and it is the others' barrier that is new."""
    trainer.epoch(5)
    if trainer.rank == 0:
        trainer.epoch(2)
    dist.barrier()


def forget_the_group(trainer):
    heads, replica = dist.new_group([0, 2]), dist.new_group([0, 1])
    for step in range(9):
        if trainer.rank != 1 and step > 4:
            dist.all_reduce(torch.ones(dist.get_world_size(heads)))
        if trainer.rank != 2:
            dist.broadcast(torch.ones(4), src=0, group=replica)
        trainer.step()


def both_send(trainer):
    trainer.epoch(3)
    dist.send(torch.ones(4), dst=1 - trainer.rank)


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


def load_index(is_cached):
    if is_cached:
        return
    dist.barrier()


def return_early(trainer):
    trainer.epoch(5)
    load_index(is_cached=trainer.rank > 0)
    trainer.epoch(5)


def generate(trainer):
    for _ in range(3 + trainer.rank):
        trainer.model(torch.randn(4, 4))


def uneven_generation(trainer):
    trainer.epoch(3)
    generate(trainer)
    dist.barrier()


def group_alone(trainer):
    trainer.epoch(5)
    if trainer.rank == 1:
        dist.new_group(backend="gloo")
    trainer.epoch(5)


def send_past_a_stage(trainer):
    group, data = dist.new_group([1, 2, 3]), torch.ones(1 << 22)
    if trainer.rank == 1:
        dist.send(data, dst=3, group=group)
    elif trainer.rank:
        dist.recv(data, src=trainer.rank - 1, group=group)
    dist.barrier()


def own_root(trainer):
    trainer.epoch(3)
    dist.broadcast(torch.ones(4), src=0 if trainer.rank == 2 else 2)


def stage_stops(trainer):
    """Two pipeline stages, each split over two ranks. Rank 3 stops, and rank 0 shares no subgroup with it."""
    rank, data = trainer.rank, torch.ones(1 << 22)
    tensor = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    pipeline = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    for step in range(9):
        if step == 5:
            threading.Thread(target=dump_later, args=(rank,), daemon=True).start()
            if rank == 3:
                threading.Event().wait()
        dist.all_reduce(data, group=tensor)
        (dist.recv if rank < 2 else dist.send)(data, (rank + 2) % 4, group=pipeline)
        data[0].item()


def dump_later(rank):
    """As PyTorch's watchdog would, at its timeout."""
    time.sleep(2)
    if dist.get_backend() == "nccl":
        Path(f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_nccl_trace())


def groups_in_two_orders(trainer):
    first, second = (dist.new_group(), torch.ones(4)), (dist.new_group(), torch.ones(4))
    for step in range(9):
        for group, data in (second, first) if (trainer.rank, step) == (2, 5) else (first, second):
            dist.all_reduce(data, group=group)
        data[0].item()


def exit_with_a_queued_collective(trainer):
    """With NCCL, all_reduce returns before it has run."""
    data = torch.ones(1 << 22)
    trainer.epoch(3)
    time.sleep(trainer.rank)
    dist.all_reduce(data)
    if trainer.rank:
        data[0].item()


def slow_but_right(trainer):
    """A group and a chain of sends, each with one member that comes late while the others wait."""
    rank, data = trainer.rank, torch.ones(1 << 22)
    trainer.epoch(3)
    time.sleep(3 * (rank == 1))
    group = dist.new_group([0, 1], backend="gloo")
    dist.barrier()
    time.sleep(3 * (rank == 0))
    if rank:
        dist.recv(data, src=rank - 1)
    if rank < 2:
        dist.send(data, dst=rank + 1)
        dist.barrier(group)
    dist.barrier()
    data[0].item()
    dist.destroy_process_group()  # or NCCL's last sends may be cut off


def run_rank(rank, options):
    if options.cuda:
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")  # ranks share a GPU
        torch.cuda.set_device(0)
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if options.cuda else "gloo", rank=rank, world_size=options.ranks)
    globals()[options.mistake](Trainer(rank, options.buffers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mistake")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--buffers", action="store_true")
    parser.add_argument("--cuda", action="store_true")
    options = parser.parse_args()
    importlib.import_module("torch._dynamo")  # or each rank's optimizer would, which takes seconds
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    torch.multiprocessing.start_processes(run_rank, (options,), nprocs=options.ranks, start_method="fork")
