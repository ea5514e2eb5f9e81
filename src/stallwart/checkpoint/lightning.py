"""The Checkpointer as a callback: `Trainer(callbacks=[CheckpointerCallback("ckpt")])`."""

import importlib
import importlib.util
import os
import sys
from typing import Any

import torch

from stallwart.checkpoint.checkpointer import Checkpointer
from stallwart.checkpoint.errors import CheckpointError
from stallwart.checkpoint.holders import GlobalGenerators, Holder, Path

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _callback_classes() -> list[type]:
    """Lightning comes under two names, and each one's Trainer takes only its own callbacks."""
    names = [name for name in _PACKAGES if name in sys.modules] or list(filter(importlib.util.find_spec, _PACKAGES))
    if not names:
        raise ModuleNotFoundError("stallwart.checkpoint.lightning needs Lightning: pip install lightning")
    return [importlib.import_module(_PACKAGES[name]).Callback for name in names]


class _TrainerState(Holder):
    """Lightning's own checkpoint, so that callbacks, loops and `on_save_checkpoint` work as they do with its files."""

    def state(self) -> Any:
        return self.subject._checkpoint_connector.dump_checkpoint(weights_only=False)

    def load(self, state: Any) -> None:
        connector = self.subject._checkpoint_connector

        def resume_start(*_: object, **__: object) -> None:
            """Use this state instead of any `ckpt_path`, from which only the first attempt starts."""
            del connector.resume_start
            connector._loaded_checkpoint = state

        connector.resume_start = resume_start

    def is_trained(self, path: Path) -> bool:
        return path[0] in ("state_dict", "optimizer_states")

    def buffers(self) -> set[int]:
        return {each.data_ptr() for each in self.subject.lightning_module.buffers() if each.layout == torch.strided}

    def live_tensors(self) -> dict[Path, Any]:
        state = self.subject.lightning_module.state_dict()
        return {("state_dict", key): value for key, value in state.items() if type(value) is torch.Tensor}


class CheckpointerCallback(*_callback_classes()):  # type: ignore[misc]
    """Resumes `Trainer.fit` from `folder`, and saves to it. The options are those of `Checkpointer`."""

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        Checkpointer(folder, {"trainer": {}}, **options)  # refuses bad options before any rank is started
        self._folder, self._options = folder, options
        self._checkpoints: Checkpointer | None = None
        self._generators: Any = None
        self._global_step = 0
        self._between_epochs = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if not trainer.strategy.lightning_restore_optimizer:
            raise CheckpointError(f"{type(trainer.strategy).__name__} has checkpoints of its own, and is not supported")
        self._checkpoints = Checkpointer(self._folder, {"trainer": _TrainerState(trainer)}, **self._options)
        self._generators = GlobalGenerators(None).state() if self._checkpoints.restore() else None

    def state_dict(self) -> dict[str, Any]:
        return {"between_epochs": self._between_epochs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._between_epochs = state_dict["between_epochs"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._global_step = trainer.global_step
        if self._generators:  # Lightning has drawn numbers since, for its DataLoaders
            GlobalGenerators(None).load(self._generators)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._generators and self._between_epochs:
            # Lightning would go on with the last epoch's count of batches and its iterator, which is used up.
            trainer.fit_loop.epoch_loop.restarting = False
            iter(trainer.fit_loop._data_fetcher)
        self._generators = None
        self._count_step(trainer)

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        # Resumed from an epoch's last batch, Lightning would skip the epoch's end. That step is counted after it.
        self._generators, self._between_epochs = None, bool(trainer.is_last_batch)
        if not self._between_epochs:
            self._count_step(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._count_step(trainer)
        self._close(failed=False)

    def _count_step(self, trainer: Any) -> None:
        if self._checkpoints and trainer.global_step != self._global_step:  # else it accumulates gradients
            self._global_step = trainer.global_step
            self._checkpoints.step()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(failed=True)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # a finished job that is run again does not get to train
            self._close(failed=False)

    def _close(self, *, failed: bool) -> None:
        checkpoints, self._checkpoints = self._checkpoints, None
        if checkpoints:
            checkpoints.close(failed=failed)
