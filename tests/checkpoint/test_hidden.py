"""Snapshots that are copied during the next step. On the CPU a stand-in for the stream does the copy when it must."""

import random
import time

import pytest
import torch

from stallwart.checkpoint import Checkpointer, hidden
from tests.checkpoint import training
from tests.checkpoint.forked_jobs import kill, steps_on_disk
from tests.checkpoint.training import At, train
from tests.support.supervised import wait_until

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class LateStream:
    """The worst that a side stream can do: nothing until someone waits for it."""

    serves = has_room = staticmethod(lambda _: True)

    def __init__(self, _):
        self.work = None

    def run_at_once(self, tasks):
        return [task() for task in tasks]

    def run(self, work):
        self.work = work

    def hold_training(self):
        work, self.work = self.work, None
        if work:
            with torch.no_grad():
                work()

    def is_done(self):
        return self.work is None

    def wait(self):
        self.hold_training()
        return 0.0


def hide(device, on_start=lambda capture: None):
    """Make a small model's tensors large ones, of several chunks."""
    hidden.STAGING_BYTES, hidden.LARGE_BYTES = 256 << 10, 16 << 10
    if device == "cpu":
        hidden.SideStream = LateStream
    start = hidden.HiddenCopy.start

    def noted(self, capture, *arguments):
        assert capture.copies(hidden.Lane.LATE)
        if device == "cuda":  # so that the copy is still under way well into the next step
            self._side.run(lambda: torch.cuda._sleep(10_000_000))
        start(self, capture, *arguments)
        on_start(capture)

    def delayed(self, tasks):  # so that a training that did not wait for the sums would overtake them
        return run_at_once(self, [lambda task=task: torch.cuda._sleep(5_000_000) or task() for task in tasks])

    hidden.HiddenCopy.start = noted
    if device == "cuda":
        run_at_once, hidden.SideStream.run_at_once = hidden.SideStream.run_at_once, delayed


def train_hidden(directory, device, began=None, **options):
    copies = []
    hide(device, lambda _: (copies.append(1), began and len(copies) > 2 and began.touch()))
    return train(directory, device=device, width=384, **options), len(copies)


def undisturbed(jobs, directory, device, **options):
    results = jobs.run(train, directory.with_name("undisturbed"), device=device, width=384, every=1000, **options)
    return [result.weights for result in results]


def hold_at_the_end(step):
    while step == 59:
        time.sleep(1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [1, 2])
def test_random_kills_in_hidden_copies_end_in_the_same_weights(jobs, directory, device, ranks):
    chance, began, options = random.Random(ranks), directory.with_name("began"), {"steps": 60, "ranks": ranks}
    for _ in range(3):
        began.unlink(missing_ok=True)
        job = jobs.start(train_hidden, directory, device, began, every=1, on_step=hold_at_the_end, **options)
        wait_until(began.exists)
        time.sleep(chance.uniform(0, 0.03))
        kill(job.processes)
        job.statuses()
    results = jobs.run(train_hidden, directory, device, every=1, **options)
    assert results[0][0].resumed_at >= 3
    assert [result.weights for result, _ in results] == undisturbed(jobs, directory, device, **options)
    assert "pause the training" not in jobs.stderr


@pytest.mark.parametrize("device", DEVICES)
def test_a_failure_keeps_a_snapshot_that_the_stream_has_completed(jobs, directory, device):
    assert jobs.start(train_hidden, directory, device, on_step=At(15, training.fail)).statuses() == [1]
    ((result, copies),) = jobs.run(train_hidden, directory, device)
    assert (result.resumed_at, copies > 0) == (15, True)
    assert [result.weights] == undisturbed(jobs, directory, device)


def meddling(directory, device, value, steps):
    """It changes a weight through `.data`, before the optimizer's step. Return what it had after each step."""
    hide(device)
    torch.manual_seed(0)
    model, seen = torch.nn.Linear(384, 384, device=device), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Checkpointer(directory, {"model": model, "optimizer": optimizer}, every=1, write_every=3600) as checkpoints:
        if first := checkpoints.restore():
            return first, training.digest(model)
        for step in range(1, steps + 1):
            if value == "clamp":
                model.weight.data.mul_(0.9)
            model(torch.randn(4, 384, device=device)).square().mean().backward()
            optimizer.step()
            if value == "nan" and step >= 4:
                model.weight.data[200, 7] = torch.nan
            seen[step] = training.digest(model)
            checkpoints.step()
            torch.save(seen, directory.with_name("seen"))
        return training.die()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("value", "steps", "saved"), [("clamp", 4, 4), ("nan", 7, 3)])
def test_a_copy_that_was_changed_meanwhile_or_holds_nan_is_not_kept(jobs, directory, device, value, steps, saved):
    assert jobs.start(meddling, directory, device, value, steps).statuses() == [-9]
    jobs.wait_for_writers()
    seen = torch.load(directory.with_name("seen"))
    assert steps_on_disk(directory)[-1] == saved
    assert jobs.run(meddling, directory, device, value, 0) == [(saved, seen[saved])]
    assert ("snapshots now pause the training" if value == "clamp" else "holds NaN") in jobs.stderr


def diverging(directory, device):
    """Put a value that is not finite into each kind of tensor in turn. Return which snapshots were kept."""
    hide(device)
    with torch.device(device):
        weights = {
            "large": torch.ones(384, 384),
            "small": torch.ones(7),
            "transposed": torch.ones(384, 384).t(),
            "large_bfloat16": torch.ones(128, 128, dtype=torch.bfloat16),
            "small_half": torch.ones(3, dtype=torch.float16),
            "huge_values": torch.full((128, 128), 3e38),
            "complex": torch.ones(64, 64, dtype=torch.complex64),
        }
    model, kept = torch.nn.ParameterDict(weights), {}
    with Checkpointer(directory, {"model": model}, every=1, write_every=3600) as checkpoints:
        session = checkpoints._open()

        def is_kept():
            checkpoints.step()
            assert session._snapshots.pending.capture
            return session._snapshots.finish()

        for name, weight in weights.items():
            corner = weight[(-1,) * weight.ndim]
            kept[name, "finite"], before = is_kept(), corner.clone()
            for value in (torch.nan, -torch.inf):
                corner.fill_(value)
                kept[name, str(value)] = is_kept()
                corner.copy_(before)
                checkpoints.step()  # a blocking copy follows one that was dropped
    return kept


@pytest.mark.parametrize("device", DEVICES)
def test_every_kind_of_tensor_is_checked_for_nan_and_infinity(jobs, directory, device):
    (kept,) = jobs.run(diverging, directory, device)
    assert len(kept) == 21
    assert kept == {(name, value): value == "finite" for name, value in kept}
