import dataclasses
import re
from pathlib import Path

import pytest

from stallwart.cli.configuration import configure
from stallwart.cli.options import OPTIONS
from stallwart.errors import UserError
from stallwart.settings import RunSettings

MANUAL = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text()


@pytest.fixture
def configured(tmp_path):
    def settings(toml, given=None, **variables):
        (tmp_path / "stallwart").mkdir(exist_ok=True)
        (tmp_path / "stallwart" / "config.toml").write_text(toml)
        environment = {f"STALLWART_{name}": value for name, value in variables.items()}
        return configure(given or {}, {"XDG_CONFIG_HOME": str(tmp_path), **environment})

    return settings


def test_every_setting_is_an_option_and_in_the_manual():
    assert {option.name for option in OPTIONS} == {field.name for field in dataclasses.fields(RunSettings)}
    assert [option.variable for option in OPTIONS if option.variable not in MANUAL] == []


def test_the_manuals_file_is_read(configured):
    settings = configured(re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert (settings.hang_timeout, settings.max_restarts, len(settings.notify)) == (600, 3, 2)


def test_a_flag_beats_a_variable_which_beats_the_file(configured):
    toml = 'hang-timeout = "2m"\nhard_timeout = 30\nrequeue = true\njob-dir = "~/a"\nnotify = "a://1"\nreport = "r"'
    settings = configured(toml, {"hang_timeout": 1.0}, HANG_TIMEOUT="2", HARD_TIMEOUT="1h", REQUEUE="no", REPORT="")
    assert settings == RunSettings(hang_timeout=1, hard_timeout=3600, job_dir=Path.home() / "a", notify=("a://1",))
    assert configured(toml, NOTIFY="b://1 c://2").notify == ("b://1", "c://2")
    assert configured(toml, {"notify": [""]}, NOTIFY="b://1").notify == ()


def test_the_file_can_be_named_or_switched_off(configured, tmp_path):
    (other := tmp_path / "other.toml").write_text("max-restarts = 2")
    assert configured("max-restarts = 1", CONFIG=str(other)).max_restarts == 2
    assert configured("max-restarts = 1", {"config": str(other)}, CONFIG="").max_restarts == 2
    assert configured("max-restarts = 1", CONFIG="") == RunSettings()
    assert configured("max-restarts = 1", BISECT="somewhere", WARN_ONLY="1") == RunSettings()


def test_a_standing_preference_yields_to_what_is_asked_for_now(configured):
    assert configured("max-restarts = 3\nworkarounds = true", {"warn_only": True}) == RunSettings(warn_only=True)
    assert configured("warn-only = true", MAX_RESTARTS="2") == RunSettings(max_restarts=2)


@pytest.mark.parametrize(
    ("toml", "variables", "reason"),
    [
        ("hang-timout = 3", {}, "config.toml: there is no option 'hang-timout'; did you mean hang-timeout"),
        ("[run]\nwarn-only = true", {}, "at the top of the file"),
        ("hang-timeout = true", {}, "hang-timeout: 'True' is not a time"),
        ("max-restarts = 1.5", {}, "not a whole number"),
        ("on-incident = ['a']", {}, "takes a string"),
        ('on-incident = "\\u0000"', {}, "null character"),
        ("notify = [1]", {}, "list of strings"),
        ("job-dir = 'a'\njob_dir = 'b'", {}, "set twice"),
        ("notify = slack://a", {}, "is not valid TOML.*line 1"),
        ("", {"WARN_ONLY": "maybe"}, "STALLWART_WARN_ONLY: 'maybe' is neither"),
        ("", {"CONFIG": "/no/such.toml"}, "cannot read the configuration /no/such.toml: No such"),
        ("", {"CONFIG": "/dev/zero"}, "too large"),
    ],
)
def test_a_mistake_is_named(configured, toml, variables, reason):
    with pytest.raises(UserError, match=reason):
        configured(toml, **variables)


def test_a_misspelt_variable_is_pointed_out_and_our_others_are_not(configured, capsys):
    configured("", HANG_TIMOUT="1", HOME="a", RULES="", ATTEMPT="1", PROBE="a", HELPER="1", RUN_ID="", INCIDENT_DIR="")
    assert (
        capsys.readouterr().err == "stallwart: STALLWART_HANG_TIMOUT is ignored; did you mean STALLWART_HANG_TIMEOUT?\n"
    )
