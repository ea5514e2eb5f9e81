import json
import re
import shutil
import tarfile

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from stallwart.diagnose.engine import diagnose
from stallwart.diagnosis import RunReport, Workaround
from stallwart.evidence.machine import Gpu, GpuPair, NcclFile, PciDevice
from stallwart.findings import Finding
from stallwart.privacy.structures import map_text
from stallwart.report import markdown
from stallwart.report.writing import make_report
from tests.report.invented import STORED, large_job, save_incident, stored_evidence
from tests.report.reports import explained, record, report

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def verdict(diagnosis):
    causes = [(cause.id, cause.confidence) for cause in diagnosis.causes]
    return diagnosis.symptom, causes, diagnosis.culprit and diagnosis.culprit.rank


def test_the_markdown_has_what_maintainers_ask_for(tmp_path):
    evidence = stored_evidence("device-assert")
    machine = evidence.machine
    machine.nccl_files = [NcclFile(path="/etc/nccl.conf", role="system", lines=[(3, "NCCL_SHM_DISABLE=1")])]
    machine.gpus.append(Gpu(index=1, name="RTX 3090", pci_address="0000:02:00.0"))
    machine.pairs = [GpuPair(first=0, second=1, claims_p2p=True)]
    machine.pci = [PciDevice(address=gpu.pci_address, role="gpu", bridges=["0000:00:01.0"]) for gpu in machine.gpus]
    output = "vm:1:2 [0] NCCL INFO Ring 00 : 0 -> 1 [send] via NET/Socket/0\n" + "step\n" * 500
    incident = save_incident(tmp_path / "incident-1", evidence, output)
    tried = Workaround(cause="platform.p2p", change={"NCCL_P2P_DISABLE": "1"}, cost="Slower.", helped=False)
    outcome = RunReport(exit_status=1, attempts=2, incidents=[incident], workarounds=[tried])
    command, folders = ["python", "train.py"], [str(tmp_path / "incident-1")]
    record("run", "run", command=command, outcome="failed", report=outcome, incident_folders=folders)
    record("stress", "stress", summary="No fault", findings=[Finding(check="host-memory", status="ok", summary="")])
    switch = {"change": "CUDA_LAUNCH_BLOCKING=1", "reason": "no help", "passed": 0, "trials": 2}
    record("bisect", "bisect", command=command, summary="Nothing helped", bisection={"switches": [switch]})
    record("other-program", "bisect", command=["python", "other.py"], summary="Unrelated")
    record("other-host", "stress", host="elsewhere", summary="Unrelated")

    text = report(None)
    expected = [
        "## GPU fault in rank 1", "**Confirmed:**", "**Fix:**", "### First error", "line 67, in index_out_of_range",
        "### Stacks", "train.py:141 in main", "`NCCL_P2P_DISABLE=1` | Did not help", "host-memory ok", "Nothing helped",
        "`CUDA_LAUNCH_BLOCKING=1` | 0 of 2", "| PyTorch | 2.11.0+cu130 |", "| cuBLAS | 13.1.0.3 |", "580.178.04",
        "| `NCCL_SHM_DISABLE=1` | /etc/nccl.conf:3 |", "via NET/Socket/0", "H100 80GB", "0   -        switch*",
        "### Kernel lines\n\nAt the time of the incident", "<summary><b>End of the output",
    ]  # fmt: skip
    assert [each for each in expected if each not in text] == []
    assert "Unrelated" not in text
    assert report("1") == report(tmp_path) == report(tmp_path / "incident-1") == text

    shutil.rmtree(tmp_path / "incident-1")
    assert all(words in report(None) for words in ("code.device_assert", "no longer kept"))


@pytest.mark.parametrize(
    ("name", "host", "ending"),
    [
        ("device-assert", "gpu", ".zip"),
        ("mismatched-collective", "main", ".tar.gz"),
        ("gpu-does-not-answer", "dgx7.uni.edu", ".tgz"),
        ("flipped-bit", "compute", ".zip"),
    ],
)
def test_the_archive_gives_the_same_diagnosis_packed_and_unpacked(tmp_path, name, host, ending):
    evidence = map_text(stored_evidence(name), lambda text: host if text == "vm" else text)
    save_incident(tmp_path / "job" / "incident-1", stored_evidence("device-assert"), "Xid 79", detected_at=1.0)
    incident = save_incident(tmp_path / "job" / "incident-2", evidence)
    (archive := tmp_path / f"a{ending}").write_bytes(report(tmp_path / "job", archive.name))
    has_filter = ending != ".zip" and hasattr(tarfile, "data_filter")
    shutil.unpack_archive(archive, tmp_path / "unpacked", **({"filter": "data"} if has_filter else {}))
    assert verdict(explained(archive)) == verdict(explained(tmp_path / "unpacked")) == verdict(incident)
    assert explained(archive).culprit is None or explained(archive).culprit.host != host


def test_a_job_of_many_hosts_is_merged_and_damage_costs_only_its_part(tmp_path):
    large_job(tmp_path, hosts=3, samples=4)
    assert verdict(explained(tmp_path))[0] == "hang"
    (tmp_path / "timelines" / "run0.json").write_text("{")
    (tmp_path / "incident-3" / "evidence.json").write_text('{"schema":2,"hung":false,"logs":[]}')
    data, warnings = make_report(str(tmp_path), "a.md", keep_names=False)
    assert "| 8-15 | 8 x NVIDIA H100" in data.decode()
    assert "the last of 3" in data.decode()
    assert "dgx-" not in data.decode()
    for reason in ("evidence of format 2", "run0.json is a damaged timeline", "stands for dgx-002"):
        assert any(reason in warning for warning in warnings)


def test_of_a_copied_directory_that_served_two_runs_one_is_reported(tmp_path):
    timeline = json.loads((STORED / "timeline-1.json").read_bytes())
    for number, name in enumerate(("device-assert", "mismatched-collective"), 1):
        (tmp_path / f"run-{number}" / "timelines").mkdir(parents=True)
        own = {**timeline, "began_at": 1000 * number, "host": f"node{number}"}
        (tmp_path / f"run-{number}" / "timelines" / "a.json").write_text(json.dumps(own))
        save_incident(tmp_path / f"incident-{number}", stored_evidence(name), detected_at=1000 * number + 9)
    latest, earlier = (report(tmp_path / name, keep_names=True) for name in ("", "incident-1"))
    assert (latest[:7], "node2" in latest, "All incidents" in latest) == ("## Hang", True, False)
    assert (earlier[:12], "node1" in earlier) == ("## GPU fault", True)
    assert report(tmp_path / "run-1", keep_names=True) == earlier


MARKUP = [
    "<img src=x>", "</details>", "[a](b)", "![a](b)", "**a**", "_a_", "~~a~~", "`", "``", "```", "|", "\\", "\n", " ",
    "# ", "- ", "1. ", "> ", "@team", "#12", "&lt;", "https://a.b", "---", "a", "(", ")", "\x1b[2J", ":tada:",
]  # fmt: skip


@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=8).map("".join))
def test_any_text_is_plain_in_prose(text):
    tokens = PARSER.parse(markdown.prose(text))
    assert [token.type for token in tokens] in ([], ["paragraph_open", "inline", "paragraph_close"])
    children = tokens[1].children if tokens else []
    assert {child.type for child in children} <= {"text", "code_inline"}
    assert not any(re.search(r"[@#<]|://|:tada:", child.content) for child in children if child.type == "text")


def test_the_jobs_text_changes_nothing_of_the_markdowns_structure(tmp_path):
    def structure(name, suffix):
        evidence = stored_evidence("device-assert")
        incident = msgspec.structs.asdict(map_text(diagnose(evidence), lambda text: text + suffix))
        for error in (error for process in evidence.job.look.processes for error in process.errors):
            error.chain[0].message += suffix
        save_incident(tmp_path / name / "incident-1", evidence, f"a{suffix}", **incident)
        tokens = PARSER.parse(report(tmp_path / name))
        inline = [child.type for token in tokens for child in token.children or []]
        return [token.type for token in tokens], [kind for kind in inline if kind not in ("text", "code_inline")]

    assert structure("hostile", " \n```\n" + " ".join(MARKUP)) == structure("plain", "")
