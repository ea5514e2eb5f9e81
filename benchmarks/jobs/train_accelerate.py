"""A loop on Accelerate, with accumulated gradients, gathered metrics and saved states."""

import itertools

import language
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed, tqdm
from language import OPTIONS

accelerator = Accelerator(cpu=not OPTIONS.cuda, gradient_accumulation_steps=2)
set_seed(0)
model = language.gpt2()
model, optimizer, training, evaluation = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters(), lr=1e-3), *language.loaders()
)
step = 0
for epoch in itertools.count():
    model.train()
    for batch in tqdm(training):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        step += 1
        language.after_step(step)
    model.eval()
    with torch.no_grad():
        losses = [accelerator.gather_for_metrics(model(**batch).loss.repeat(language.BATCH)) for batch in evaluation]
    accelerator.print(f"epoch {epoch} step {step} loss {torch.cat(losses).mean().item():.4f}", flush=True)
    accelerator.save_state("checkpoints")
    if language.time_is_up():
        break
accelerator.end_training()
