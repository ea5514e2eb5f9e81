import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.util.hostlist import expand_hosts, host_list


@given(
    st.sets(
        st.builds("{}{:0{}}".format, st.sampled_from(["n", "r1-n"]), st.integers(0, 12), st.integers(1, 3))
        | st.just("n")
    )
)
def test_a_host_list_reads_back(hosts):
    assert sorted(expand_hosts(host_list(hosts))) == sorted(hosts)


@pytest.mark.parametrize(
    "text",
    ["", "a[", "a]", "a[]", "a[3-1]", "a[x]", "a[1,]", "a[[1]]", "a[٣]", "a[0-99999999999]", "a" + "[0-9]" * 5000],
    ids=lambda text: text[:20],
)
def test_a_malformed_or_endless_list_has_no_hosts(text):
    assert expand_hosts(text) == []


def test_hosts_are_expanded():
    assert expand_hosts("node[01-03,7],gpu[1-2]x[3-4] a[9-10]-ib") == [
        *("node01", "node02", "node03", "node7", "gpu1x3", "gpu1x4", "gpu2x3", "gpu2x4", "a9-ib", "a10-ib")
    ]
