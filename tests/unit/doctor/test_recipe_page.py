from tests.recipes.page import first_invented, recipes


def test_output_that_was_never_printed_is_noticed():
    output = "Hang: no progress for 4.6 s\n  rank 1 (pid 7)\nFix: this"
    assert first_invented("Hang: no progress for 20 s ... rank 1 (pid 4101)", output) is None
    assert first_invented("Hang ... rank 2", output) == "rank 2"
    assert first_invented("Fix: ... Hang", output) == "Hang"
    assert [all(step.shown.strip() for step in steps) for steps in recipes().values()] == [True] * 5
