"""Fixtures of both tiers of the history's tests."""

import json
import sqlite3
import sys
from contextlib import closing

import msgspec
import pytest

from stallwart.cli.main import main
from stallwart.evidence.machine import Gpu, NcclFile, PythonInstall, blank_machine
from stallwart.history import store
from tests.history.made_up import record

PLACES = {
    "driver": "sys/module/nvidia/version",
    "bios": "sys/class/dmi/id/bios_version",
    "kernel": "proc/sys/kernel/osrelease",
    "nccl": "etc/nccl.conf",
    "gpu0": "proc/driver/nvidia/gpus/0000:01:00.0/information",
    "gpu1": "proc/driver/nvidia/gpus/0000:02:00.0/information",
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that writes the files of the machine."""
    monkeypatch.setenv("STALLWART_MACHINE_ROOT", str(tmp_path / "root"))

    def write(**files):
        for name, text in files.items():
            (path := tmp_path / "root" / PLACES[name]).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")

    return write


class Answer:
    def __init__(self, status, stdout, stderr):
        self.status, self.stdout, self.stderr = status, stdout, stderr
        self.text = " ".join(stdout.split())

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def ask(capfd, monkeypatch):
    """Call the command line in this process, which saves starting one."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["stallwart", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return Answer(ended.value.code or 0, *capfd.readouterr())

    return call


def snapshot(path, host, driver, kernel, numpy, lines=None, encoding="utf-8"):
    machine = blank_machine("live")
    machine.host, machine.driver, machine.kernel = host, driver, kernel
    machine.gpus = [Gpu(index=n, name="NVIDIA GeForce RTX 3090", uuid=f"GPU-{host}{n}") for n in (0, 1)]
    machine.pythons = [PythonInstall(path="python", torch="2.1.1", others={"numpy": numpy})]
    machine.nccl_files = [NcclFile(path="/etc/nccl.conf", role="system", lines=lines)]
    path.write_text(msgspec.json.encode(machine).decode(), encoding=encoding)
    return path


@pytest.fixture
def two_machines(tmp_path):
    return (
        snapshot(tmp_path / "works.json", "a", "535.113.01", "6.5.0-14", "1.26.1", encoding="utf-16"),
        snapshot(tmp_path / "hangs.json", "b", "545.23.08", "6.5.0-15", "1.26.4", [(1, "NCCL_SHM_DISABLE=1")]),
    )


def query(statement):
    with closing(sqlite3.connect(store.database_path())) as connection, connection:
        return connection.execute(statement).fetchall()


def fill(count):
    for day in range(count):
        store.deposit(record(day / count, f"{day}.py", fingerprint={"driver": "550"}))
    store.take_in()
