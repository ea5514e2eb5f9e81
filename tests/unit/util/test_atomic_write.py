"""Files are written whole or not at all."""

import os
from concurrent.futures import ThreadPoolExecutor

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
