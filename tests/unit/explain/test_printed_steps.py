"""Restarts, the history, bisect and explain read the same steps from a job's output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.bisect.progress import PrintedProgress
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.evidence.bundle import Evidence
from stallwart.history.drafts import how_far
from stallwart.logs.scan import scan_bytes
from stallwart.logs.steps import last_position
from stallwart.policy.restart import Attempt, got_further
from stallwart.supervisor.restart import printed_position

FORMS = [
    "step {} loss 2.31",
    " [2026-01-01 10:00:00] iteration {:8d}/  500000 | consumed samples: 640 | lm loss: 2.3E+00",
    " 12%|##        | {}/500000 [00:31<03:47, 4.20it/s]",
    "iter {}: loss 2.3100, time 12.50ms",
    "{{'loss': 2.31, 'global_step': {}}}",
    "[Step={}] loss=2.31",
    "num_tokens 4096, steps: {}, loss 2.31",
]


def output(form, steps):
    return "".join(form.format(step) + ("\r" if "%|" in form else "\n") for step in steps).encode()


@given(st.sampled_from(FORMS), st.integers(4, 400_000))
def test_all_readers_agree(form, step):
    text = output(form, range(step - 3, step + 1)) + b"\nKilled\n"
    evidence = Evidence(logs=[scan_bytes("output", text, built_in_knowledge())])
    (printed := PrintedProgress()).feed(text)
    assert printed_position(text) == how_far(evidence, 0, None).printed == (0, step)
    assert printed.steps == (step if "%|" in form else 4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("second", "is_further"), [(8000, True), (5000, False)])
def test_a_restart_that_prints_a_later_step_has_got_further(form, second, is_further):
    positions = [printed_position(output(form, [step])) for step in (5000, second)]
    attempts = [Attempt(began_at=0, ended_at=1, status=1, printed_position=each) for each in positions]
    assert got_further(attempts) == is_further


@pytest.mark.parametrize(
    "line",
    [
        "Loading checkpoint shards:  50%|#####     | 2/4 [00:01<00:01, 1.9it/s]",
        "Map:  40%|####      | 400/1000 [00:01<00:01, 380.2 examples/s]",
        "Validation DataLoader 0:  50%|#####     | 900/1800 [00:01<00:01, 9.9it/s]",
        "max_steps=900 logging_steps=10 warmup_iters: 200",
        "    optimizer.step()",
        "slurmstepd: error: StepId=4711.0",
    ],
)
def test_other_work_and_settings_are_no_steps(line):
    assert last_position(["Epoch 2: step 70", line]) == (2, 70)
