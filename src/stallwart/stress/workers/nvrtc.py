"""Compiles kernels with the NVRTC library that every CUDA build of PyTorch brings along."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from pathlib import Path
from typing import Iterator

from .task import Unable

KERNELS = Path(__file__).with_name("kernels.cu")


def load_nvrtc(cuda_major: int) -> ctypes.CDLL:
    name = f"libnvrtc.so.{'11.2' if cuda_major == 11 else cuda_major}"
    for directory in _directories():
        for library in sorted(directory.glob(name)) + sorted(directory.glob("libnvrtc-[0-9a-f]*.so.*")):
            if "builtins" in library.name:
                continue
            with contextlib.suppress(OSError):
                # NVRTC opens this by its bare name, which finds it in a wheel only once it is loaded.
                for builtins in directory.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
                return ctypes.CDLL(str(library))
    try:
        return ctypes.CDLL(name)
    except OSError:
        raise Unable(f"{name} was not found beside PyTorch or on the library path") from None


def _directories() -> Iterator[Path]:
    for entry in filter(None, sys.path):
        yield from Path(entry).glob("nvidia/*/lib")
        yield Path(entry, "torch/lib")
    yield Path(sys.prefix, "lib")
    yield Path("/usr/local/cuda/lib64")


def compile_kernels(nvrtc: ctypes.CDLL, capability: tuple[int, int]) -> bytes:
    """Return machine code, which any driver of the same CUDA family loads; for a card newer than NVRTC, PTX."""
    wanted = 10 * capability[0] + capability[1]
    known = [architecture for architecture in _architectures(nvrtc) if architecture <= wanted]
    if not known:
        raise Unable(f"this PyTorch's NVRTC no longer compiles for sm_{wanted}")
    target, form = (f"sm_{wanted}", "CUBIN") if wanted in known else (f"compute_{max(known)}", "PTX")
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), KERNELS.read_bytes(), KERNELS.name.encode(), 0, None, None)
    try:
        options = (ctypes.c_char_p * 2)(f"--gpu-architecture={target}".encode(), b"--std=c++14")
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            log = _fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise Unable(f"NVRTC could not compile the kernels for {target}: {log.strip()}")
        return _fetch(nvrtc, program, form)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _architectures(nvrtc: ctypes.CDLL) -> list[int]:
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    architectures = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(architectures)
    return list(architectures)


def _fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, content)
    return content.raw
