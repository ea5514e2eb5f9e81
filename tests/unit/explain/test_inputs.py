import bz2
import gzip
import json
import lzma
import random

import pytest
import zstandard

from stallwart.errors import UserError
from stallwart.logs import decoding
from tests.explain.texts import OUT_OF_MEMORY, steps, traceback, verdict

LOG = steps(0, 5) + traceback(OUT_OF_MEMORY)
PLACE = "/srv/train.py:40 in train"


def prefixed(prefix):
    return "".join(prefix + line for line in LOG.splitlines(keepends=True))


@pytest.mark.parametrize(
    ("prefix", "rank", "host"),
    [
        ("[rank12]: ", 12, None),
        ("rank12: ", 12, None),
        ("[default3]:", 3, None),
        (" 7: ", 7, None),
        ("1: [default3]:[rank11]: ", 11, None),
        ("[1,5]<stderr>:", 5, None),
        ("[1,mpirank:5,algo-2]<stderr>:", 5, "algo-2"),
        ("[6] ", 6, None),
        ("gpu-node: [rank9]: ", 9, "gpu-node"),
        ("10.0.0.4: ", None, "10.0.0.4"),
        ("\x1b[36m(RayTrainWorker pid=77, ip=10.0.0.2)\x1b[0m ", None, "10.0.0.2"),
        ("(VllmWorker rank=2 pid=77) ERROR 05-01 12:00:00 [executor.py:12] ", 2, None),
        ("trainer-1  | ", None, None),
        ("2025-01-10T15:27:25.123456789Z stderr F ", None, None),
        ("[pod/job-worker-0/pytorch] ", None, "job-worker-0"),
        ("Jan 10 15:27:25 box python[41]: ", None, "box"),
        ("> > ", None, None),
        ("an unknown launcher says | ", None, None),
    ],
)
def test_prefixes(explain, prefix, rank, host):
    diagnosis = explain(prefixed(prefix).encode())
    assert verdict(diagnosis) == ("out_of_memory", "resource.gpu_memory", rank)
    assert (diagnosis.culprit.host, diagnosis.culprit.location) == (host, PLACE)


VARIANTS = {
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "cr": LOG.replace("\n", "\r").encode(),
    "bom": LOG.encode("utf-8-sig"),
    "utf-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a mark": LOG.encode("utf-16-be"),
    "utf-32": LOG.encode("utf-32"),
    "invalid bytes": LOG.encode().replace(b"loss", b"\xff\xfeloss"),
    "a hole of NULs": b"\0" * 100_000 + LOG.encode(),
    "no final newline": LOG.rstrip().encode(),
    "colours": LOG.replace("out of", "\x1b[1;31mout\x1b[0m of").encode(),
    "no-break spaces": LOG.replace(" ", "\xa0").encode(),
    "bars": LOG.replace(
        "Traceback", "\r 1%| | 1/90 [00:01<00:20, 3it/s]\r 2%| | 2/90 [00:02<00:20, 3it/s]Traceback"
    ).encode(),
    "docker json": "".join(json.dumps({"log": line}) + "\n" for line in LOG.splitlines(True)).encode(),
    "gzip": gzip.compress(LOG.encode()),
    "gzip of utf-16": gzip.compress(LOG.encode("utf-16")),
    "zstd in two frames": zstandard.compress(LOG[:90].encode()) + zstandard.compress(LOG[90:].encode()),
    "xz": lzma.compress(LOG.encode()),
    "bzip2": bz2.compress(LOG.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_log_saved_in_another_way_gives_the_same_diagnosis(explain, name):
    assert explain(VARIANTS[name]) == explain(LOG)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("line", ["正在加载训练数据集 请稍候 1", "Загрузка обучающих данных"])
def test_a_log_in_another_alphabet_is_not_binary(explain, encoding, line):
    assert explain((f"{line}\r\n" * 500 + LOG).encode(encoding)).symptom == "out_of_memory"


def test_text_pasted_from_an_issue(explain):
    unindented = "".join(line.lstrip() for line in LOG.splitlines(keepends=True))
    for paste in (f"It fails:\n```python\n{LOG}```\nAny idea?\n", unindented, prefixed("    ")):
        diagnosis = explain(paste.encode())
        assert (diagnosis.symptom, diagnosis.culprit.location) == ("out_of_memory", PLACE)


def test_a_notebooks_outputs_are_read_but_not_its_code(explain):
    frames = [
        "\x1b[0;31mKeyError\x1b[0m       Traceback (most recent call last)",
        "Cell \x1b[0;32mIn[3], line 2\x1b[0m\n----> 2 fit()",
        "File \x1b[0;32m~/lab/fit.py:12\x1b[0m, in \x1b[0;36mfit\x1b[0;34m()\x1b[0m\n---> 12 batch['label']",
        "\x1b[0;31mKeyError\x1b[0m: 'label'",
    ]
    cells = [{"source": ["print('CUDA out of memory')"]}, {"source": [], "outputs": [{"traceback": frames}]}]
    diagnosis = explain({"lab.ipynb": json.dumps({"cells": cells, "nbformat": 4}, indent=1).encode()})
    assert (diagnosis.headline, diagnosis.culprit.location) == (
        "Exception: KeyError: 'label'",
        "~/lab/fit.py:12 in fit",
    )


def test_a_rich_traceback(explain):
    log = """\
        ╭──────────── Traceback (most recent call last) ────────────╮
        │ /srv/train.py:40 in train                                 │
        │ ❱ 40 │   raise Stop("CUDA out of memory" in text)         │
        ╰───────────────────────────────────────────────────────────╯
        Stop: no more data
    """
    diagnosis = explain(log)
    assert (diagnosis.headline, diagnosis.culprit.location) == ("Exception: Stop: no more data", PLACE)


def test_an_error_in_the_middle_of_an_endless_line_is_found(explain):
    diagnosis = explain(b"x" * 3_000_000 + OUT_OF_MEMORY.encode() + b"y" * 3_000_000)
    assert diagnosis.symptom == "out_of_memory"
    assert len(diagnosis.causes[0].evidence[0].text) < 1000


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_a_packed_log_that_is_cut_short_is_read_as_far_as_it_goes(explain, pack):
    packed = pack((traceback(OUT_OF_MEMORY) + random.Random(0).randbytes(400_000).hex()).encode())
    diagnosis = explain(packed[:-500])
    assert diagnosis.symptom == "out_of_memory"
    assert "cut short" in diagnosis.notes[-1]


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_unpacking_stops_at_the_limit(explain, monkeypatch, pack):
    monkeypatch.setattr(decoding, "LEAST_UNPACKED", 2 << 20)
    diagnosis = explain(pack((b"." * 99 + b"\n") * 300_000 + OUT_OF_MEMORY.encode()))
    assert diagnosis.symptom == "none"
    assert "was read only up to" in diagnosis.notes[-1]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "job.log is empty"),
        (b" \n\n", "job.log is empty"),
        (b"\x7fELF" + bytes(range(256)) * 9, "job.log is binary"),
        (b"\x98\0" + random.Random(0).randbytes(5000), "job.log is binary"),  # it begins as UTF-16 does
        (b"H" + bytes(7) + random.Random(0).randbytes(5000), "job.log is binary"),  # as TensorBoard's files do
        (b"PK\3\4....", "archive"),
        (b"\x1f\x8b broken", "damaged"),
        (b'{"schema": 9, "hung": false, "logs": []}', "evidence of format 9"),
        (b'{"schema": 1, "hung": false, "logs": 3}', "damaged evidence"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)} bytes",
)
def test_an_input_that_cannot_be_used_is_named(explain, content, complaint):
    with pytest.raises(UserError, match=complaint):
        explain(content)
