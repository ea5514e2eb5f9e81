"""Real jobs that hang under `stallwart run` on a described machine. A spinning library stands in for the driver."""

import json
import shutil
import sys

import pytest

from tests.doctor.described import BOTH_OFF, GTX_1080, RTX_3090, lay_out
from tests.support.supervised import build_library

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")

LIBRARIES = {"libcuda.so.1": "cuStreamSynchronize", "libnccl.so.2": "ncclCommInitAll"}
PRELUDE = """
import ctypes, torch
cuda, nccl = ctypes.CDLL("./libcuda.so.1"), ctypes.CDLL("./libnccl.so.2")
model = torch.nn.Linear(4, 4)
"""
FREEZES_WHILE_TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(30):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
cuda.cuStreamSynchronize()
"""
DATA_PARALLEL = """
model.register_forward_pre_hook(lambda *_: nccl.ncclCommInitAll())
torch.nn.DataParallel(model)(torch.ones(4))
"""
DISTRIBUTED = """
torch.distributed.init_process_group("gloo")
torch.distributed._verify_params_across_processes = lambda *_: nccl.ncclCommInitAll()
torch.nn.parallel.DistributedDataParallel(model)
"""


@pytest.fixture
def hang(stallwart, tmp_path, monkeypatch):
    for library, function in LIBRARIES.items():
        build_library(f"int {function}(void) {{ for (;;); }}", tmp_path / library)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def hang(job, *launcher, **machine):
        """Return the first cause of the incident, and what the user reads."""
        monkeypatch.setenv("STALLWART_MACHINE_ROOT", str(lay_out(tmp_path / "machine", **machine)))
        (tmp_path / "train.py").write_text(PRELUDE + job)
        command = (sys.executable, *launcher, "train.py")
        result = stallwart(
            "run", "--hang-timeout", 2, "--report", "report.json", "--", *command, cwd=tmp_path, timeout=200
        )
        assert result.returncode == 124, result.stderr
        incident = json.loads((tmp_path / "report.json").read_text())["incidents"][-1]
        assert incident["symptom"] == "hang"
        return incident["causes"][0], " ".join(result.stderr.split())

    return hang


def test_a_freeze_on_an_old_wsl_kernel_ends_in_wsl_update(hang):
    cause, shown = hang(FREEZES_WHILE_TRAINING, kernel="5.10.43.3-microsoft-standard-WSL2")
    assert (cause["id"], cause["confidence"]) == ("platform.wsl", "likely")
    assert "5.10.43.3" in cause["summary"]
    assert "wsl --update" in cause["remedy"]
    assert "CUDA_LAUNCH_BLOCKING=1" in shown


def test_a_data_parallel_hang_ends_in_the_lines_of_nccl_conf(hang):
    cause, shown = hang(DATA_PARALLEL, gpus=[GTX_1080] * 2, files={"etc/nccl.conf": BOTH_OFF})
    assert (cause["id"], cause["confidence"]) == ("config.nccl", "likely")
    assert "Delete NCCL_SHM_DISABLE (line 1), NCCL_P2P_DISABLE (line 2) from /etc/nccl.conf" in shown


def test_a_ddp_hang_on_two_3090s_with_driver_545_is_called_broken_p2p(hang):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    cause, shown = hang(DISTRIBUTED, *launcher, gpus=[RTX_3090] * 2, driver="545.23.08")
    assert (cause["id"], cause["confidence"]) == ("platform.p2p", "likely")
    assert "535" in cause["remedy"]
    assert "NCCL_P2P_DISABLE=1" in shown
