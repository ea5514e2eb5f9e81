"""Stands in for two GPUs under the real PyTorch: tensors stay on the CPU, and Gloo does NCCL's work.

FAKE_CUDA names the fault. `zeros` loses what goes over P2P, `hang` never returns from it, and
`wrong_product` spoils the GPU's matrix products.
"""

import os
import sys
import time
from types import SimpleNamespace


def _install(fault):
    import torch
    import torch.cuda.nccl
    import torch.distributed as distributed

    def over_p2p(tensors):
        if fault == "hang":
            time.sleep(600)
        for tensor in tensors if fault == "zeros" else ():
            tensor.zero_()

    def over_nccl(tensors):
        if os.environ.get("NCCL_P2P_DISABLE") != "1":
            over_p2p(tensors)

    def on_gpu(tensor):
        tensor.on_gpu = True
        return tensor

    def copy(target, source):
        real_copy(target, source)
        if hasattr(source, "on_gpu"):
            over_p2p([target])

    def all_reduce(tensor):
        real_all_reduce(tensor)
        over_nccl([tensor])

    def all_reduce_here(tensors):
        total = sum(tensors)
        for tensor in tensors:
            real_copy(tensor, total)
        over_nccl(tensors)

    real_copy, real_full = torch.Tensor.copy_, torch.full
    real_all_reduce, real_init = distributed.all_reduce, distributed.init_process_group
    torch.Tensor.to = lambda tensor, device: on_gpu(tensor.clone())
    torch.Tensor.cpu = lambda tensor: tensor.detach()
    torch.Tensor.copy_ = copy
    torch.Tensor.__matmul__ = lambda a, b: torch.matmul(a, b) + (fault == "wrong_product" and hasattr(a, "on_gpu"))
    torch.full = lambda *arguments, device: real_full(*arguments)
    torch.cuda.is_available = distributed.is_nccl_available = lambda: True
    torch.cuda.can_device_access_peer = lambda *_: True
    torch.cuda.synchronize = torch.cuda.set_device = lambda _: None
    torch.cuda.device_count = lambda: 2
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=f"card{index}")
    torch.cuda.nccl.all_reduce = torch._C._nccl_all_reduce = all_reduce_here
    distributed.init_process_group = lambda _, **options: real_init("gloo", **options)
    distributed.all_reduce = all_reduce
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


if sys.orig_argv[-1].endswith("worker.py"):
    _install(os.environ["FAKE_CUDA"])
