"""What the gate does when its search fails, and who can read the files."""

import hashlib
import stat

import msgspec

from stallwart.diagnosis import Incident, RunReport
from stallwart.privacy import gate
from stallwart.privacy.secrets import Scrubber
from stallwart.terminal.console import to_json
from stallwart.terminal.stderr import say
from stallwart.util.files import write_whole

ARGUMENT = hashlib.sha1(b"two").hexdigest()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_if_the_search_fails_the_text_is_withheld_and_the_rest_gets_out(monkeypatch, capsys):
    monkeypatch.setattr(Scrubber, "learn", lambda *_: 1 / 0)
    say(f"token={ARGUMENT}")
    assert capsys.readouterr().err == f"stallwart: {gate.WITHHELD}\n"
    report = RunReport(exit_status=3, incidents=[Incident(symptom="hang", headline=ARGUMENT, detected_at=0)])
    read = msgspec.json.decode(to_json(report), type=RunReport)
    assert (read.exit_status, read.incidents[0].symptom, read.incidents[0].headline) == (3, "hang", gate.WITHHELD)


def test_a_file_that_is_replaced_keeps_its_permissions(tmp_path):
    write_whole(file := tmp_path / "report.json", b"1")
    assert mode(file) == 0o600
    file.chmod(0o664)
    write_whole(file, b"2")
    assert (mode(file), file.read_bytes()) == (0o664, b"2")
