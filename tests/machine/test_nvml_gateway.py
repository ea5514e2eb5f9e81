import psutil
import pytest

from stallwart.machine.nvml import Nvml, NvmlUnavailable

CARD = {
    "GetUUID": "GPU-aaaa",
    "GetName": "NVIDIA GeForce RTX 3090",
    "GetPciInfo": {"domain": 0, "bus": 0x9B, "device": 0},
    "GetPowerUsage": 155_000,
}


def test_reads_identity_and_leaves_unsupported_values_unknown(fake_nvml):
    fake_nvml(gpus=[CARD])
    with Nvml() as nvml:
        (gpu,), (sample,) = nvml.gpus(30), nvml.samples(30)
    assert (gpu.uuid, gpu.pci_address) == ("GPU-aaaa", "0000:9b:00.0")
    assert (sample.power_watts, sample.utilisation, sample.fault) == (155, None, None)


def test_a_lost_gpu_is_told_apart_from_an_unsupported_call(fake_nvml):
    fake_nvml(gpus=[CARD, {"GetHandleByIndex": {"error": 15}}])
    with Nvml() as nvml:
        assert [sample.fault for sample in nvml.samples(30)] == [None, "GPU is lost"]


def test_each_xid_is_delivered_once(fake_nvml):
    fake_nvml(gpus=[CARD, CARD], xids=[{"gpu": 1, "xid": 79}])
    with Nvml() as nvml:
        assert [(event.index, event.xid) for event in nvml.new_xids(30)] == [(1, 79)]
        assert nvml.new_xids(30) == []


def test_a_hanging_call_is_abandoned_and_its_worker_ended(fake_nvml):
    fake_nvml(gpus=[{**CARD, "GetUtilizationRates": {"hang": True}}])
    with Nvml() as nvml:
        nvml.gpus(30)
        worker = psutil.Process(nvml.worker_pid)
        with pytest.raises(NvmlUnavailable) as caught:
            nvml.samples(0.3)
    assert caught.value.state == "hung"
    assert not psutil.wait_procs([worker], timeout=30)[1]


@pytest.mark.parametrize(("code", "state"), [(9, "absent"), (12, "absent"), (18, "failed")])
def test_a_failed_start_keeps_its_code(fake_nvml, code, state):
    fake_nvml(nvmlInit={"error": code})
    with Nvml() as nvml, pytest.raises(NvmlUnavailable) as caught:
        nvml.gpus(30)
    assert (caught.value.state, caught.value.code) == (state, code)


def test_the_released_names_of_queries_are_answered(fake_nvml):
    fake_nvml(gpus=[{**CARD, "GetTemperatureThreshold": 89}], nvmlSystemGetDriverVersion="570.86.15")
    with Nvml() as nvml:
        assert nvml.ask("nvml_stress.slowdown_temperatures", list[int], 30) == [89]
        assert nvml.ask("nvml_stress.gpus_that_report_xids", list[int], 30) == [0]
        assert nvml.ask("nvml_health.driver", dict[str, str], 30) == {"version": "570.86.15"}
