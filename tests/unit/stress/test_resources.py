"""What a stress run may use, and how it divides its time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.machine import Gpu
from stallwart.stress import resources
from stallwart.stress.resources import MIB, GpuSelection
from stallwart.stress.settings import ALL_TESTS, LONGEST_ROUND, StressSettings, plan_round


def choose(cards, seen_by_nvml, **settings):
    selection = GpuSelection(StressSettings(python="", seconds=1, tests=("compute",), **settings))
    selection.add([GpuIdentity(index=index, uuid=uuid) for index, uuid in enumerate(cards)], seen_by_nvml)
    return selection.ordinals, {skip.gpu: skip.reason for skip in selection.skipped}


def test_gpus_are_matched_by_uuid_and_those_hidden_on_purpose_left_alone(monkeypatch):
    gpus = [Gpu(index=index, uuid=uuid, users=[]) for index, uuid in enumerate(["GPU-aa", "GPU-bb", "GPU-cc"])]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert choose(["GPU-cc", "GPU-aa"], gpus) == ({0: 1, 2: 0}, {1: "CUDA does not see it"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    assert choose(["GPU-cc", "GPU-aa"], gpus) == ({0: 1, 2: 0}, {})
    assert choose(["GPU-cc", "GPU-aa"], gpus, gpus=("GPU-c", "1")) == ({2: 0}, {1: "CUDA does not see it"})


def test_without_nvml_nothing_shows_a_gpu_to_be_free():
    assert choose(["GPU-aa"], [])[0] == {}
    assert choose(["GPU-aa"], [], force=True)[0] == {0: 0}


@given(room=st.integers(-(1 << 33), 1 << 41), count=st.integers(1, 512), most=st.none() | st.integers(8 * MIB, 1 << 42))
def test_workers_and_their_buffers_always_fit(room, count, most):
    shares = resources.share_out(room, list(range(count)), most)
    assert sum(shares.values()) + len(shares) * resources.WORKER_BYTES <= max(0, 0.8 * room)
    assert most is None or sum(shares.values()) <= most
    assert all(share >= resources.SMALLEST_BUFFER for share in shares.values())
    if room > count * 100 * MIB and most is None:
        assert len(shares) == count


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_cgroups_limit_binds(tmp_path):
    group = "sys/fs/cgroup/job/memory"
    write(tmp_path, {"proc/self/cgroup": "0::/job\n", f"{group}.max": f"{9 * MIB}", f"{group}.current": f"{2 * MIB}"})
    assert resources.memory_room(tmp_path) == 7 * MIB


def test_a_cache_that_cores_share_counts_once(tmp_path):
    for core, shared in enumerate(["0-1", "0-1", "2-3"]):
        cache = f"sys/devices/system/cpu/cpu{core}/cache"
        write(
            tmp_path,
            {
                f"{cache}/index2/size": "1024K",
                f"{cache}/index3/size": "32768K",
                f"{cache}/index3/shared_cpu_list": shared,
            },
        )
    assert resources.cache_bytes([0, 1, 2], tmp_path) == 64 * MIB


@given(tests=st.sets(st.sampled_from(ALL_TESTS), min_size=1), seconds=st.floats(0.1, 1e6))
def test_a_plan_fills_the_time_and_runs_every_test_each_round(tests, seconds):
    phases, rounds = plan_round(tuple(tests), seconds)
    length = sum(phase.seconds for phase in phases)
    assert length * rounds == pytest.approx(seconds)
    assert length <= LONGEST_ROUND + 1e-6
    assert {phase.name for phase in phases} >= tests
    assert (phases[-1].name == "together") == (len(tests) > 1)
