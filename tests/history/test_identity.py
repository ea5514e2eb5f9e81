"""What makes two commands the same, and what a job is found to work with."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.evidence.gpu import GpuIdentity
from stallwart.history.drafts import Draft
from stallwart.history.environment import ObservedEnvironment


def begun(command, directory="/project", **environment):
    words = command.split() if isinstance(command, str) else command
    return Draft(words, directory, environment).begin("id", "run", 0)


def fingerprint(command, directory, observed=None, **environment):
    draft = Draft(list(map(str, command)), str(directory), environment)
    return draft.finish(draft.begin("id", "run", 0), observed or ObservedEnvironment()).fingerprint


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("torchrun --master-port 29500 train.py", "torchrun --master_port=31877 train.py"),
        ("torchrun --rdzv-id 81 --rdzv-endpoint n1:29400 t.py", "torchrun --rdzv-id 9x --rdzv-endpoint n7:29401 t.py"),
        ("torchrun --node-rank 0 t.py", "python -m torch.distributed.run --node-rank 3 t.py"),
        ("torchrun t.py", "/env/bin/python3.11 /env/bin/torchrun /project/t.py"),
        ("python t.py --hf-token abcdef1234", "/other/env/bin/python -u ./t.py --hf-token zyxwvu9876"),
        ("env MASTER_PORT=1 NCCL_P2P_DISABLE=1 python t.py", "python t.py"),
        ("python t.py --out runs/2026-03-03_14-02", "python t.py --out runs/2026-03-04_09-30"),
        ("python t.py --dist-url tcp://127.0.0.1:5001", "python t.py --dist-url tcp://127.0.0.1:6002"),
        (["bash", "-c", "torchrun --master-port 1 t.py"], ["bash", "-c", "torchrun --master-port 2 t.py"]),
    ],
)
def test_the_same_command(one, other):
    assert begun(one).command_key == begun(other).command_key


def test_a_schedulers_job_id_is_no_difference():
    one, other = (begun(f"python t.py --out out/{job}", SLURM_JOB_ID=job) for job in ("48211", "48390"))
    assert one.command_key == other.command_key


@pytest.mark.parametrize(
    ("one", "other", "same_program"),
    [
        ("python t.py --batch 32", "python t.py --batch 64", True),
        ("python t.py --export onnx", "python t.py --export pt", True),
        ("python t.py --steps 20000101", "python t.py --steps 20000102", True),
        ("torchrun --nproc-per-node 2 t.py", "python t.py", True),
        ("python t.py", "python sub/t.py", False),
        ("python -m a.train conf.py", "python -m b.train conf.py", False),
        ("python -c one", "python -c two", False),
        ("srun ./burn 1", "srun ./solver 1", False),
    ],
)
def test_different_commands(one, other, same_program):
    assert begun(one).command_key != begun(other).command_key
    assert (begun(one).program == begun(other).program) == same_program


def test_the_same_words_in_another_directory_are_another_command():
    assert begun("python t.py", "/a").command_key != begun("python t.py", "/b").command_key


@given(st.lists(st.sampled_from(["env", "bash", "-c", "-m", "python", "A=1", "t.py", "'", "", "\udcff"]) | st.text()))
def test_any_command_has_a_key(words):
    assert len(begun(words).command_key) == 16


def test_the_jobs_own_python_is_read_without_running_it(tmp_path, machine):
    machine(nccl="NCCL_SHM_DISABLE=1\nNCCL_P2P_DISABLE=1")
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    for name in ("nvidia_nccl_cu12-2.21.5", "nvidia_cudnn_cu12-9.1.0.70", "flash_attn-2.6.3", "left_pad-1.0"):
        (site / f"{name}.dist-info").mkdir()
    (site / "torch").mkdir()
    (site / "torch/version.py").write_text("__version__ = '2.5.1+cu124'\ncuda: Optional[str] = '12.4'\n")
    (site / "sitecustomize.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    found = fingerprint(["env", "NCCL_P2P_DISABLE=0", "python", "t.py"], tmp_path, PATH=f"{tmp_path}/env/bin")
    expected = {"torch": "2.5.1+cu124", "cuda": "12.4", "nccl": "2.21.5", "cudnn": "9.1.0.70"}
    expected |= {"package.flash-attn": "2.6.3", "python": "{}.{}".format(*sys.version_info)}
    expected |= {"setting.NCCL_P2P_DISABLE": "0", "setting.NCCL_SHM_DISABLE": "1 (in /etc/nccl.conf)"}
    assert {name: value for name, value in found.items() if name not in ("seen", "container")} == expected
    assert not (tmp_path / "ran").exists()

    behind_a_script = ObservedEnvironment(python=(0, "env/bin/python"))
    assert fingerprint(["bash", "job.sh"], tmp_path, behind_a_script)["torch"] == "2.5.1+cu124"


def test_under_wsl_the_driver_comes_from_nvml(tmp_path, machine, fake_nvml):
    machine(kernel="5.10.16.3-microsoft-standard-WSL2")
    fake_nvml(nvmlSystemGetDriverVersion="510.06")
    found = fingerprint(
        ["true"], tmp_path, ObservedEnvironment(gpus=[GpuIdentity(index=0, name="RTX 3070", uuid="GPU-1")])
    )
    assert (found["driver"], found["gpus"], found["card.0"]) == ("510.06", "1 x RTX 3070", "GPU-1")


def test_the_script_and_its_commit_are_part_of_it(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(["git", *identity, *words], cwd=tmp_path, check=True, capture_output=True, text=True)

    Path(tmp_path, "t.py").write_text("one")
    git("init")
    git("commit", "--allow-empty", "-m", "first")
    before = fingerprint(["python", "t.py"], tmp_path)
    git("pack-refs", "--all")
    Path(tmp_path, "t.py").write_text("two")
    after = fingerprint(["python", "t.py"], tmp_path)
    assert before["commit"] == after["commit"] == git("rev-parse", "HEAD").stdout[:10]
    assert before["script.t.py"] != after["script.t.py"]
