import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.stress import monitor
from stallwart.stress.settings import ALL_TESTS, LONGEST_ROUND, plan_round
from stallwart.stress.workers.host_cores import HostCores
from stallwart.stress.workers.host_memory import BLOCK, BLOCK_WORDS, HostMemory
from stallwart.stress.workers.patterns import FIRST, march
from stallwart.stress.workers.task import Task

MIB = 1 << 20


@pytest.fixture
def cores():
    allowed = os.sched_getaffinity(0)
    yield sorted(allowed)
    os.sched_setaffinity(0, allowed)


def new_task(**orders):
    return Task({"seconds": 0, "seed": 1, **orders}, threading.Event(), lambda: None)


@given(
    step=st.integers(0, 12),
    index=st.integers(0, 4 * BLOCK_WORDS - 1) | st.sampled_from([0, 7, 8, BLOCK_WORDS - 1]),
    bit=st.integers(0, 63),
)
def test_one_wrong_bit_is_located_wherever_and_under_whichever_pattern(step, index, bit):
    allowed = os.sched_getaffinity(0)
    task = new_task(core=min(allowed), host_bytes=4 * BLOCK, cache_bytes=None)
    test = HostMemory(task)
    os.sched_setaffinity(0, allowed)
    test.grow()
    words = test.blocks.reshape(-1)
    for number, sweep in enumerate(march(task)):
        if number == step:
            held = int(words[index])
            words[index] ^= np.uint64(1 << bit)
        test.sweep(sweep)
    (word,) = task.tally["wrong"]
    assert (word["offset"], word["expected"], word["actual"]) == (8 * index, held, held ^ 1 << bit)
    assert word["address"] == words[index:].ctypes.data


def test_a_lap_checks_what_it_wrote_and_puts_both_values_in_every_bit():
    sweeps = list(march(new_task()))
    assert [sweep.expected for sweep in sweeps] == [FIRST] + [sweep.written for sweep in sweeps[:-1]]
    assert {sweep.descending for sweep in sweeps} == {False, True}
    assert all(sweep.expected.inverse() in {other.expected for other in sweeps} for sweep in sweeps)


def test_a_block_that_reads_as_another_is_caught(cores):
    task = new_task(core=cores[0], host_bytes=4 * BLOCK, cache_bytes=None)
    test = HostMemory(task)
    test.grow()
    for sweep in march(task):
        test.blocks[3] = test.blocks[1]
        test.sweep(sweep)
    assert {step for step, work in task.tally["work"].items() if work.get("wrong_words")} == {"address", "random"}


def test_a_short_run_touches_only_as_much_memory_as_it_can_test(cores, run_test):
    tally = run_test(HostMemory, core=cores[0], host_bytes=1024 * MIB, cache_bytes=9 * MIB, seconds=0)
    assert tally.buffer_bytes == 8 * 9 * MIB
    assert tally.wrong_words == 0


def test_the_computation_visits_every_core_and_names_the_one_that_errs(cores, run_test):
    def break_last_core(test):
        def compute(right=test.compute):
            test._left[3, 4] += (os.sched_getaffinity(0) == {cores[-1]}) * 1.0
            right()

        test.compute = compute

    assert run_test(HostCores, cores=cores).cores == cores
    tally = run_test(HostCores, cores=cores, before=break_last_core, seconds=0)
    assert {word.place for word in tally.wrong} == {f"matrix product on core {cores[-1]}"}


def test_a_failed_decompression_counts(cores, run_test):
    def damage(test):
        test._packed = test._packed[:-1] + bytes([test._packed[-1] ^ 1])

    assert run_test(HostCores, cores=cores[:1], before=damage, seconds=0).wrong_words == 1


@given(room=st.integers(-(1 << 33), 1 << 41), count=st.integers(1, 512), most=st.none() | st.integers(8 * MIB, 1 << 42))
def test_workers_and_their_buffers_always_fit(room, count, most):
    shares = monitor.share_out(room, list(range(count)), most)
    assert sum(shares.values()) + len(shares) * monitor.WORKER_BYTES <= max(0, 0.8 * room)
    assert most is None or sum(shares.values()) <= most
    assert all(share >= monitor.SMALLEST_BUFFER for share in shares.values())
    if room > count * 100 * MIB and most is None:
        assert len(shares) == count


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_cgroups_limit_binds(tmp_path):
    group = "sys/fs/cgroup/job/memory"
    write(tmp_path, {"proc/self/cgroup": "0::/job\n", f"{group}.max": f"{9 * MIB}", f"{group}.current": f"{2 * MIB}"})
    assert monitor.memory_room(tmp_path) == 7 * MIB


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
    assert monitor.cache_bytes([0, 1, 2], tmp_path) == 64 * MIB


@given(tests=st.sets(st.sampled_from(ALL_TESTS), min_size=1), seconds=st.floats(0.1, 1e6))
def test_a_plan_fills_the_time_and_runs_every_test_each_round(tests, seconds):
    phases, rounds = plan_round(tuple(tests), seconds)
    length = sum(phase.seconds for phase in phases)
    assert length * rounds == pytest.approx(seconds)
    assert length <= LONGEST_ROUND + 1e-6
    assert {phase.name for phase in phases} >= tests
    assert (phases[-1].name == "together") == (len(tests) > 1)
