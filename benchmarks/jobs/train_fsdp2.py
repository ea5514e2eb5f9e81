"""FSDP2, with sharded checkpoints of torch.distributed.checkpoint."""

import language
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard


def save():
    weights, moments = get_state_dict(model, optimizer)
    checkpoint.save({"model": weights, "optimizer": moments}, checkpoint_id="checkpoints")


language.join_group()
torch.manual_seed(0)
mesh = dist.init_device_mesh(language.DEVICE.type, (dist.get_world_size(),))
model = language.gpt2()
for module in (*model.transformer.h, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
language.run_epochs(model, optimizer, save)
dist.destroy_process_group()
