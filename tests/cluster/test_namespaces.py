"""Real torchrun jobs on several hosts, which are network namespaces."""

import signal
import sys

from tests.cluster.crew import JOB


def test_a_slow_rank_is_left_alone_and_a_hung_one_is_named_by_every_node(crew_on, stallwart):
    crew = crew_on(2)
    crew.torchrun("compute", "deadlock", options="--hang-timeout 6", env={"PAUSE": "12"})
    outcomes = crew.finish()
    assert crew.agreed(outcomes) == ("hang", "code.deadlock", 1, "deadlock", "node1")
    assert [outcome.status for outcome in outcomes] == [124, 124]
    assert "for rank 1 on node1, which is computing" in crew.output()
    assert "--- stallwart" in crew.output(1)
    assert "printed on node1" in crew.output(0)
    assert outcomes[0].party("waiting")[0]["place"] == "node0"
    assert not (crew.folder / "exclude").exists()
    again = stallwart("explain", crew.folder / "incident-1" / "evidence.json").stdout
    assert "node0" in again
    assert "code.deadlock" in again


def test_a_killed_leader_is_named_and_listed_for_exclusion(crew_on):
    crew = crew_on(2)
    crew.torchrun("until_told", options="--max-restarts 2")
    crew.wait_to_train()
    crew.signal_node(dead := crew.coordinator())
    outcomes = crew.finish(1 - dead)
    assert crew.agreed(outcomes) == ("comm_error", "platform.node_lost", dead, "", f"node{dead}")
    assert (crew.folder / "exclude").read_text() == f"node{dead}\n"
    assert outcomes[0].report["hosts_at_fault"] == [f"node{dead}"]
    assert outcomes[0].report["gave_up"] == f"node{dead} is lost"


def test_a_node_that_the_network_has_cut_off_is_named(crew_on):
    crew = crew_on(2)
    crew.torchrun("until_told", options="--hang-timeout 6")
    crew.wait_for("training0", "training1")
    crew.hosts.unplug(1)
    outcomes = crew.finish()
    assert crew.agreed(outcomes) == ("hang", "network.fabric", 1, "", "node1")
    assert [outcome.status for outcome in outcomes] == [124, 124]
    assert "eth0 went down" in crew.output()


def test_a_frozen_node_is_named_and_learns_of_it_when_it_thaws(crew_on):
    crew = crew_on(2)
    crew.tasks(2, [sys.executable, JOB, "until_told"], "--hang-timeout 6")
    crew.wait_to_train()
    crew.signal_node(frozen := 1 - crew.coordinator(), signal.SIGSTOP)
    outcomes = crew.finish(1 - frozen)
    crew.signal_node(frozen, signal.SIGCONT)
    outcomes += crew.finish(frozen)
    assert crew.agreed(outcomes) == ("hang", "platform.node_lost", frozen, "", f"node{frozen}")
