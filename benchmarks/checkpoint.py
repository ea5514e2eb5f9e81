"""How long saving stalls training on a GPU, beside PyTorch's own ways and the bare copy.

python -m benchmarks.checkpoint [--gigabytes 2.1 21] [--directory DIR] [--seconds 24] [PART...]

The parts are stall, overhead, hidden and rescue.
"""

import argparse
import contextlib
import itertools
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from stallwart.checkpoint import Checkpointer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS = 14


class Training:
    """A transformer with AdamW: 672 tensors, whatever the size."""

    def __init__(self, gigabytes):
        self.width = width = 8 * max(1, round((gigabytes * 1e9 / (12 * 12 * LAYERS)) ** 0.5 / 8))
        with torch.device(DEVICE):
            layers = (torch.nn.TransformerEncoderLayer(width, 1, 4 * width, batch_first=True) for _ in range(LAYERS))
            self.model = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.objects = {"model": self.model, "optimizer": self.optimizer}
        self.step()
        moments = (tensor for state in self.optimizer.state.values() for tensor in state.values())
        self.tensors = [*self.model.state_dict().values(), *moments]
        self.gigabytes = sum(tensor.nbytes for tensor in self.tensors) / 1e9

    def step(self, batch=1, before_update=lambda: None):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            self.model(torch.randn(batch, 128, self.width, device=DEVICE)).square().mean().backward()
        before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        return {name: dict(subject.state_dict()) for name, subject in self.objects.items()}


def timed(work):
    """Return the seconds until the weights may be changed again."""
    synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    synchronize()
    began = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - began


def verdict(met):
    return "met" if met else "MISSED"


def bare_copy(training):
    pairs = [(torch.empty_like(t, device="cpu", pin_memory=t.is_cuda), t) for t in training.tensors]
    return statistics.median(timed(lambda: [to.copy_(t, non_blocking=True) for to, t in pairs]) for _ in range(7))


def snapshots(training, directory):
    """Return the median stall of the blocking copy. The writer process writes the first snapshot during the others."""
    memory = psutil.Process().memory_info().rss
    with Checkpointer(directory, training.objects, every=1, keep=2, write_every=3600) as checkpoints:
        session = checkpoints._open()

        def blocking():
            session.step += 1
            session._snapshots.take(session.step)

        first, stalls, ordered_at = timed(blocking), [], time.time()
        session._snapshots.write()
        for _ in range(9):
            training.step()
            stalls.append(timed(blocking))
        memory = (psutil.Process().memory_info().rss - memory) / 1e9
    write = (directory / "step-00000001" / "stallwart.json").stat().st_mtime - ordered_at
    with Checkpointer(directory, training.objects) as checkpoints:
        restore = timed(checkpoints.restore)
    print(f"  Checkpointer: {statistics.median(stalls):.4f} s, at most {max(stalls):.4f} s; the first {first:.2f} s")
    print(f"    {memory:.2f} GB of host memory; on disk after {write:.2f} s; verified and restored in {restore:.2f} s")
    return statistics.median(stalls)


def torch_save(training, directory, rounds):
    directory.mkdir()
    return min(timed(lambda: torch.save(training.state(), directory / "state.pt")) for _ in range(rounds))


def async_save(training, directory, rounds, **settings):
    """Return the shortest stall, each with the write before it over."""
    stalls, answers = [], []

    def stage():
        answers.append(dcp.async_save(training.state(), checkpoint_id=directory, **settings))
        if staging := getattr(answers[-1], "staging_completion", None):
            staging.result()

    for _ in range(rounds):
        stalls.append(timed(stage))
        getattr(answers[-1], "upload_completion", answers[-1]).result()
    return min(stalls)


def async_save_at_its_best(training, directory, rounds):
    """With pinned shared buffers that it uses again, and the writing in another process."""
    on_gpu = DEVICE == "cuda"
    options = StagingOptions(use_pinned_memory=on_gpu, use_async_staging=False, use_non_blocking_copy=on_gpu)
    stager = DefaultStager(options)
    # PyTorch 2.11 throws the buffers away after each use, and fails at the second.
    with contextlib.closing(stager), mock.patch.object(stager._state_dict_stager, "close"):
        return async_save(
            training, directory, rounds + 1, async_stager=stager, async_checkpointer_type=AsyncCheckpointerType.PROCESS
        )


def join_a_group(store):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=0, world_size=1)


def stall(options, directory):
    join_a_group(directory / "store")
    met, target = True, directory / "stall"
    for gigabytes in options.gigabytes:
        training = Training(gigabytes)
        print(f"stall for {training.gigabytes:.2f} GB in {len(training.tensors)} tensors on {DEVICE}")
        ours = snapshots(training, target)
        bare = bare_copy(training)
        met &= ours <= 2 * bare
        print(f"  bare copy: {bare:.4f} s. A snapshot takes {ours / bare:.2f}x; target 2x: {verdict(ours <= 2 * bare)}")
        for peer in (torch_save, async_save, async_save_at_its_best) if gigabytes <= options.peers_up_to else ():
            shutil.rmtree(target)
            seconds = peer(training, target, 2)
            print(f"  {peer.__name__}: {seconds:.4f} s, {seconds / ours:.1f}x a snapshot")
        shutil.rmtree(target)
        del training
    dist.destroy_process_group()
    return met


def overhead(options, directory):
    """The default interval. Blocks with and without the Checkpointer alternate, so that drift cancels out."""
    training = Training(options.gigabytes[0])

    def block(after_step):
        def run():
            for _ in range(steps):
                training.step(options.batch)
                after_step()

        return timed(run)

    steps = 10
    block(lambda: None)
    steps = max(1, int(options.seconds / 2 / (block(lambda: None) / steps)))
    inside = []
    with Checkpointer(directory / "overhead", training.objects, keep=1) as checkpoints:

        def counted():
            began = time.perf_counter()
            checkpoints.step()
            inside.append(time.perf_counter() - began)

        time.sleep(1)
        checkpoints.step()  # the first snapshot makes the buffers
        checkpoints.save()
        plain = block(lambda: None)
        saving = block(counted) + block(counted)
        plain += block(lambda: None)
    share = sum(inside) / saving
    print(f"overhead by default, over {saving:.0f} s of steps of {1000 * plain / steps / 2:.1f} ms")
    print(f"  {share:.2%} inside step(), with {sum(each > 0.002 for each in inside)} snapshots")
    print(f"  {saving / plain:.4f} times as long as without; target 1%: {verdict(share < 0.01)}")
    return share < 0.01


def step_with_async_save(training, batch, directory, *, in_a_thread):
    """Return the shortest step that has a save in it. The writes are waited for between the steps, and not counted."""
    on_gpu = DEVICE == "cuda"
    stager = DefaultStager(
        StagingOptions(use_pinned_memory=on_gpu, use_async_staging=in_a_thread, use_non_blocking_copy=on_gpu)
    )
    settings = {"async_stager": stager, "async_checkpointer_type": AsyncCheckpointerType.PROCESS}
    seconds, answers = [], []

    def step():
        answers.append(dcp.async_save(training.state(), checkpoint_id=directory, **settings))
        staging = getattr(answers[-1], "staging_completion", None)
        training.step(batch, staging.result if staging else lambda: None)

    with contextlib.closing(stager), mock.patch.object(stager._state_dict_stager, "close"):
        for _ in range(4):
            seconds.append(timed(step))
            getattr(answers[-1], "upload_completion", answers[-1]).result()
    return min(seconds)


def hidden(options, directory):
    """A snapshot at every step of about 260 ms, in blocks that alternate with plain ones."""
    training, batch = Training(options.gigabytes[0]), options.batch

    def block(after_step=lambda: None, steps=8):
        """Each snapshot has a step before it and after it, as in a long run. The step before the first is taken off."""
        lead = timed(lambda: training.step(batch))
        whole = timed(lambda: [(training.step(batch), index < steps and after_step()) for index in range(steps + 1)])
        return (whole - lead) / steps

    def read_a_number():
        """As `loss.item()` does, it keeps Python from running ahead of the GPU."""
        training.tensors[0].view(-1)[0].item()

    for _ in range(3):
        block(steps=2)
        batch = max(1, round(batch * 0.26 / block(steps=2)))
    with Checkpointer(directory / "hidden", training.objects, every=1, keep=1, write_every=3600) as checkpoints:
        block(checkpoints.step)
        checkpoints.save()
        block(checkpoints.step, steps=2)
        pairs = [(block(), block(checkpoints.step)) for _ in range(4)]
        waiting, waiting_with_ours = block(read_a_number), block(lambda: (read_a_number(), checkpoints.step()))
        checkpoints.step()  # a block ends without one
    plain, ours = map(statistics.median, zip(*pairs, strict=True))
    print(f"a snapshot of {training.gigabytes:.2f} GB at every step of {1000 * plain:.0f} ms on {DEVICE}")
    print(f"  Checkpointer: {ours / plain - 1:+.2%}; target 2%: {verdict(ours <= 1.02 * plain)}")
    print(f"    by pair of blocks: {', '.join(f'{saving / alone - 1:+.2%}' for alone, saving in pairs)}")
    print(f"    if the job waits for the GPU just before each snapshot: {waiting_with_ours / waiting - 1:+.2%}")
    join_a_group(directory / "store-of-hidden")
    for in_a_thread in (False, True) if options.gigabytes[0] <= options.peers_up_to else ():
        seconds = step_with_async_save(training, batch, directory / "peer", in_a_thread=in_a_thread)
        print(f"  async_save, use_async_staging={in_a_thread}: {seconds / plain - 1:+.2%} on a step with a save")
    dist.destroy_process_group()
    return ours <= 1.02 * plain


def dying_job(directory, gigabytes):
    """Its first snapshot is on disk, and its second only in memory. It prints the time at each stage."""
    print(time.time(), flush=True)
    training = Training(gigabytes)
    print(time.time(), flush=True)
    with Checkpointer(directory, training.objects, every=1, keep=1, write_every=3600) as checkpoints:
        if checkpoints.restore():
            print(time.time(), flush=True)
            os._exit(0)
        checkpoints.step()
        checkpoints.save()
        for _ in range(2):
            checkpoints.step()
        print(time.time(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def rescue(options, directory):
    """The time from a kill to the next step, by stage, beside a shell's loop around the same job."""
    met, root = True, Path(__file__).parents[1]
    launchers = {
        "a shell's loop": ["sh", "-c", 'until "$@"; do :; done', "sh"],
        "stallwart run": [sys.executable, "-m", "stallwart", "run", "--max-restarts", "1", "--"],
    }
    for gigabytes in (0.001, options.gigabytes[0]):
        print(f"from a kill to the next step, with {gigabytes} GB")
        measured = []
        for index, (name, launcher) in enumerate(launchers.items()):
            target = directory / f"rescue-{gigabytes}-{index}"
            job = f"from benchmarks.checkpoint import dying_job; dying_job({str(target)!r}, {gigabytes})"
            command = [*launcher, "sh", "-c", 'date +%s.%N; exec "$0" -c "$1"', sys.executable, job]
            run = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
            stages = [later - earlier for earlier, later in itertools.pairwise(map(float, run.stdout.split()[3:]))]
            parts = zip(("until it starts", "imports", "the model", "the restore"), stages, strict=True)
            print(f"  {name}: {sum(stages):.2f} s ({', '.join(f'{what} {each:.2f}' for what, each in parts)})")
            measured.append(stages)
        met &= (ours := sum(measured[1]) - sum(measured[0])) <= 0.5
        start = measured[1][0] - measured[0][0]
        print(f"  our share: {ours:.2f} s, {start:.2f} s of it before the start; target 0.5 s: {verdict(ours <= 0.5)}")
    return met


def main():
    parts = {part.__name__: part for part in (stall, overhead, hidden, rescue)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[2.1, 21] if DEVICE == "cuda" else [0.2])
    parser.add_argument("--peers-up-to", type=float, default=5, help="gigabytes")
    parser.add_argument("--directory", "--folder", help="on the disk to write to")
    parser.add_argument("--seconds", type=float, default=24)
    parser.add_argument("--batch", type=int, default=64 if DEVICE == "cuda" else 1)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        results = [parts[name](options, Path(directory)) for name in options.parts]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
