import contextlib

import pytest

from tests.cluster.crew import Crew
from tests.cluster.namespaces import Hosts
from tests.support.supervised import Bench


@pytest.fixture
def crew(tmp_path):
    crew = Crew(Bench(tmp_path))
    yield crew
    crew.bench.clear()
    for index in crew.supervisors:
        print(f"=== node {index}\n{crew.output(index)[-5000:]}")  # shown when the test fails


@pytest.fixture
def crew_on(crew):
    """Return a function that gives the crew so many hosts."""
    with contextlib.ExitStack() as stack:

        def make(count):
            crew.hosts = stack.enter_context(contextlib.closing(Hosts(count)))
            return crew

        yield make
