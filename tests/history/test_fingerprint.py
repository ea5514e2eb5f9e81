"""The fingerprint of a job's Python, driver and code."""

import subprocess
import sys
import venv
from pathlib import Path

from stallwart.evidence.gpu import GpuIdentity
from stallwart.history.drafts import Draft
from stallwart.history.environment import ObservedEnvironment


def fingerprint(command, directory, observed=None, **environment):
    draft = Draft(list(map(str, command)), str(directory), environment)
    return draft.finish(draft.begin("id", "run", 0), observed or ObservedEnvironment()).fingerprint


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
