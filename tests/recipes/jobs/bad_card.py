"""Four ranks on Gloo. Whichever is on the third card fails some epochs after each start, and aborts as it unwinds."""

import multiprocessing
import os
import sys
import threading
import time
from multiprocessing.util import Finalize
from pathlib import Path

import cards
import torch
import torch.distributed as dist

checkpoint = Path("checkpoint")


def destructor():
    print("terminate called after throwing an instance of 'c10::Error'", file=sys.stderr)
    print("  what():  CUDA error: unknown error", file=sys.stderr, flush=True)
    os.abort()


def train_epoch(card, epoch):
    if card == 2 and epoch == {"1": 19, "2": 26}.get(os.environ["STALLWART_ATTEMPT"]):
        cards.wait_until_seen()
        Finalize(None, destructor, exitpriority=0)
        raise RuntimeError("CUDA error: unknown error")
    dist.all_reduce(torch.ones(4))
    time.sleep(0.01)


def main(rank, first):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "4"}
    card = cards.visible()[rank]
    cards.use(card)
    dist.init_process_group("gloo")
    threading.Thread(target=(finished := threading.Event()).wait).start()  # after an error, a rank hangs at exit
    for epoch in range(first, 30):
        train_epoch(card, epoch)
        if rank == 0:
            checkpoint.write_text(str(epoch + 1))
            print(f"epoch {epoch} loss {1 / (epoch + 1):.3f}", flush=True)
    dist.barrier()
    finished.set()


first = int(checkpoint.read_text()) if checkpoint.exists() else 0
ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank, first)) for rank in range(4)]
for rank in ranks:
    rank.start()
for rank in ranks:
    rank.join()
sys.exit(any(rank.exitcode for rank in ranks))
