"""The callback, under a real Trainer."""

import importlib.util
import os
import warnings

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint import training
from tests.checkpoint.forked_jobs import steps_on_disk
from tests.checkpoint.training import At, Net, digest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")


def fit(directory, fault=None, accelerator="cpu", epochs=3):
    import lightning
    from torchdata.stateful_dataloader import StatefulDataLoader

    from stallwart.checkpoint.lightning import CheckpointerCallback

    steps = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            steps.append(self.global_step)
            if fault:
                fault(self.global_step)
            return torch.nn.functional.cross_entropy(self.net(batch), batch.flip(0))

        def validation_step(self, batch):
            self.log("loss", self.net(batch).square().mean() + torch.rand(1).item())

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    module, loader = Module(), StatefulDataLoader(torch.arange(48) % 17, batch_size=4, shuffle=True)
    held_out = torch.utils.data.DataLoader(torch.arange(4), batch_size=4)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callback, ranks = CheckpointerCallback(directory, every=2), {"devices": 1}
    if dist.is_initialized():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())  # as a launcher would
        ranks = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    options = {"max_epochs": epochs, "accumulate_grad_batches": 2, "enable_model_summary": False, **quiet, **ranks}
    lightning.Trainer(accelerator=accelerator, callbacks=[callback], **options).fit(module, loader, held_out)
    return steps[:1], digest(module)


def fit_after_each(directory, faults, accelerator="cpu"):
    outcomes = [fit(directory / "undisturbed", accelerator=accelerator)]
    for number, fault in enumerate(faults):
        with pytest.raises((ValueError, SystemExit)):
            fit(directory / str(number), fault, accelerator)
        outcomes.append(fit(directory / str(number), accelerator=accelerator))
    fit(directory / "extended", accelerator=accelerator, epochs=2)
    return [*outcomes, *(fit(directory / name, accelerator=accelerator) for name in ("extended", "undisturbed"))]


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fit_resumes_in_mid_epoch_at_its_end_after_sigterm_and_when_finished(jobs, directory, accelerator):
    faults = [At(9, training.fail), At(7, training.fail), At(8, SecondTime(training.terminate))]
    (outcomes,) = jobs.run(fit_after_each, directory, faults, accelerator)
    assert [first for first, _ in outcomes] == [[0], [8], [6], [9], [12], []]
    del outcomes[4]  # Lightning does not restore a loader's state from the end of a fit
    assert [weights == outcomes[0][1] for _, weights in outcomes] == [True] * 5
    assert steps_on_disk(directory / "undisturbed")[-1] == 18


class SecondTime:
    """With gradients accumulated, a step has two batches."""

    def __init__(self, action):
        self.action, self.calls = action, 0

    def __call__(self):
        self.calls += 1
        if self.calls == 2:
            self.action()


def test_two_ranks_resume_after_a_kill(jobs, directory):
    undisturbed = jobs.run(fit, directory / "undisturbed", ranks=2)
    assert jobs.start(fit, directory, At(9, training.die, 1), ranks=2).statuses()[1] == -9
    assert jobs.run(fit, directory, ranks=2) == [([8], weights) for _, weights in undisturbed]
