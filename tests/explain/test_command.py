"""`stallwart explain` as a real process."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stallwart.diagnose.knowledge import built_in_knowledge, load_knowledge
from tests.explain.texts import OUT_OF_MEMORY, steps, traceback

DOCS = Path(__file__).parents[2] / "docs"
LOG = steps(0, 5) + traceback(OUT_OF_MEMORY)


def test_a_directory_skips_what_is_no_log_with_a_note(tmp_path, stallwart):
    (tmp_path / "attempt_0" / "3").mkdir(parents=True)
    (tmp_path / "attempt_0" / "3" / "stderr.log").write_text(LOG)
    (tmp_path / "weights.bin").write_bytes(random.Random(0).randbytes(5000))
    (tmp_path / "train.py").write_text('raise OSError("No space left on device")')
    (tmp_path / "empty.log").touch()
    (tmp_path / "gone.log").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    diagnosis = json.loads(stallwart("explain", "--json", tmp_path).stdout)
    assert (diagnosis["symptom"], diagnosis["culprit"]["rank"]) == ("out_of_memory", 3)
    notes = " ".join(diagnosis["notes"])
    for words in (
        "weights.bin is binary",
        "train.py is code",
        "empty.log is empty",
        "gone.log cannot be read",
        "pipe is not",
    ):
        assert words in notes


@pytest.mark.parametrize("name", ["slurm-1.out", "my logs/run 1.log", "logs", "Killed.log"])
def test_a_missing_file_is_not_taken_for_a_question(stallwart, tmp_path, name):
    result = stallwart("explain", name, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (2, f"stallwart: {name}: no such file or directory\n")


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        (["Xid 79"], "hardware.gpu_lost"),
        (["xid", "48"], "hardware.gpu_memory"),
        (["Xid 45"], "cleaned up"),
        (["CUBLAS_STATUS_ALLOC_FAILED"], "resource.gpu_memory"),
        (["it does not work"], "no rule knows that text"),
    ],
)
def test_a_question(stallwart, words, answer):
    result = stallwart("explain", *words)
    assert (result.returncode, answer in " ".join(result.stdout.split())) == (0, True)


def test_standard_input_without_an_error_points_to_the_flag(stallwart):
    assert "--hung" in stallwart("explain", input=steps(0, 5)).stdout
    assert json.loads(stallwart("explain", "--json", "--hung", "-", input=steps(0, 5)).stdout)["symptom"] == "hang"


def test_a_logs_text_stays_text_in_the_terminal(stallwart):
    output = stallwart("explain", "-", input=traceback("ValueError: [bold]x[/] \x1b]0;title\x07 \x1bc \x9b2J")).stdout
    assert "[bold]x[/]" in output
    assert not set(output) & {"\x1b", "\x07", "\x9b"}


def test_it_works_without_hyperscan_and_the_modules_that_only_unix_has(tmp_path):
    (tmp_path / "job.log").write_text(steps(0, 60_000) + LOG + "Linux box 5.10.43.3-microsoft-standard-WSL2 #1 SMP\n")
    absent = ["hyperscan", "fcntl", "pwd", "grp", "resource", "termios", "pty", "psutil", "pynvml", "torch"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from stallwart.cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "explain", tmp_path], capture_output=True, text=True, check=True
    )
    assert "job.log:60013" in "".join(result.stdout.split())


def test_a_users_rule_adds_a_cause(tmp_path, stallwart, monkeypatch):
    examples = re.findall(r"```toml\n(.*?)```", (DOCS / "rules.md").read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "site.toml").write_text("".join(examples))
    log = "step 1 loss 2.0\nblobfs: lease on /data/shard-7 expired after 300 s\n"
    assert "No failure" in stallwart("explain", "-", input=log).stdout
    assert "site.blobfs" in stallwart("explain", "--rules", tmp_path / "site.toml", "-", input=log).stdout
    monkeypatch.setenv("STALLWART_RULES", str(tmp_path / "site.toml"))
    assert "site.blobfs" in load_knowledge().causes
    assert load_knowledge().mistakes[0].id == "site.cache_lock"
    assert "site.blobfs" not in built_in_knowledge().causes
