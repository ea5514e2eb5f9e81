"""What is particular to a job of several ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from stallwart.checkpoint import Checkpointer, CheckpointError
from tests.checkpoint.forked_jobs import steps_on_disk
from tests.checkpoint.training import Net, digest, rank, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def data_bytes(checkpoint):
    return sum(file.stat().st_size for file in checkpoint.glob("*.distcp"))


def parameters(result):
    return {name: value for name, value in result.weights.items() if not name.startswith(("norm.", "frozen"))}


def test_replicas_are_stored_once_and_resume_on_another_number_of_ranks(jobs, directory):
    first, second = jobs.run(train, directory, 6, width=512, ranks=2)
    assert first.weights["norm.running_mean"] != second.weights["norm.running_mean"]
    assert data_bytes(directory / "step-00000006") < 1.2 * 3 * 4 * 512 * 512
    model = Net(512)
    dcp.load({"model": model.state_dict()}, checkpoint_id=directory / "step-00000006")
    assert digest(model) == first.weights
    resumed = jobs.run(train, directory, 6, width=512, ranks=3)
    assert resumed == [(6, result.weights) for result in (first, second, first)]


def test_shards_resume_on_another_number_of_ranks_and_on_one_process(jobs, directory):
    saved = jobs.run(train, directory, 6, sharded=True, ranks=2)[0]
    alone = jobs.run(train, directory, 6, scaled=False)[0]
    assert (alone.resumed_at, parameters(alone)) == (6, parameters(saved))
    further = jobs.run(train, directory, 8, sharded=True, ranks=3)[0]
    assert "is of 2 rank(s), and this job has 3" in jobs.stderr
    alone = jobs.run(train, directory, 8, scaled=False)[0]
    assert (further.resumed_at, alone.resumed_at, parameters(alone)) == (6, 8, parameters(further))


def unlike_ranks(directory):
    """Returns what went wrong at each stage."""
    problems = []

    def build():
        torch.manual_seed(rank())
        model = torch.nn.Linear(8, 8)
        model.register_buffer("expert", torch.eye(2)[rank()])  # its bits have the same sum on both ranks
        return model

    model = build()
    with Checkpointer(directory, {"model": model, "own": {f"only{rank()}": rank()}}, every=1) as checkpoints:
        checkpoints.step()
        good = digest(model)
        model.weight.data[0, 0] = torch.nan if rank() else 1
        checkpoints.step()
    model, own = build(), {}
    model.expert.zero_()
    with Checkpointer(directory, {"model": model, "own": own}) as checkpoints:
        assert (checkpoints.restore(), digest(model), own) == (1, good, {f"only{rank()}": rank()})
    for path, subject in (
        (directory, torch.nn.Linear(8, 9) if rank() else model),
        (directory / f"rank{rank()}", model),
    ):
        with pytest.raises(CheckpointError) as caught, Checkpointer(path, {"model": subject}) as checkpoints:
            checkpoints.restore()
        problems.append(str(caught.value))
    with Checkpointer(directory / f"own{rank()}", {"model": model}, distributed=False) as checkpoints:
        for _ in range(1 + rank()):
            checkpoints.step()
    with Checkpointer(directory, {"model": model, "own": own}) as checkpoints:
        checkpoints.restore()
        checkpoints.step()
        dist.barrier()
        dist.destroy_process_group()
    return problems


def test_ranks_keep_what_is_their_own_and_fail_together(jobs, directory):
    for misfit, not_shared in jobs.run(unlike_ranks, directory, ranks=2):
        assert "weight has the shape (9, 8), and (8, 8) in the checkpoint" in misfit
        assert "rank1 is not the directory that rank 0 sees" in not_shared
    assert "model.weight holds NaN at step 2" in jobs.stderr
    assert [steps_on_disk(path) for path in (directory, directory / "own0", directory / "own1")] == [[1, 2], [1], [2]]
