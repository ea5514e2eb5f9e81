"""The Trainer of Transformers, with evaluation and saving. It resumes from its last checkpoint."""

from pathlib import Path

import language
import transformers
from language import OPTIONS


class Callback(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        language.after_step(state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        control.should_training_stop = language.time_is_up()


transformers.set_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(OPTIONS.pretrained) if OPTIONS.pretrained else language.gpt2()
arguments = transformers.TrainingArguments(
    output_dir="checkpoints",
    use_cpu=not OPTIONS.cuda,
    bf16=OPTIONS.cuda,
    num_train_epochs=10_000,
    per_device_train_batch_size=language.BATCH,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=2,
    logging_steps=20,
    dataloader_num_workers=OPTIONS.workers,
    remove_unused_columns=False,
    report_to="none",
)
training, evaluation = language.texts()
trainer = transformers.Trainer(
    model, arguments, language.Collator(), train_dataset=training, eval_dataset=evaluation, callbacks=[Callback()]
)
trainer.train(resume_from_checkpoint=any(Path(arguments.output_dir).glob("checkpoint-*")))
trainer.save_model("final")
trainer.accelerator.end_training()
