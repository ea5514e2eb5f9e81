"""Collects NVIDIA's libraries and packages, and PyTorch's build, without loading any of them."""

import posixpath
import re
from collections.abc import Mapping
from typing import Literal

from stallwart.errors import UserError
from stallwart.evidence.machine import Library, Machine, PythonInstall
from stallwart.machine.files import Files
from stallwart.machine.interpreter import search_path

_SYSTEM_DIRECTORIES = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib")
_LIBRARY = re.compile(r"lib(cuda|nvidia-ml|cudnn|nccl|cublas|nvJitLink)\.so\.(\d{1,4}(?:\.\d{1,4})*)")
_WHEEL = re.compile(r"([\w.]+)-(\d[\w.+]*)(?:\.dist-info|(?:-py[\d.]+)?\.egg-info)")
_KEY_PACKAGE = re.compile(
    r"torch(?:vision|audio|data|ao|titan|codec|tune)|(?:pytorch-)?(?:triton|lightning)|transformers|accelerate|deepspeed"
    r"|flash-attn(?:-3)?|xformers|bitsandbytes|apex|transformer-engine|megatron-core|liger-kernel|mamba-ssm|unsloth"
    r"|peft|trl|diffusers|timm|ultralytics|mmcv|vllm|sglang|ray|horovod|mpi4py|jax|jaxlib|tensorflow|cupy(?:-cuda\w+)?"
    r"|numba|numpy|datasets|tokenizers|safetensors|pyarrow|h5py|pillow|opencv(?:-contrib)?-python(?:-headless)?|wandb"
)
_PIN = re.compile(r"^Requires-Dist: (nvidia[\w-]+) ?\(?==([\d.]+)", re.MULTILINE)
_PACKAGE = re.compile(r"Package: ((?:lib)?nvidia\S*|cuda-drivers\S*)\n")
_SITES = "lib/python3*/*-packages"
_SYSTEM_PREFIXES = ("/usr", "/usr/local", "/opt/*")
_HOME_PREFIXES = (".local", ".venv", "venv", "*conda3", "miniforge3")
_MOST_PYTHONS = 20


def read_system_software(files: Files, machine: Machine, environment: Mapping[str, str]) -> None:
    preloaded = [path for path in re.split("[: ]", environment.get("LD_PRELOAD", "")) if path.startswith("/")]
    searched = [
        directory for directory in environment.get("LD_LIBRARY_PATH", "").split(":") if directory.startswith("/")
    ]
    found = [library for path in preloaded if (library := _library(files, path, "search_path"))]
    for directory in dict.fromkeys(filter(None, map(files.resolve, searched))):
        found += _libraries(files, directory, "search_path")
    for directory in dict.fromkeys(filter(None, map(files.resolve, _SYSTEM_DIRECTORIES))):
        found += _libraries(files, directory, "system")
    machine.libraries = found
    toolkit = files.text("/usr/local/cuda/version.json") or files.text("/usr/local/cuda/version.txt") or ""
    release = re.search(r'(?:"version"\s*:\s*"|CUDA Version )(\d{1,3}\.\d{1,3})', toolkit)
    machine.cuda_toolkit = release[1] if release else None
    if (database := files.text("/var/lib/dpkg/status", 1 << 24)) is not None:
        machine.system_packages = _installed_packages(database)


def _library(files: Files, path: str, place: Literal["system", "search_path"]) -> Library | None:
    target = files.resolve(path) or ""
    match = _LIBRARY.fullmatch(posixpath.basename(target))
    if match is None or "." not in match[2]:
        return None
    if match[1] in ("cuda", "nvidia-ml") and match[2].startswith("1."):  # WSL's stubs carry no driver version
        return None
    return Library(name=match[1], version=match[2], path=target, place=place)


def _libraries(files: Files, directory: str, place: Literal["system", "search_path"]) -> list[Library]:
    """The loader follows the link with the short version, so files beside its target are mere leftovers."""
    matches = [match for name in files.names(directory) if (match := _LIBRARY.fullmatch(name))]
    found = [(match[2], library) for match in matches if (library := _library(files, f"{directory}/{match[0]}", place))]
    linked = {library.name for version, library in found if "." not in version}
    return [library for version, library in found if "." not in version or library.name not in linked]


def _installed_packages(database: str) -> dict[str, str]:
    packages = {}
    for entry in database.split("\n\n"):
        if (package := _PACKAGE.match(entry)) and " ok installed" in entry:
            version = re.search(r"^Version: (?:\d+:)?([\d.]+)", entry, re.MULTILINE)
            packages[package[1]] = version[1] if version else ""
    return packages


def read_python(files: Files, machine: Machine, python: str, environment: Mapping[str, str]) -> None:
    try:
        machine.pythons = [read_install(files, python, search_path(python, environment))]
    except UserError as error:
        machine.unread["python"] = f"{error}."


def read_described_pythons(files: Files, machine: Machine, homes: list[str]) -> None:
    sites = [site for prefix in _SYSTEM_PREFIXES for site in files.glob(f"{prefix}/{_SITES}")]
    sites += [site for home in homes for prefix in _HOME_PREFIXES for site in files.glob(f"{prefix}/{_SITES}", home)]
    distinct = list(dict.fromkeys(filter(None, map(files.resolve, sites))))[:_MOST_PYTHONS]
    installs = (read_install(files, site, [site]) for site in distinct)
    machine.pythons = [install for install in installs if install.torch or install.packages]


def read_install(files: Files, path: str, folders: list[str]) -> PythonInstall:
    """Describe the Python that looks for packages in these directories."""
    install = PythonInstall(path=path)
    home = next((directory for directory in folders if files.exists(f"{directory}/torch/version.py")), None)
    if home is not None:
        build = files.text(f"{home}/torch/version.py") or ""
        fields = dict(re.findall(r"""^(\w+)(?::[^=\n]+)? ?= ?['"]([^'"\n]+)['"]""", build, re.MULTILINE))
        install.torch, install.cuda = fields.get("__version__"), fields.get("cuda")
        for metadata in files.glob("torch-*.dist-info/METADATA", home):
            install.pins = dict(_PIN.findall(files.text(metadata) or ""))
    install.others = {}
    for directory in reversed(folders):  # the first one wins
        wheels = filter(None, map(_WHEEL.fullmatch, files.names(directory)))
        versions = {re.sub("[_.]", "-", wheel[1]).lower(): wheel[2] for wheel in wheels}
        install.others |= {name: version for name, version in versions.items() if _KEY_PACKAGE.fullmatch(name)}
        if home in (None, directory):
            install.packages |= {name: version for name, version in versions.items() if name.startswith("nvidia")}
        if release := re.search(r"/python(3\.\d+)t?(?:/|$)", directory):
            install.version = install.version or release[1]
    return install
