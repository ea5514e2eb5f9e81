"""Decides when two commands are the same, and when they run the same program."""

import os
import re
import shlex
import zlib
from collections.abc import Mapping
from itertools import pairwise

_PYTHON = re.compile(r"(?:python|pypy)[\d.]*t?")
_SCRIPT = re.compile(r"[^\s=]+\.(?:py|sh|jl|ipynb|sbatch|slurm)")
_LAUNCHERS = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate launch",
}
_WRAPPERS = {"env", "nohup", "nice", "time", "timeout", "stdbuf", "numactl", "taskset", "srun", "mpirun", "uv", "run"}
_VARYING_NAME = (
    r"(?:[\w.-]*[-_.])?port|(?:master|main[-_]process)[-_](?:addr|ip)|rdzv[-_](?:id|endpoint)|(?:node|machine)[-_]rank"
    r"|dist[-_]url|init[-_]method|(?:[\w.-]*[-_.])?(?:run|job)[-_]?(?:id|name)"
)
_VARYING = (
    rf"(?i)(?<!\S)(?:--(?:{_VARYING_NAME})[= ]|(?:{_VARYING_NAME}|(?:TORCH_)?NCCL_\w+|CUDA_\w+)=)\S*"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<!\d)20[2-9]\d-?[01]\d-?[0-3]\d(?:[-_T ]?[0-2]\d(?:[-_:]?[0-5]\d){1,2})?(?!\d)|(?<!\d)1[6-9]\d{7}[1-9](?!\d)"
    r"|(?:(?<=localhost)|(?<=127\.0\.0\.1)):\d+|(?<=tcp://)\S+|(?<=/tmp/tmp)[.\w]{8,11}"
)
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "PBS_JOBID", "LSB_JOBID")


def command_key(command: list[str], directory: str | None, environment: Mapping[str, str]) -> str:
    """Digest a command, its secrets already removed, without what differs at each start.

    The interpreter and NCCL's settings are left out too: they are in the fingerprint, where their change is shown.
    """
    words = _plain(command)
    script = script_of(words)
    text = " ".join(_located(word, directory) if word == script else word for word in words)
    text = f"{text} {'' if script else directory}"
    for name in _JOB_IDS:
        if len(job_id := environment.get(name, "")) > 3:
            text = re.sub(rf"(?<!\d){re.escape(job_id)}(?!\d)", "", text)
    kept = re.sub(_VARYING, "", text).split()
    return _digest(" ".join(kept[1:] if kept[:1] == ["env"] else kept))


def program_of(command: list[str], directory: str | None) -> str:
    """Return a name to show, a space, and a digest of which program it is."""
    words = _plain(command)
    if script := script_of(words):
        return f"{os.path.basename(script)} {_digest(_located(script, directory))}"
    for option, value in pairwise(words):
        if option == "-m":
            return f"{value[:60]} {_digest(f'{value} {directory}')}"
        if option == "-c":
            return f"{words[0][:60]} -c {_digest(value)}"
    name = next((word for word in words if word not in _WRAPPERS and re.match(r"[A-Za-z_./][^=]*$", word)), "")
    return f"{os.path.basename(name)[:60]} {_digest(f'{name} {directory}')}" if name else ""


def script_of(command: list[str]) -> str | None:
    """Return the script that is run, also by `bash -c`. One that follows `-m MODULE` is the module's argument."""
    words = _plain(command)
    for position, word in enumerate(words):
        if word == "-m" or (word == "-c" and "python" in words[:position]):
            return None
        if _SCRIPT.fullmatch(word):
            return word
    return None


def _plain(command: list[str]) -> list[str]:
    """Normalise the names of the interpreter and the launcher, and split the string of a shell's `-c`."""
    words = list(command)
    if len(words) > 2 and os.path.basename(words[0]) in ("sh", "bash", "zsh") and re.fullmatch(r"-\w*c", words[1]):
        try:
            words = shlex.split(words[2]) + words[3:]
        except ValueError:
            words = words[2].split() + words[3:]
    plain: list[str] = []
    for word in words:
        name = os.path.basename(word)
        in_bin = os.path.basename(os.path.dirname(word)) == "bin" and not _SCRIPT.fullmatch(word)
        if _PYTHON.fullmatch(name) and "=" not in word:
            plain.append("python")
        elif word in _LAUNCHERS and plain[-2:] == ["python", "-m"]:
            plain[-2:] = _LAUNCHERS[word].split()
        elif plain[-1:] == ["python"] and (in_bin or word == "-u"):  # `ps` shows torchrun behind its interpreter
            plain[-1] = name if in_bin else "python"
        else:
            plain.append(name if in_bin and "=" not in word else word)
    return plain


def _located(script: str, directory: str | None) -> str:
    return os.path.normpath(os.path.join(directory or "", script))


def _digest(text: str) -> str:
    # hashlib would load OpenSSL, and add 4 MiB to the supervisor.
    data = text.encode(errors="replace")
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"
