"""How the probe gets into the job, and what becomes of PYTHONPATH."""

import os
import subprocess
import sys

import pytest

from stallwart.supervisor.injection import with_probe, without_probe

OUR_PATH = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"}
IS_PROBED = "import mine, sys; print('_stallwart_probe' in sys.modules)"


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """In an environment without Stallwart."""
    folder = tmp_path_factory.mktemp("other")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin" / "python"


@pytest.fixture
def project(bench):
    (bench.folder / "src").mkdir()
    (bench.folder / "src/mine.py").write_text("")
    return bench


@pytest.mark.parametrize(
    ("command", "is_set"),
    [
        ("python train.py", False),
        ("torchrun --nproc-per-node 2 train.py", False),
        ("bash plain.sh", False),
        ("./plain.sh", False),
        ("env A=1 python3 train.py", False),
        ("{other} train.py", True),
        ("env A=1 {other} train.py", True),
        ("uv run train.py", True),
        ("bash conda.sh", True),
        ("bash outer.sh", True),
        ("bash default.sh", False),
        ("bash beside.sh", False),
        ("bash sourcing", False),
        ("uv run make", False),
    ],
)
def test_pythonpath_is_set_only_where_nothing_else_gets_in(tmp_path, monkeypatch, other_python, command, is_set):
    monkeypatch.chdir(tmp_path)
    scripts = {
        "plain.sh": "#!/bin/bash\nexport PYTHONPATH=lib\npython train.py",
        "conda.sh": "conda activate lab\npython train.py",
        "outer.sh": "bash conda.sh",
        "default.sh": 'conda activate lab\n[ -z "$PYTHONPATH" ] && export PYTHONPATH=src',
        "beside.sh": 'source "$(dirname "$0")/default.sh"',
        "sourcing": ". ./settings",
        "settings": '[ "$PYTHONPATH" ] || export PYTHONPATH=src',
        "Makefile": "PYTHONPATH ?= src",
        "train.py": "print('training')",
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
    changed = with_probe(OUR_PATH, "address", command.format(other=other_python).split())
    assert ("PYTHONPATH" in changed) == is_set
    assert without_probe(changed) == OUR_PATH


@pytest.mark.parametrize("assignment", ["${PYTHONPATH:-src}", "src", "$PYTHONPATH:src"])
def test_in_our_own_environment_the_probe_outlasts_what_a_script_does_to_pythonpath(project, assignment):
    outcome = project.run(
        ["bash", "-c", f'export PYTHONPATH={assignment}; python -c "{IS_PROBED}"'], env=OUR_PATH | {"PYTHONPATH": ""}
    )
    assert (outcome.status, outcome.stdout) == (0, "True\n")


@pytest.mark.parametrize(("assignment", "probed"), [("${PYTHONPATH:-src}", False), ("$PYTHONPATH:src", True)])
def test_in_another_the_script_comes_first(project, other_python, assignment, probed):
    (project.folder / "job.sh").write_text(f'export PYTHONPATH={assignment}; {other_python} -c "{IS_PROBED}"')
    outcome = project.run(["bash", "job.sh"], env={"PYTHONPATH": ""})
    assert (outcome.status, outcome.stdout) == (0, f"{probed}\n")


@pytest.mark.parametrize(("path", "may_be_ours"), [("", True), ("elsewhere", False)])
def test_where_a_default_is_hidden_from_us_the_diagnosis_says_that_it_may_be_our_fault(
    project, other_python, path, may_be_ours
):
    script = f'name=PYTHONPATH; export "$name=${{!name:-src}}"; {other_python} -c "import mine"'
    outcome = project.run(["bash", "-c", script], env={"PYTHONPATH": path})
    assert "ModuleNotFoundError" in outcome.incident["headline"]
    assert ("Stallwart set PYTHONPATH" in " ".join(outcome.incident["notes"])) == may_be_ours
