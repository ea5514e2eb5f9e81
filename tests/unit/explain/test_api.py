"""The Python API of docs/api.md, in this process."""

from pathlib import Path

import pytest

import stallwart as api

ERROR = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def test_text_is_never_taken_for_a_file_nor_a_file_for_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("log").write_text(ERROR)
    assert (api.diagnose_files("log").symptom, api.diagnose_text("log").symptom) == ("out_of_memory", "none")
    assert api.diagnose_text("log", hung=True).symptom == "hang"
    for files in ([], ["Xid 79"]):
        with pytest.raises(api.UserError):
            api.diagnose_files(*files)


def test_a_diagnosis_holds_no_secret():
    secret = "a1b2c3d4" * 5
    diagnosis = api.diagnose_text(f"RuntimeError: CUDA error: unknown error, with api_key={secret}")
    assert diagnosis.symptom == "cuda_fault"
    assert secret not in repr(diagnosis)
