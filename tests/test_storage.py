import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwart.util.background import BackgroundCall
from stallwart.util.files import write_whole


def test_writers_with_one_pid_do_not_spoil_each_other(tmp_path):
    """The nodes of a job write the same --report, and their containers all have the same pids."""
    file, contents = tmp_path / "report.json", [bytes([number]) * (1000 + number) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda data: write_whole(file, data), contents))
    assert file.read_bytes() in contents
    assert os.listdir(tmp_path) == [file.name]


def test_the_longest_name_can_be_written(tmp_path):
    file = tmp_path / ("x" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    write_whole(file, b"whole", durably=True)
    assert file.read_bytes() == b"whole"


def test_a_background_call_that_works_is_waited_for_and_one_that_is_blocked_is_not():
    def work():
        end = time.monotonic() + 1
        while time.monotonic() < end:
            time.sleep(0.001)
        return "done"

    assert BackgroundCall(work).result_unless_stalled(0.5) == "done"
    with pytest.raises(TimeoutError, match=r"within 0\.1 s"):
        BackgroundCall((released := threading.Event()).wait).result_unless_stalled(0.1)
    released.set()
