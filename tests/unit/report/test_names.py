import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.privacy.names import Anonymiser


def anonymised(text, **fields):
    return Anonymiser([("output", text), *fields.items()]).text(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/jo.doe/a.py /scratch/jo.doe/b jo.doe_run", "/home/user-1/a.py /scratch/user-1/b user-1_run"),
        (r"C:\Users\Ann\x /mnt/c/Users/ann/y", r"C:\Users\user-1\x /mnt/c/Users/user-1/y"),
        ("dgx7:12:34 [0] NCCL INFO dgx7-ib dgx70", "host-1:12:34 [0] NCCL INFO host-1-ib dgx70"),
        ("  host      : dgx7.hpc.uni.edu\nDGX7 is down", "  host      : host-1\nhost-1 is down"),
        ("SLURM_NODELIST=n[08-10,12] n09", "SLURM_NODELIST=host-[1-4] host-2"),
        ("ann@fermi:~$ mail bo@uni.edu", "user-1@host-1:~$ mail mail1@example.invalid"),
        ("tcp://fermi:29500 https://pytorch.org/docs", "tcp://host-1:29500 https://pytorch.org/docs"),
        (
            "Connect to 10.1.2.7<80>, 10.1.2.9 10.1.3.7 10.1.2.7",
            "Connect to 198.18.0.1<80>, 198.18.0.2 198.18.1.1 198.18.0.1",
        ),
        ("[fd12:3456::7]:80 fe80::a:1%ib0 0c:42:a1:00:11:22", "[2001:db8::0:1]:80 fe80::0:2%ib0 02:00:00:00:00:03"),
    ],
)
def test_each_name_and_address_has_one_alias(text, expected):
    assert anonymised(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "127.0.0.1 localhost [::1] 0.0.0.0 docker0:172.17.0.1",
        "nvidia-cudnn-cu12==9.1.0.70 libcublas.so.12.1.3.1 5.15.90.1-microsoft-standard-WSL2, kernel 5.10.43.3",
        "0000:3b:00.0 [10de:2184] at 12:30:45 c10::detail abc::def [pair.cc:537] [train.py:12345] x[1]",
        "torch.distributed.launch threading.local Unknown host: Connection refused /home/anaconda3/lib",
    ],
)
def test_what_names_nobody_stays(text):
    assert anonymised(text) == text


def test_a_name_that_is_also_a_word_is_replaced_only_as_a_name():
    text = "Root Cause: the gpu of torch/train.py failed on gpu. gpu:1:2 [0] /root/.cache /home/train/x"
    expected = "Root Cause: the gpu of torch/train.py failed on host-1. host-1:1:2 [0] /user-1/.cache /home/user-2/x"
    assert anonymised(text, host="gpu", user="root") == expected


@given(st.lists(st.from_regex(r"(host-|dgx|a-b\.c)[1-9][0-9]?", fullmatch=True), unique=True, min_size=1, max_size=12))
def test_different_hosts_stay_different(hosts):
    aliases = Anonymiser(("host", host) for host in hosts).text(" ".join(hosts)).split()
    assert len(set(aliases)) == len(hosts)
    assert not set(aliases) & set(hosts)
    assert all(re.fullmatch(r"host-\d+", alias) for alias in aliases)
