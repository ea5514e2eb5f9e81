"""Makes reports and reads them back, for both tiers of tests."""

import io
import tarfile
import zipfile

from stallwart.diagnose.engine import diagnose
from stallwart.diagnose.knowledge import load_knowledge
from stallwart.history import store
from stallwart.history.records import RunRecord
from stallwart.inputs import collect
from stallwart.report.writing import make_report
from tests.report.invented import BEGAN_AT


def report(run, name="a.md", keep_names=False):
    data, _ = make_report(run and str(run), name, keep_names=keep_names)
    return data.decode() if name.endswith((".md", ".html")) else data


def explained(path):
    return diagnose(collect([str(path)], load_knowledge(), hung=False)[0])


def members(archive):
    if archive.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
            return {name: zipped.read(name).decode() for name in zipped.namelist()}
    with tarfile.open(fileobj=io.BytesIO(archive)) as packed:
        return {each.name: packed.extractfile(each).read().decode() for each in packed}


def record(name, kind, **fields):
    store.save(RunRecord(**{"id": name, "kind": kind, "began_at": BEGAN_AT, "host": "vm", **fields}))
