"""The election, on a real directory and with made-up times."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwart.util.election import Election, Heartbeat


def test_there_is_no_term_before_the_first_claim(tmp_path):
    election = Election(tmp_path / "absent", "{}.json")
    assert (election.latest_term(), election.read(1)) == (0, None)
    assert election.claim(1, b"first")
    assert (election.latest_term(), election.read(1)) == (1, b"first")


def test_of_many_claims_one_wins_and_its_state_stays(tmp_path):
    def claim(number):
        return Election(tmp_path, "{}.json").claim(1, b"%d" % number)

    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(claim, range(32)))
    assert won.count(True) == 1
    assert Election(tmp_path, "{}.json").read(1) == b"%d" % won.index(True)


def test_only_files_with_the_exact_name_are_terms(tmp_path):
    for name in ("term-9.json", "term-10.json", "term-99xjson", "term-99.json.tmp", "term-.json", "77"):
        (tmp_path / name).touch()
    assert Election(tmp_path, "term-{}.json").latest_term() == 10


@pytest.mark.parametrize(("kept_terms", "left"), [(1, ["4.json"]), (2, ["3.json", "4.json"])])
def test_the_winner_removes_old_terms(tmp_path, kept_terms, left):
    election = Election(tmp_path, "{}.json", kept_terms)
    assert all(election.claim(term, b"") for term in range(1, 5))
    assert sorted(os.listdir(tmp_path)) == left


def test_a_loser_removes_nothing(tmp_path):
    election = Election(tmp_path, "{}.json")
    election.publish(1, b"old")
    election.publish(2, b"new")
    assert not election.claim(2, b"late")
    assert (election.read(1), election.read(2)) == (b"old", b"new")


def test_others_see_what_is_published_and_removed(tmp_path):
    coordinator, other = Election(tmp_path, "{}.json"), Election(tmp_path, "{}.json")
    coordinator.claim(1, b"first")
    coordinator.publish(1, b"second")
    assert other.read(1) == b"second"
    coordinator.remove(1)
    assert other.latest_term() == 0


def test_a_leftover_is_never_live_and_stops_after_the_timeout(tmp_path):
    election = Election(tmp_path, "{}.json")
    assert not election.follow(5, beat=9, interval=1, elapsed=1000).has_stopped(5)  # time before we looked
    assert not election.follow(5, beat=9, interval=1, elapsed=5).has_stopped(5)
    heartbeat = election.follow(5, beat=9, interval=1, elapsed=0.1)
    assert (heartbeat.live, heartbeat.has_stopped(5)) == (False, True)


def test_a_new_term_is_timed_from_the_start(tmp_path):
    election = Election(tmp_path, "{}.json")
    election.follow(1, beat=3, interval=1, elapsed=0)
    assert election.follow(1, beat=3, interval=1, elapsed=60).has_stopped(5)
    assert not election.follow(2, beat=3, interval=1, elapsed=60).has_stopped(5)


def test_each_heartbeat_ends_the_silence():
    heartbeat = Heartbeat(beat=0, interval=1)
    for beat in range(1, 100):
        assert heartbeat.listen(beat, interval=1, elapsed=1)
        assert not heartbeat.listen(beat, interval=1, elapsed=1)
        assert (heartbeat.live, heartbeat.has_stopped(5)) == (True, False)


@pytest.mark.parametrize(
    ("interval", "longest_silence", "timeout"), [(1, 1, 5), (10, 1, 25), (1, 20, 40), (1, 900, 120)]
)
def test_a_slow_sender_or_file_system_gets_more_time(interval, longest_silence, timeout):
    heartbeat = Heartbeat(beat=0, interval=1)
    heartbeat.listen(1, interval, elapsed=longest_silence)
    heartbeat.listen(1, interval, elapsed=timeout)
    assert not heartbeat.has_stopped(5)
    heartbeat.listen(1, interval, elapsed=0.1)
    assert heartbeat.has_stopped(5)
