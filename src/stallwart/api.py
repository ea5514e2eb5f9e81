"""The functions of the Python API. See docs/api.md."""

import os
from collections.abc import Iterable
from pathlib import Path

from stallwart.diagnose.engine import diagnose
from stallwart.diagnose.knowledge import Knowledge, load_knowledge
from stallwart.diagnosis import Diagnosis
from stallwart.errors import UserError
from stallwart.evidence.bundle import Evidence
from stallwart.inputs import collect
from stallwart.logs.scan import scan_bytes
from stallwart.privacy import gate

File = str | os.PathLike[str]


def diagnose_files(*files: File, hung: bool = False, rules: Iterable[File] = ()) -> Diagnosis:
    """Diagnose logs, dumps, archives, saved evidence or directories of them, as `stallwart explain` does.

    `hung` says that the job stopped making progress without an error. Raises UserError for what cannot be read.
    """
    names = [os.fspath(file) for file in files]
    if missing := [name for name in names if not os.path.exists(name)]:
        raise UserError(f"{missing[0]}: no such file or directory")
    if not names:
        raise UserError("name at least one file or directory")
    knowledge = _knowledge(rules)
    paths = [os.path.join(".", name) if name == "-" else name for name in names]  # never standard input
    evidence, notes = collect(paths, knowledge, hung=hung)
    return _diagnose(evidence, knowledge, notes)


def diagnose_text(text: str, *, hung: bool = False, rules: Iterable[File] = ()) -> Diagnosis:
    """Diagnose a job's output, or the text of one error."""
    knowledge = _knowledge(rules)
    log = scan_bytes("text", text.encode(errors="replace"), knowledge)
    return _diagnose(Evidence(logs=[log], hung=hung), knowledge, [])


def diagnose_evidence(evidence: Evidence, *, rules: Iterable[File] = ()) -> Diagnosis:
    """Diagnose what has been collected already, such as an incident's `evidence.json`."""
    return _diagnose(evidence, _knowledge(rules), [])


def _knowledge(rules: Iterable[File]) -> Knowledge:
    return load_knowledge([Path(file) for file in rules])


def _diagnose(evidence: Evidence, knowledge: Knowledge, notes: list[str]) -> Diagnosis:
    gate.learn_from(evidence.logs)  # a headline is shortened, and a citation leaves out the lines around it
    diagnosis = diagnose(evidence, knowledge)
    diagnosis.notes += notes
    return gate.clean(diagnosis)
