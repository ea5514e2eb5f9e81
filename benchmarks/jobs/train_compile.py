"""torch.compile with Inductor around DistributedDataParallel. Evaluation compiles anew, in the middle of the run."""

import language
import torch
import torch.distributed as dist


def save():
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")


language.join_group()
torch.manual_seed(0)
model = language.gpt2().to(language.DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
language.run_epochs(torch.compile(torch.nn.parallel.DistributedDataParallel(model)), optimizer, save)
dist.destroy_process_group()
