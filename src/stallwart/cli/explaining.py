"""Carries out `explain`."""

import gc
import sys
from pathlib import Path

from stallwart.errors import UserError
from stallwart.privacy import gate

_POINT_TO_HUNG = "If the job stopped making progress without an error, run this again with --hung."


def explain(inputs: list[str], rules: list[Path], *, hung: bool, as_json: bool) -> None:
    gc.disable()  # what is loaded now stays to the end, and searching it for garbage takes a fifth of a short call
    from stallwart.diagnose.engine import diagnose
    from stallwart.diagnose.knowledge import load_knowledge
    from stallwart.logs.collect import collect
    from stallwart.terminal.console import make_console, print_json

    if not inputs and (sys.stdin is None or sys.stdin.isatty()):
        raise UserError('name a log, a folder or an error, as in: stallwart explain slurm-123.out, or "Xid 79"')
    knowledge = load_knowledge(rules)
    gc.freeze()
    gc.enable()
    evidence, notes = collect(inputs or ["-"], knowledge, hung=hung)
    gate.learn_from(evidence.logs)  # a headline is shortened, and a citation leaves out the lines around it
    diagnosis = diagnose(evidence, knowledge)
    diagnosis.notes += notes
    if diagnosis.symptom == "none" and evidence.job is None and evidence.logs:
        diagnosis.notes.append(_POINT_TO_HUNG)
    if as_json:
        print_json(diagnosis)
    else:
        from stallwart.terminal.diagnosis import show_diagnosis

        show_diagnosis(make_console(), diagnosis)
