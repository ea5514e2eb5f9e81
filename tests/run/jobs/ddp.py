"""A small DDP job in which one scenario plays at step 12. Usage: ddp.py SCENARIO [--spawn N [--fork]] [--cuda]

Each scenario is a function of the rank. The moment that it begins goes to the file `struck`.
"""

# ruff: noqa: E402

import argparse
import atexit
import contextlib
import ctypes
import datetime
import gc
import http.server
import importlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

gc.disable()  # a third of the time that PyTorch takes to load

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

PAUSE = float(os.environ.get("PAUSE", "8"))
STEP = 12
DEVICE = "cuda:0" if "--cuda" in sys.argv else "cpu"
GROUPS = {}


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(1000))


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def connected_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


def send_keep_alives():
    """NCCL does so for as long as it runs: 240 bytes a second in a job of three ranks."""
    sender, _receiver = connected_pair()
    while True:
        sender.send(b"x" * 60)
        time.sleep(0.5)


def reduce_one(group=None, size=1):
    tensor = torch.ones(size, device=DEVICE)
    dist.all_reduce(tensor, group=group)
    return tensor.sum().item()


def take_lock_twice():
    lock = threading.Lock()
    with lock, lock:
        pass


def deadlock(rank):
    if rank == 1:
        take_lock_twice()


def deadlock_amid_noise(rank):
    """Every rank logs a heartbeat, and the one that only waits has a busy child."""

    def heartbeat():
        while True:
            print("still alive", flush=True)
            time.sleep(0.3)

    if rank == 0:
        in_background(heartbeat)
        subprocess.Popen([sys.executable, "-c", "import os\nos.nice(10)\nwhile True: pass"])
    else:
        take_lock_twice()


def hold_gil(rank):
    if rank == 1:
        ctypes.PyDLL(None).sleep(3600)


def freeze(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)


def stuck_child(rank):
    if rank == 1:
        subprocess.run(["sleep", "3600"], check=True)


def stuck_download(rank):
    if rank == 1:
        client, _server = connected_pair()
        client.recv(1)


def dead_prefetcher(rank):
    def prefetch():
        raise OSError("shard 7 is truncated")

    if rank == 1:
        in_background(prefetch)
        queue.Queue().get()


def late_in_subgroup(rank):
    """Rank 0 waits for rank 1, which waits in a subgroup for rank 2."""
    if rank == 2:
        take_lock_twice()
    if rank == 1:
        reduce_one(GROUPS["pair"])


def extra_barrier(rank):
    if rank == 1:
        dist.barrier()


def crossed_groups(rank):
    for name in ("first", "second") if rank == 0 else ("second", "first"):
        reduce_one(GROUPS[name])


def both_receive(rank):
    tensor = torch.ones(1, device=DEVICE)
    dist.recv(tensor, src=1 - rank)
    tensor.item()


def different_sizes(rank):
    reduce_one(size=1 << 20 if rank == 1 else 8)


def extra_reduction(rank):
    """Gloo aborts in whichever rank receives more than it expects."""
    if rank == 1:
        reduce_one(size=3000)


def finish_early(rank):
    return rank == 1


def raise_in_one(rank):
    if rank == 1:
        raise ValueError("label 11 is out of range")


def raise_once(rank):
    if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        threading.Thread(target=threading.Event().wait).start()
        raise ValueError("label 11 is out of range")


def raise_and_linger(rank):
    if rank == 1:
        threading.Thread(target=threading.Event().wait).start()
        raise ValueError("label 11 is out of range")


def raise_then_hang_in_finally(rank):
    try:
        raise_in_one(rank)
    finally:
        if rank == 1:
            time.sleep(3600)


def raise_then_tidy_slowly(rank):
    try:
        raise_in_one(rank)
    except ValueError:
        dist.destroy_process_group()
        time.sleep(20)
        raise


def raise_then_exit_hard(rank):
    try:
        raise_in_one(rank)
    except ValueError:
        os._exit(7)


def segfault(rank):
    if rank == 1:
        ctypes.string_at(0)


def get_killed(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def get_terminated(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)


def index_out_of_range(rank):
    if rank == 1:
        torch.zeros(4, device=DEVICE)[torch.tensor([9], device=DEVICE)].cpu()


def endless_kernel(rank):
    if rank == 0:
        torch.cuda._sleep(40_000_000_000)  # ends by itself after about 20 s
        torch.zeros(1, device=DEVICE).item()


def endless_loop(rank):
    if rank == 1:
        spin(3600)


def train_for_ever(rank):
    while True:
        reduce_one()
        time.sleep(0.2)


def deadlock_in_backward(rank):
    """On a GPU, the hook runs on a thread that Python did not start."""
    if rank == 1:
        tensor = torch.ones(1, device=DEVICE, requires_grad=True)
        tensor.register_hook(lambda _: take_lock_twice())
        tensor.sum().backward()


def compute_in_backward(rank):
    if rank == 1:
        tensor = torch.ones(1, device=DEVICE, requires_grad=True)
        tensor.register_hook(lambda _: spin(PAUSE))
        tensor.sum().backward()


def compute(rank):
    if rank == 1:
        spin(PAUSE)


def compute_in_pool(rank):
    if rank == 1:
        with ThreadPoolExecutor() as pool:
            pool.submit(spin, PAUSE).result()


def compute_while_polled(rank):
    if rank == 0:
        spin(PAUSE)
        Path("ready").touch()
    while not Path("ready").exists():
        time.sleep(0.05)


def run_short_commands(rank):
    for _ in range(int(PAUSE * 3) * rank):
        subprocess.run(["true"], check=True)
        time.sleep(0.3)


def compute_on_gpu(rank):
    """One synchronising call that lasts the whole pause, with real work behind it."""
    if rank == 0:
        data = torch.ones(1 << 31, device=DEVICE)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(100):
                data.mul_(1.0001)
        began = time.monotonic()
        graph.replay()
        torch.cuda.synchronize()
        once = time.monotonic() - began
        for _ in range(int(PAUSE / once)):
            graph.replay()
        torch.cuda.synchronize()


def download_slowly(rank):
    class Trickle(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            for _ in range(int(PAUSE * 2)):
                self.wfile.write(b"x" * 50)
                time.sleep(0.5)

    if rank == 0:
        server = http.server.HTTPServer(("127.0.0.1", 0), Trickle)
        in_background(server.handle_request)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{server.server_port}/").read()


def evaluate_slowly(rank):
    if rank == 0:
        for _ in DataLoader(range(int(PAUSE * 2))):
            time.sleep(0.5)


def retry_after_error(rank):
    """An idle pause in the clean-up after an error that a caller then swallows."""
    with contextlib.suppress(ValueError):
        try:
            raise_in_one(rank)
        finally:
            time.sleep(PAUSE * (rank == 1))


def nap(rank):
    if rank == 1:
        time.sleep(PAUSE)


def nap_until_told(rank):
    if rank == 1:
        Path("napping").write_text("yes")
        while not os.path.exists("go"):
            time.sleep(0.1)


def thread_sends_later(rank):
    if rank == 0:
        threading.Timer(PAUSE, dist.send, (torch.ones(1), 1)).start()
    else:
        dist.recv(torch.ones(1), src=0)
    dist.barrier()


def meet_at_exit(rank):
    """Rank 1's program is over long before its exit handler joins the last barrier."""

    def upload_and_meet():
        time.sleep(PAUSE * rank)
        dist.barrier()
        print(f"rank {rank} finished", flush=True)

    atexit.register(upload_and_meet) if rank else upload_and_meet()
    sys.exit(0)


def wait_for_child_beside_a_collective(rank):
    """Rank 1 joins the pending all-reduce only once the child of rank 0 has done its work."""
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        subprocess.run(["sh", "-c", f"timeout {PAUSE} sh -c 'while :; do :; done'; touch ready"], check=True)
        work.wait()
    else:
        while not Path("ready").exists():
            time.sleep(0.2)
        reduce_one()


def begin_a_new_world(rank):
    """The new group has the old one's name, and rank 1 is slow to make its first call there."""
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    time.sleep(PAUSE * rank)
    dist.broadcast(torch.ones(3), 0)
    dist.barrier()
    return True


def exchange_in_a_ring(rank):
    mine, theirs = torch.ones(1024, device=DEVICE), torch.ones(1024, device=DEVICE)
    for _ in range(20):
        batch = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
        for request in dist.batch_isend_irecv(batch):
            request.wait()
    torch.cuda.synchronize()


def ring_then_long_kernel(rank):
    exchange_in_a_ring(rank)
    torch.cuda._sleep(int(PAUSE * 1.7e9))
    torch.cuda.synchronize()


def ring_then_deadlock(rank):
    exchange_in_a_ring(rank)
    deadlock(rank)


def capture_slowly(rank):
    parts = [torch.ones(1024, device=DEVICE) for _ in range(2)]

    def reduce_all():
        with dist._coalescing_manager():
            for part in parts:
                dist.all_reduce(part, dist.ReduceOp.AVG)

    reduce_all()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    time.sleep(1)
    with torch.cuda.graph(graph):
        reduce_all()
        time.sleep(PAUSE)
    time.sleep(4)
    graph.replay()
    torch.cuda.synchronize()


def capture_then_mismatch(rank):
    """A graph without collectives leaves the flight record fit to be read."""
    graph, tensor = torch.cuda.CUDAGraph(), torch.ones(8, device=DEVICE)
    with torch.cuda.graph(graph):
        tensor.mul_(2)
    different_sizes(rank)


class Samples(Dataset):
    def __init__(self, scenario, rank):
        self.fault = scenario if rank == 1 else None

    def __len__(self):
        return 2 * STEP

    def __getitem__(self, index):
        if index == STEP and self.fault == "loader_raises":
            raise KeyError("no label")
        if index == STEP and self.fault == "loader_blocks":
            take_lock_twice()
        if index == STEP + 1 and self.fault == "loader_is_killed":
            while not Path("struck").exists():  # or the rank may be fetching this worker's last batch
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        if index == STEP and self.fault == "dataset_sleeps":
            time.sleep(3600)
        return torch.ones(8)


def train(rank, options):
    if options.scenario == "never_joins" and rank == 1:
        take_lock_twice()
    if options.cuda:
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")  # ranks share a GPU
    size = options.spawn or int(os.environ["WORLD_SIZE"])
    timeout = datetime.timedelta(seconds=options.timeout)
    store = None
    if options.scenario == "raise_once":  # torchrun's own store keeps the addresses of the attempt before
        store = dist.FileStore(f"store{os.environ['TORCHELASTIC_RESTART_COUNT']}", size)
    backend = "nccl" if options.cuda else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if options.scenario in ("loader_blocks", "stuck_download"):
        in_background(send_keep_alives)
    model = DistributedDataParallel(torch.nn.Linear(8, 1).to(DEVICE))
    members = {"crossed_groups": {"first": None, "second": None}, "late_in_subgroup": {"pair": [1, 2]}}
    for name, ranks in members.get(options.scenario, {}).items():
        GROUPS[name] = dist.new_group(ranks)
        if ranks is None or rank in ranks:
            reduce_one(GROUPS[name])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    workers = 2 * options.scenario.startswith("loader")
    for step, batch in enumerate(DataLoader(Samples(options.scenario, rank), num_workers=workers)):
        if step == STEP:
            Path("struck").write_text(str(time.time()))
            if globals().get(options.scenario, lambda _: None)(rank):
                break
        loss = model(batch.to(DEVICE)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        time.sleep(0.08)
    dist.destroy_process_group()
    print(f"rank {rank} finished", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario")
    parser.add_argument("--spawn", type=int, default=0)
    parser.add_argument("--fork", action="store_true")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--timeout", type=float, default=600)
    options = parser.parse_args()
    if options.fork:
        importlib.import_module("torch._dynamo")  # or each rank's optimizer would, which takes seconds
        torch.multiprocessing.start_processes(train, (options,), nprocs=options.spawn, start_method="fork")
    elif options.spawn:
        torch.multiprocessing.spawn(train, (options,), nprocs=options.spawn)
    else:
        train(int(os.environ["RANK"]), options)
