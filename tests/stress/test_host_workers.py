import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.stress.workers.host_memory import BLOCK, BLOCK_WORDS, HostCores, HostMemory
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
    result = run_test(HostMemory, core=cores[0], host_bytes=1024 * MIB, cache_bytes=9 * MIB, seconds=0)
    assert result.buffer_bytes == 8 * 9 * MIB
    assert result.wrong_words == 0


def test_the_computation_visits_every_core_and_names_the_one_that_errs(cores, run_test):
    def break_last_core(test):
        def compute(right=test.compute):
            test._left[3, 4] += (os.sched_getaffinity(0) == {cores[-1]}) * 1.0
            right()

        test.compute = compute

    assert run_test(HostCores, cores=cores).cores == cores
    result = run_test(HostCores, cores=cores, before=break_last_core, seconds=0)
    assert {word.place for word in result.wrong} == {f"matrix product on core {cores[-1]}"}


def test_a_failed_decompression_counts(cores, run_test):
    def damage(test):
        test._packed = test._packed[:-1] + bytes([test._packed[-1] ^ 1])

    assert run_test(HostCores, cores=cores[:1], before=damage, seconds=0).wrong_words == 1
