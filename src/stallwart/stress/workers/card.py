"""The one module that touches CUDA: memory and streams through PyTorch, our kernels through the driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import uuid
from typing import Any, Callable, Iterator

import torch

from .nvrtc import compile_kernels, load_nvrtc
from .task import WORD, Unable


@functools.lru_cache(maxsize=None)
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    status = getattr(_driver(), name)(*arguments)
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'unknown error').decode()} ({status}, in {name})")


def _device_handle(ordinal: int) -> ctypes.c_int:
    handle = ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(handle), ordinal)
    return handle


def list_cards() -> list[dict[str, Any]]:
    """Return the GPUs in CUDA's order, which need not be nvidia-smi's. Takes no memory on them."""
    if not torch.version.cuda:
        raise Unable(f"PyTorch {torch.__version__} is built without CUDA")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise Unable(f"PyTorch cannot start CUDA: {error}") from None
    cards = []
    for ordinal in range(torch.cuda.device_count()):
        identifier = ctypes.create_string_buffer(16)
        _call("cuDeviceGetUuid", identifier, _device_handle(ordinal))
        name = torch.cuda.get_device_name(ordinal)
        cards.append({"index": ordinal, "uuid": f"GPU-{uuid.UUID(bytes=identifier.raw)}", "name": name})
    return cards


class Card:
    """One GPU, with our kernels loaded on it."""

    def __init__(self, ordinal: int) -> None:
        self.device = torch.device("cuda", ordinal)
        torch.cuda.set_device(self.device)
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.multiprocessors: int = properties.multi_processor_count
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        self.shares_host_memory = bool(properties.is_integrated)
        self._context, self._module = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), _device_handle(ordinal))
        _call("cuCtxSetCurrent", self._context)
        code = compile_kernels(load_nvrtc(int(torch.version.cuda.split(".")[0])), self.capability)
        _call("cuModuleLoadData", ctypes.byref(self._module), code)
        self._kernels = {name: ctypes.c_void_p() for name in ("sweep", "compare")}
        for name, kernel in self._kernels.items():
            _call("cuModuleGetFunction", ctypes.byref(kernel), self._module, name.encode())

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self.device)[0])

    def allocate(self, byte_count: int) -> Any:
        """Return uninitialised 64-bit words on the GPU."""
        return torch.empty(byte_count // WORD, dtype=torch.int64, device=self.device)

    def allocate_on_host(self, byte_count: int, pinned: bool) -> Any:
        return torch.zeros(byte_count // WORD, dtype=torch.int64, pin_memory=pinned)

    def new_stream(self) -> Any:
        return torch.cuda.Stream(self.device)

    @contextlib.contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        """Put this thread's PyTorch operations on the stream, and allow it to launch kernels."""
        _call("cuCtxSetCurrent", self._context)
        with torch.cuda.stream(stream):
            yield

    def launcher(
        self, kernel: str, blocks: int, threads: int, job: ctypes.Structure, stream: Any
    ) -> Callable[[], None]:
        """Return a function that launches the kernel with whatever `job` holds by then."""
        parameters = (ctypes.c_void_p * 1)(ctypes.cast(ctypes.pointer(job), ctypes.c_void_p))  # keeps `job` alive
        shape = (blocks, 1, 1, threads, 1, 1, 0)
        handle = ctypes.c_void_p(stream.cuda_stream)
        return functools.partial(_call, "cuLaunchKernel", self._kernels[kernel], *shape, handle, parameters, None)
