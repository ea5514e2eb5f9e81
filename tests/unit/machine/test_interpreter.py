import sys

from stallwart.machine.interpreter import job_python


def test_the_interpreter_of_a_job(tmp_path):
    for name, text in {
        "python3": "",
        "torchrun": f"#!{sys.executable}\n",
        "tool": "#!/usr/bin/env python3\n",
        "go.sh": "#!/bin/sh\n",
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    found = [
        job_python([name, "x"], {"PATH": str(tmp_path)}) for name in ("python3", "torchrun", "tool", "go.sh", "absent")
    ]
    assert found == [str(tmp_path / "python3"), sys.executable, str(tmp_path / "python3"), None, None]
