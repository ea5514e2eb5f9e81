"""Runs a program of programs.py for real, and checks each result. Usage: generated.py SEED [--cuda]"""

# ruff: noqa: E402

import argparse
import gc
import os
import subprocess
import sys
import threading
import time

gc.disable()  # a third of the time that PyTorch takes to load

import torch
import torch.distributed as dist
from programs import generate

CYCLES_A_SECOND = 1_700_000_000


class Rank:
    def __init__(self, rank, program, cuda):
        self.rank, self.program, self.cuda = rank, program, cuda
        self.device = "cuda:0" if cuda else "cpu"
        self.groups = [dist.group.WORLD, *(dist.new_group(list(ranks)) for ranks in program.groups[1:])]
        self.flag = torch.zeros(1, device=self.device)
        self.matrix = torch.ones(8192, 8192, device=self.device) if cuda else None
        self.works, self.threads = {}, []
        self.reset()

    def reset(self):
        """While a kernel of NCCL's waits for its peer, an allocation could wait for that kernel."""
        size = len(self.program.steps)
        self.tensors = [
            [torch.full((64,), self.rank + 1.0, device=self.device) for _ in range(size + 1)]
            for _ in self.program.operations
        ]

    def warm_up(self):
        """NCCL connects on first use, and CUDA loads a kernel then. Both block."""
        for number, operation in enumerate(self.program.operations):
            if self.rank in operation.ranks:
                self.call(number)
                torch.cuda.synchronize()
        self.quiet_kernel(0)
        self.busy_kernel(0.02)
        self.reset()
        torch.cuda.synchronize()
        dist.barrier()

    def issue(self, number):
        (kind, group, ranks), (mine, *others) = self.program.operations[number], self.tensors[number]
        group = self.groups[group]
        if kind == "all_reduce":
            works = [dist.all_reduce(mine, group=group, async_op=True)]
        elif kind == "all_gather":
            works = [dist.all_gather(others[: len(ranks)], mine, group=group, async_op=True)]
        elif kind == "broadcast":
            works = [dist.broadcast(mine, ranks[0], group=group, async_op=True)]
        elif kind == "transfer":
            works = [dist.isend(mine, ranks[1], group) if self.rank == ranks[0] else dist.irecv(mine, ranks[0], group)]
        else:
            at = ranks.index(self.rank)
            send = dist.P2POp(dist.isend, mine, ranks[(at + 1) % len(ranks)], group)
            works = dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, others[0], ranks[at - 1], group)])
        self.works[number] = works

    def wait(self, number):
        for work in self.works.pop(number):
            work.wait()

    def call(self, number):
        (kind, group, ranks), (mine, *others) = self.program.operations[number], self.tensors[number]
        group = self.groups[group]
        if kind == "all_reduce":
            dist.all_reduce(mine, group=group)
        elif kind == "all_gather":
            dist.all_gather(others[: len(ranks)], mine, group=group)
        elif kind == "broadcast":
            dist.broadcast(mine, ranks[0], group=group)
        elif kind == "barrier":
            dist.barrier(group)
        elif kind == "coalesced":
            with dist._coalescing_manager(group):
                dist.all_reduce(mine, group=group)
                dist.all_reduce(others[0], group=group)
        elif kind == "transfer" and self.rank == ranks[0]:
            dist.send(mine, ranks[1], group)
        elif kind == "transfer":
            dist.recv(mine, ranks[0], group)
        else:
            self.issue(number)
            self.wait(number)

    def delegate(self, number, seconds):
        def later():
            time.sleep(seconds)
            with torch.cuda.stream(torch.cuda.Stream() if self.cuda else None):
                self.call(number)

        self.threads.append(threading.Thread(target=later, daemon=bool(number % 2)))
        self.threads[-1].start()

    def sync(self):
        self.flag.item()

    def sleep(self, seconds):
        time.sleep(seconds)

    def poll(self, seconds):
        threading.Timer(seconds, (ready := threading.Event()).set).start()
        while not ready.is_set():
            time.sleep(0.1)

    def compute(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            sum(range(20_000))
            time.sleep(0.001)

    def child(self, seconds):
        work = (
            f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: sum(range(20000)), time.sleep(0.001)"
        )
        subprocess.run([sys.executable, "-c", work], check=True)

    def quiet_kernel(self, seconds):
        torch.cuda._sleep(int(seconds * CYCLES_A_SECOND))

    def busy_kernel(self, seconds):
        for _ in range(int(seconds * 50)):
            self.matrix @ self.matrix

    def check(self):
        for (kind, _, ranks), (mine, *others) in zip(self.program.operations, self.tensors, strict=True):
            if self.rank in ranks and kind != "barrier":
                total, before = sum(ranks) + len(ranks), ranks[ranks.index(self.rank) - 1]
                found, wanted = {
                    "all_gather": (others[len(ranks) - 1], ranks[-1] + 1),
                    "broadcast": (mine, ranks[0] + 1),
                    "transfer": (mine, ranks[0] + 1),
                    "ring": (others[0], before + 1),
                }.get(kind, (mine, total))
                assert found[0].item() == wanted, (kind, ranks, found[0].item())


def run(rank, program, cuda):
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")  # ranks share a GPU
    dist.init_process_group("nccl" if cuda else "gloo", rank=rank, world_size=len(program.steps))
    here = Rank(rank, program, cuda)
    if cuda:
        here.warm_up()
    for action, number, seconds in program.steps[rank]:
        getattr(here, action)(*[number] * (number >= 0), *[seconds] * (seconds > 0))
    for thread in here.threads:
        thread.join()
    if cuda:
        torch.cuda.synchronize()
    here.check()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--pauses", nargs="+", help="the kinds that may occur")
    options = parser.parse_args()
    backend = "nccl" if options.cuda else "gloo"
    made = generate(options.seed, backend, idle=(6, 9), busy=(6, 9), most_ranks=3, kinds=options.pauses)
    torch.multiprocessing.start_processes(run, (made, options.cuda), nprocs=len(made.steps), start_method="fork")
    print("finished")
