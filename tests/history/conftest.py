import json
import sys

import pytest

from stallwart.cli.main import main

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
