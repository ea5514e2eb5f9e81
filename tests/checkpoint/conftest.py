import pytest


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "ckpt"


@pytest.fixture
def jobs(tmp_path):
    from tests.checkpoint.forked_jobs import Jobs

    jobs = Jobs(tmp_path)
    yield jobs
    jobs.clear()
    print(jobs.stderr[-6000:])  # shown when the test fails
