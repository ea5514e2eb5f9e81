import time
from types import SimpleNamespace

import pytest

from stallwart.diagnose.knowledge import load_knowledge
from stallwart.diagnose.stress.health import health_findings
from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.stress import GpuRecord, StressEvidence
from stallwart.stress import monitor, resources
from stallwart.stress.session import StressSession
from stallwart.stress.settings import StressSettings

SETTINGS = StressSettings(python="python", seconds=1, hang_timeout=60)


def counters(corrected, uncorrected, replays):
    errors = {"by_arguments": {"0,0": corrected, "1,0": uncorrected}}
    return {"GetTotalEccErrors": errors, "GetPcieReplayCounter": replays}


@pytest.fixture
def watch(fake_nvml, tmp_path, monkeypatch):
    """Return a function that watches GPU 0 go from one state to another, and returns the troubles and the monitor."""
    monkeypatch.setattr(monitor, "INTERVAL", 0.01)

    def run(before, after, xids=(), shared=False, meanwhile=lambda: None):
        fake_nvml(gpus=[before, {}])
        sensors, record = (
            monitor.SensorMonitor(SETTINGS, tmp_path),
            GpuRecord(identity=GpuIdentity(index=0), shared=shared),
        )
        sensors.start([record], sensors.read_gpus())
        fake_nvml(gpus=[after, {}], xids=xids)
        meanwhile()
        enough = record.samples + 4
        while record.samples < enough:
            time.sleep(0.01)
        sensors.finish()
        findings = health_findings(StressEvidence(gpus=[record], host=sensors.host, seconds=60), load_knowledge())
        return [(f.check, f.status, f.cause) for f in findings if f.status in ("warn", "fail")], sensors

    return run


def test_old_counts_the_power_cap_and_another_gpus_xid_are_no_trouble(watch):
    state = {**counters(900, 2, 5000), "GetCurrentClocksEventReasons": 0x4, "GetTemperature": 83}
    troubles, sensors = watch(state, state, xids=[{"gpu": 1, "xid": 79}])
    assert (troubles, sensors.alarm) == ([], None)


def test_rises_throttling_and_xids_are_findings(watch):
    after = {**counters(901, 3, 9000), "GetCurrentClocksEventReasons": 0x80}
    assert watch(counters(900, 2, 5000), after, xids=[{"gpu": 0, "xid": 79}])[0] == [
        ("throttling", "warn", "hardware.thermal_power"),
        ("xid", "fail", "hardware.gpu_lost"),
        ("ecc", "fail", "hardware.gpu_memory"),
        ("ecc", "warn", "hardware.gpu_memory"),
        ("pcie", "warn", "hardware.gpu_lost"),
    ]


def test_an_application_xid_on_a_shared_gpu_may_be_anothers(watch):
    assert watch({}, {}, xids=[{"gpu": 0, "xid": 43}], shared=True)[0] == [("xid", "warn", None)]


def test_a_gpu_that_drops_off_the_bus_fails(watch):
    assert watch({}, {"GetTemperature": {"error": 15}})[0] == [("driver", "fail", "hardware.gpu_lost")]


def test_the_cards_own_slowdown_temperature_is_the_limit(watch):
    _, sensors = watch({"GetTemperatureThreshold": 89}, {"GetTemperature": 89})
    assert sensors.alarm == "overheating"


@pytest.mark.parametrize(("temperature", "alarm"), [(100, None), (104, "overheating")])
def test_a_cpu_may_sit_at_its_limit_but_not_above(temperature, alarm, watch, monkeypatch):
    sensor = SimpleNamespace(label="Package id 0", current=temperature, critical=100)
    monkeypatch.setattr(monitor.psutil, "sensors_temperatures", lambda: {"coretemp": [sensor]})
    assert watch({}, {})[1].alarm == alarm


def test_errors_that_the_hosts_ecc_corrects_are_seen(watch, tmp_path):
    counter = tmp_path / "sys/devices/system/edac/mc/mc0/ce_count"
    counter.parent.mkdir(parents=True)
    counter.write_text("7")
    assert watch({}, {}, meanwhile=lambda: counter.write_text("9"))[0] == [("ecc", "warn", "hardware.host")]


def test_host_memory_is_given_back_when_others_need_it(monkeypatch):
    def squeeze(session):
        if any(result.bytes_verified for child in session.children for result in child.report.tests.values()):
            monkeypatch.setattr(resources, "memory_room", lambda: 0)

    stress = StressSession(
        StressSettings(python="", seconds=200, tests=("host-memory",), host_bytes=8 << 20), squeeze
    ).run()
    assert [(run.ending, "given back" in run.reason) for run in stress.runs] == [("stopped", True)]
