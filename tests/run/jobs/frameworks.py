"""Training through other people's loops and launchers. Rank 1, or the one process, deadlocks at its eighth batch."""

# ruff: noqa: E402

import gc
import sys
import threading

gc.disable()  # a third of the time that PyTorch takes to load

import torch
from torch.utils.data import DataLoader

BATCHES = DataLoader(torch.ones(64, 8))


def forward_pass(model, batch, is_due):
    if is_due:
        lock = threading.Lock()
        with lock, lock:
            pass
    return model(batch).square().mean()


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch, index):
            if index == 8 and self.global_rank == 1 and "raise" in sys.argv:
                raise ValueError("label 11 is out of range")
            return forward_pass(self.layer, batch, index == 8 and self.global_rank == 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    options = {"logger": False, "enable_checkpointing": False, "max_epochs": 1}
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).fit(Model(), BATCHES)


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(8, 1)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), BATCHES)
    for index, batch in enumerate(batches):
        accelerator.backward(forward_pass(model, batch, index == 8 and accelerator.process_index == 1))
        optimizer.step()


def with_data_parallel():
    """Two replicas on one GPU: each runs on a thread of its own, and one of them waits for a kernel."""

    class Model(torch.nn.Linear):
        def forward(self, batch):
            if index == 8 and threading.current_thread() is not threading.main_thread():
                torch.cuda._sleep(20_000_000_000)  # ends by itself after about 10 s
                batch.sum().item()
            return super().forward(batch)

    model = torch.nn.DataParallel(Model(8, 1).cuda(), device_ids=[0, 0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for index in range(16):  # noqa: B007
        model(torch.ones(4, 8, device="cuda")).sum().backward()
        optimizer.step()


def with_compiled_optimizer():
    """Prints how many graphs torch.compile has built."""
    from torch._dynamo.testing import CompileCounter

    model, counter = torch.nn.Linear(8, 1), CompileCounter()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step = torch.compile(lambda: optimizer.step(), backend=counter)
    for _ in range(12):
        model(torch.ones(8)).sum().backward()
        step()
    print(counter.frame_count)


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"]()
