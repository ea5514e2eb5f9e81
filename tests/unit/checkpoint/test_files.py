"""The small files of a checkpoint."""

import os
import stat

import pytest

from stallwart.checkpoint.store import files


def test_a_record_follows_the_umask_and_leaves_no_draft(tmp_path):
    before = os.umask(0o022)
    try:
        files.write_record(record := tmp_path / "part-0.json", step=3)
    finally:
        os.umask(before)
    assert files.read_record(record)["step"] == 3
    assert (stat.S_IMODE(record.stat().st_mode), list(tmp_path.iterdir())) == (0o644, [record])


def test_a_draft_directory_that_was_cleared_away_is_not_made_again(tmp_path):
    with pytest.raises(FileNotFoundError):
        files.write_record(tmp_path / "gone" / "part-0.json")
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_leaves_no_draft(tmp_path):
    (taken := tmp_path / "part-0.json").mkdir()
    with pytest.raises(IsADirectoryError):
        files.write_record(taken)
    assert list(tmp_path.iterdir()) == [taken]
