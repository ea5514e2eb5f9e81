"""What makes two commands the same."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.history.drafts import Draft


def begun(command, directory="/project", **environment):
    words = command.split() if isinstance(command, str) else command
    return Draft(words, directory, environment).begin("id", "run", 0)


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
