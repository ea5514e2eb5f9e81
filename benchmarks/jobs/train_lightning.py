"""Lightning's Trainer and its demonstration transformer, with validation and checkpoints."""

import language
import lightning
import torch
from language import OPTIONS, SHARES_A_GPU
from lightning.pytorch.demos import LightningTransformer


class Model(LightningTransformer):
    def training_step(self, batch, index):
        tokens = batch["input_ids"]
        return super().training_step((tokens[:, :-1], tokens[:, 1:].contiguous()), index)

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index), prog_bar=True, sync_dist=True)

    def prepare_data(self):
        """The demonstration would download its text."""


class Callback(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        language.after_step(trainer.global_step)

    def on_train_epoch_end(self, trainer, _):
        trainer.should_stop = language.time_is_up()


torch.manual_seed(0)
lightning.Trainer(
    accelerator="cuda" if OPTIONS.cuda else "cpu",
    devices=1 if SHARES_A_GPU else OPTIONS.ranks,
    num_nodes=OPTIONS.ranks if SHARES_A_GPU else 1,
    max_epochs=-1,
    log_every_n_steps=20,
    callbacks=[Callback(), lightning.pytorch.callbacks.ModelCheckpoint("checkpoints", monitor="val_loss")],
).fit(Model(language.VOCABULARY), *language.loaders())
