"""The GPU tests' logic and kernels, on the stand-in card."""

import ctypes
import re

import pytest
import torch

from stallwart.stress.workers.compute import Compute, Product
from stallwart.stress.workers.gpu_memory import GpuMemory
from stallwart.stress.workers.main import judge_error
from stallwart.stress.workers.nvrtc import compile_kernels, load_nvrtc
from stallwart.stress.workers.patterns import NOTHING
from stallwart.stress.workers.task import MOST_WRONG_WORDS, Unable
from stallwart.stress.workers.transfer import Transfer
from tests.stress.stand_in.card import Card

TESTS = [GpuMemory, Compute, Transfer]


@pytest.fixture
def card(kernels):
    torch.set_num_threads(1)
    return Card()


@pytest.mark.parametrize(
    ("test", "steps"),
    [
        (GpuMemory, {"address", "moving inversions", "random"}),
        (Compute, {"fp32", "tf32", "bf16", "bursts", "launches"}),
        (Transfer, {"pinned", "pageable"}),
    ],
)
def test_a_sound_card_passes_every_step_however_short_the_run(test, steps, card, run_test):
    result = run_test(test, card, seconds=0.001)
    assert {step for step, work in result.work.items() if work.bytes_verified} == steps
    assert result.wrong_words == 0


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("test", TESTS)
def test_a_planted_bit_is_caught_and_located(test, seed, card, run_test):
    result = run_test(test, card, plant=True, seed=seed)
    (word,) = result.wrong
    assert (word.offset, word.flipped_bits, result.wrong_words) == (result.planted.offset, [result.planted.bit], 1)


def test_the_memory_test_covers_most_of_the_free_memory_in_pieces(card, run_test):
    card.free = 200 << 20
    allocate = card.allocate

    def fragmented(byte_count):
        if byte_count > 16 << 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return allocate(byte_count)

    card.allocate = fragmented
    result = run_test(GpuMemory, card, plant=True)
    assert 0.9 * result.free_bytes <= result.buffer_bytes < result.free_bytes
    assert [word.offset for word in result.wrong] == [result.planted.offset]


def test_a_gpu_without_memory_of_its_own_keeps_to_the_hosts_share(card, run_test):
    card.shares_host_memory = True
    assert run_test(GpuMemory, card, shared_bytes=4 << 20).buffer_bytes == 4 << 20


def test_a_full_gpu_cannot_be_tested(card, run_test):
    card.free = 1 << 20
    with pytest.raises(Unable, match="free"):
        run_test(GpuMemory, card)


def test_a_stuck_bit_shows_under_every_kind_of_pattern(card, run_test):
    card.fault = "stuck bit"
    result = run_test(GpuMemory, card)
    assert {(word.offset, *word.flipped_bits) for word in result.wrong} == {(0x1238, 41)}
    assert {word.step for word in result.wrong} == {"address", "moving inversions", "random"}


def test_aliased_addresses_are_caught_and_a_flood_of_errors_is_counted(card, run_test):
    def alias(test):
        test.pieces[1] = (test.pieces[1][0], test.pieces[0][1][: len(test.pieces[1][1])])

    result = run_test(GpuMemory, card, before=alias)
    assert result.work["address"].wrong_words > 100_000
    assert len(result.wrong) == MOST_WRONG_WORDS


@pytest.mark.parametrize(("capability", "formats"), [((6, 1), {"fp32"}), ((7, 5), {"fp32", "fp16"})])
def test_older_cards_get_the_formats_that_they_have(capability, formats, card, run_test):
    card.capability = capability
    result = run_test(Compute, card)
    assert set(result.work) - {"reference", "bursts", "launches"} == formats
    assert result.wrong_words == 0


def test_a_product_that_is_wrong_every_time_fails_against_the_cpu(card, run_test, monkeypatch):
    multiply = Product.multiply

    def skewed(self, into):
        multiply(self, into)
        into[16:20, 4:8] += 40

    monkeypatch.setattr(Product, "multiply", skewed)
    result = run_test(Compute, card)
    assert {word.step for word in result.wrong} == {"reference"}
    places = [re.fullmatch(r"(\w+) product, row 1[6-9], from column [4-7]", word.place) for word in result.wrong]
    assert {place[1] for place in places} == {"fp32", "tf32", "bf16"}


def test_a_product_that_writes_nothing_cannot_pass_on_the_last_result(card, run_test):
    def stop_multiplying(test):
        test.products[0].repeat()
        test.products[0].multiply = lambda into: None

    assert run_test(Compute, card, before=stop_multiplying).work["fp32"].wrong_words > 1000


def test_a_lost_launch_is_caught(card, run_test):
    sweeps = iter(range(10**9))
    card.before_launch = lambda kernel, job: "drop" if kernel == "sweep" and next(sweeps) == 500 else None
    assert {word.step for word in run_test(Compute, card).wrong} == {"launches"}


def test_cards_of_one_model_agree_on_their_products(kernels, run_test):
    first, second, other = (run_test(Compute, Card(), seed=seed).digests for seed in (1, 1, 2))
    assert first == second
    assert not set(first.values()) & set(other.values())


def test_a_transfer_error_names_its_leg(card, run_test):
    assert "to the host" in run_test(Transfer, card, plant=True).wrong[0].place

    def damage_on_return(kernel, job):
        if job.expected[0] != NOTHING and job.first_word == 0:
            ctypes.c_uint64.from_address(job.data + 80).value ^= 4

    card.before_launch = damage_on_return
    wrong = run_test(Transfer, card).wrong
    assert {(word.offset, *word.flipped_bits, word.place) for word in wrong} == {(80, 2, "on the way back to the GPU")}


def test_data_that_returns_intact_but_never_reached_the_cpu_is_caught(card, run_test):
    def misdirect(test):
        test.halves["pinned"][0].read = lambda offset: 0

    assert "seen by the CPU" in run_test(Transfer, card, before=misdirect).wrong[0].place


def test_without_pinned_memory_pageable_transfers_still_run(card, run_test):
    allocate = card.allocate_on_host

    def limited(byte_count, pinned):
        if pinned:
            raise RuntimeError("CUDA error: out of memory")
        return allocate(byte_count, pinned)

    card.allocate_on_host = limited
    result = run_test(Transfer, card)
    assert (list(result.work), result.notes) == (["pageable"], ["Only 0 MiB could be pinned."])


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (RuntimeError("CUDA error: unspecified launch failure"), "crashed"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"), "crashed"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "crashed"),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device"), "unable"),
        (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), "unable"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "unable"),
        (ModuleNotFoundError("No module named 'torch'"), "unable"),
    ],
)
def test_only_a_fault_of_the_gpu_counts_as_a_crash(error, ending):
    assert judge_error(error)[0] == ending


def test_nvrtc_compiles_the_kernels_for_old_new_and_unknown_cards():
    for major in (13, 12, 11):
        try:
            nvrtc = load_nvrtc(major)
            break
        except Unable:
            continue
    else:
        pytest.skip("needs NVRTC, which comes with a CUDA build of PyTorch")
    for capability in ((7, 5), (8, 6)):
        assert compile_kernels(nvrtc, capability).startswith(b"\x7fELF")
    assert b".entry sweep" in compile_kernels(nvrtc, (99, 0))
    with pytest.raises(Unable, match="sm_20"):
        compile_kernels(nvrtc, (2, 0))
