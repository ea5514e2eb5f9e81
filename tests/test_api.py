"""The Python API of docs/api.md."""

import json
import re
import subprocess
import sys
from pathlib import Path

import msgspec

import stallwart as api
from stallwart import checkpoint

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
EVIDENCE = Path(__file__).with_name("stored") / "mismatched-collective.evidence.json"
ERROR = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def test_the_page_lists_exactly_what_is_public():
    listed = {
        name for cell in re.findall(r"^\| (`[^|]+) \|", PAGE, re.MULTILINE) for name in re.findall(r"`(\w+)", cell)
    }
    assert listed == {*api.__all__, *checkpoint.__all__}
    assert all(getattr(api, name) for name in api.__all__)


def test_the_pages_example_runs(tmp_path):
    (tmp_path / "slurm-123.out").write_text(ERROR)
    example = PAGE.split("```python\n")[1].partition("```")[0]
    done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "resource.gpu_memory" in done.stdout


def test_importing_the_package_loads_nothing_else():
    code = "import sys, stallwart; print([name for name in sys.modules if name.startswith(('stallwart.', 'msgspec'))])"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "['stallwart._compat']\n"
    )


def test_files_and_evidence_get_the_diagnosis_of_explain(stallwart):
    printed = json.loads(stallwart("explain", "--json", EVIDENCE).stdout)
    evidence = msgspec.json.decode(EVIDENCE.read_bytes(), type=api.Evidence)
    for diagnosis in (api.diagnose_files(EVIDENCE), api.diagnose_evidence(evidence)):
        assert json.loads(msgspec.json.encode(diagnosis)) == printed
