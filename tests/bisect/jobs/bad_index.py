"""A device-side assert that surfaces some lines after its cause."""

import torch


def look_up(table, tokens):
    return table[tokens]


def report(total):
    print("loss", total.item())


table = torch.ones(10, device="cuda")
for tokens in torch.tensor([[1], [2], [77]], device="cuda"):
    torch.cuda._sleep(200_000_000)  # keeps the GPU behind the CPU, as a real step does
    report(look_up(table, tokens).sum())
