"""Real jobs beside a stand-in for NVML, with a spinning library in place of the driver."""

import shutil

import pytest

from stallwart.history import store
from tests.support.supervised import LOGGED, build_library, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")

DRIVER = '#include <unistd.h>\nint cuStreamSynchronize(void) { while (access("done", F_OK)); return 0; }'
WAITS = """
    import ctypes, os
    cuda = ctypes.CDLL("./libcuda.so.1")
    print(os.getpid(), flush=True)
    def synchronise():
        cuda.cuStreamSynchronize()
    synchronise()
"""
FAULTS = WAITS + '    raise RuntimeError("CUDA error: unknown error")\n'
SPINNING, COMPUTING = {"gpu": 100, "memory": 0}, {"gpu": 100, "memory": 60}


def card(index, rates=SPINNING, **answers):
    return {
        "GetName": "NVIDIA GeForce RTX 3090",
        "GetUUID": f"GPU-{index}{index}",
        "GetPciInfo": {"domain": 0, "bus": index + 1, "device": 0},
        "GetUtilizationRates": rates,
        "GetPowerUsage": 110_000,
        "GetEnforcedPowerLimit": 350_000,
        **answers,
    }


@pytest.fixture
def start(bench):
    build_library(DRIVER, bench.folder / "libcuda.so.1")

    def start(script, options=""):
        process = bench.start(bench.command(bench.script(script), options), {"CUDA_VISIBLE_DEVICES": "1", **LOGGED})
        wait_until(lambda: bench.read("stdout"))
        return process

    return start


def test_a_spinning_wait_is_a_hang_however_busy_another_gpu_is(bench, fake_nvml, start):
    fake_nvml(gpus=[card(0, COMPUTING), card(1)])
    outcome = bench.finish(start(WAITS, "--hang-timeout 3"))
    assert (outcome.status, outcome.verdict[3], outcome.incident["culprit"]["gpu"]) == (124, "synchronise", "GPU-11")
    assert "GPU 1 last showed 100% utilisation, 0% memory activity, 110 W" in outcome.stderr


def test_the_same_wait_is_left_alone_while_its_gpu_computes(bench, fake_nvml, start):
    fake_nvml(gpus=[card(0), card(1, COMPUTING)])
    process = start(WAITS, "--hang-timeout 3")
    bench.wait_for_pause(7)
    (bench.folder / "done").touch()
    outcome = bench.finish(process)
    assert (outcome.status, outcome.report["incidents"]) == (0, [])


@pytest.mark.parametrize("faulty", [0, 1])
def test_an_xid_counts_only_on_the_jobs_own_gpu(bench, fake_nvml, start, faulty):
    fake_nvml(gpus=[card(0), card(1)], xids=[{"gpu": faulty, "xid": 79}])
    process = start(FAULTS)
    wait_until(lambda: any(record.gpus for record in store.list_runs()))  # it has been seen on its GPU
    (bench.folder / "done").touch()
    incident = bench.finish(process).incident
    assert (incident["symptom"], incident["culprit"]["gpu"]) == ("cuda_fault", "GPU-11")
    first = incident["causes"][0]
    assert ("Xid 79" in first["summary"]) == (faulty == 1)


def test_a_driver_that_hangs_nvml_does_not_hang_the_verdict(bench, fake_nvml, start):
    fake_nvml(gpus=[card(0), card(1, {"hang": True})])
    outcome = bench.finish(start(WAITS, "--hang-timeout 3"))
    assert (outcome.status, outcome.verdict[3], outcome.leftovers) == (124, "synchronise", [])
