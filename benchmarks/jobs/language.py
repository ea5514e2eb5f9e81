"""What the train_*.py drivers share: their options, a text to learn, a small model, and the faults to put in."""

import argparse
import inspect
import os
import signal
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

VOCABULARY, LENGTH, BATCH = 256, 64, 8
TRAINING_SAMPLES, EVALUATION_SAMPLES = 640, 160
FAULT_AT = 12
"""The step, or the number of samples or batches that a loader's worker has handled."""

parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float, default=60, help="end with the first epoch that ends after this long")
parser.add_argument("--cuda", action="store_true")
parser.add_argument("--ranks", type=int, default=2)
parser.add_argument("--workers", type=int, default=1)
parser.add_argument("--fault", choices=["callback", "collator", "collective", "loader", "kill"])
parser.add_argument("--pretrained", help="a causal language model that the Trainer fine-tunes")
OPTIONS = parser.parse_args()
BEGAN = time.monotonic()

SHARES_A_GPU = OPTIONS.cuda and OPTIONS.ranks > torch.cuda.device_count()
if SHARES_A_GPU:  # each rank poses as a node of its own
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"host{os.environ['RANK']}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if OPTIONS.cuda else torch.device("cpu")


def is_due(fault, count):
    """A fault strikes the last rank, and only once, so that a restart cures it."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    if (fault, count, rank) != (OPTIONS.fault, FAULT_AT, OPTIONS.ranks - 1) or Path("struck").exists():
        return False
    Path("struck").touch()
    return True


class Text(Dataset):
    """The bytes of a module of Python's own."""

    def __init__(self, module, samples):
        source = bytearray(inspect.getsource(module).encode())
        self.rows = torch.frombuffer(source, dtype=torch.uint8)[: samples * LENGTH].long().view(-1, LENGTH)
        self.served = 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.served += 1
        if is_due("loader", self.served):
            near, _silent = socket.socketpair()
            near.recv(1)
        return self.rows[index]


class Collator:
    def __init__(self):
        self.batches = 0

    def __call__(self, rows):
        return self.collate(rows)

    def collate(self, rows):
        self.batches += 1
        if is_due("collator", self.batches):
            rows[0] = rows[0][1:]
        tokens = torch.stack(rows)
        return {"input_ids": tokens, "labels": tokens}


def after_step(step):
    if is_due("callback", step):
        raise KeyError("eval_accuracy")
    if is_due("collective", step):
        dist.broadcast(torch.zeros(4, device=DEVICE), src=0)
    if is_due("kill", step):
        os.kill(os.getpid(), signal.SIGKILL)


def texts():
    return Text(argparse, TRAINING_SAMPLES), Text(inspect, EVALUATION_SAMPLES)


def loaders(*, sharded=False):
    """Return the loaders for training and evaluation. Lightning and Accelerate share out the samples themselves."""
    settings = {"batch_size": BATCH, "num_workers": OPTIONS.workers, "pin_memory": True}
    return [
        DataLoader(
            text,
            collate_fn=Collator(),
            sampler=torch.utils.data.DistributedSampler(text) if sharded else None,
            **settings,
        )
        for text in texts()
    ]


def gpt2():
    from transformers import AutoModelForCausalLM, GPT2Config

    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 128, "n_layer": 2, "n_head": 4}
    return AutoModelForCausalLM.from_config(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))


def join_group():
    if OPTIONS.cuda:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if OPTIONS.cuda else "gloo")


def time_is_up():
    """All ranks must ask, and get the same answer."""
    elapsed = torch.tensor(time.monotonic() - BEGAN, device=DEVICE)
    if dist.is_initialized():
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() >= OPTIONS.seconds


def run_epochs(model, optimizer, save):
    """The plain loop, for the parts of PyTorch that bring none."""
    training, evaluation = loaders(sharded=True)
    step = 0
    for epoch in range(1 << 30):
        training.sampler.set_epoch(epoch)
        model.train()
        for batch in training:
            model(**{name: tensor.to(DEVICE) for name, tensor in batch.items()}).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            after_step(step)
        model.eval()
        with torch.no_grad():
            losses = [model(**{name: tensor.to(DEVICE) for name, tensor in batch.items()}).loss for batch in evaluation]
        if dist.get_rank() == 0:
            print(f"epoch {epoch} step {step} loss {torch.stack(losses).mean().item():.4f}", flush=True)
        save()
        if time_is_up():
            return
