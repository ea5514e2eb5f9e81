import pytest

from stallwart.bisect.plan import users_switches
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.errors import UserError
from stallwart.evidence.machine import Gpu, Interface, blank_machine


def own(*texts, file=None):
    return users_switches(list(texts), file, built_in_knowledge(), {"ALREADY": "1"})


def changes(plan):
    return {switch.name: switch.change for switch in plan.arrange([]) if not switch.skipped}


def test_every_switch_of_the_environment_is_tried_without_a_gpu(plan_for):
    expected = {"NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1", "NCCL_IB_DISABLE=1", "CUDA_LAUNCH_BLOCKING=1"}
    assert set(changes(plan_for()).values()) > expected


def test_every_switch_names_causes_that_exist(plan_for):
    plan = plan_for(environment={"CUDA_VISIBLE_DEVICES": "0,1,2", "NCCL_ALGO": "Tree"})
    assert {cause for switch in plan.switches.values() for cause in switch.causes} <= built_in_knowledge().causes.keys()
    assert {name for switch in plan.switches.values() for name in switch.covers} <= plan.switches.keys()


def test_what_the_user_has_set_is_no_test_but_taking_it_away_is(plan_for):
    planned = changes(plan_for(environment={"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "0", "NCCL_DEBUG": "INFO"}))
    assert "no-p2p" not in planned
    assert planned["no-shm"] == "NCCL_SHM_DISABLE=1"
    assert planned["nccl-variables"] == "unset NCCL_P2P_DISABLE unset NCCL_SHM_DISABLE"


def test_interfaces_and_gpus_come_from_the_machine_and_stay_within_those_given(plan_for):
    machine = blank_machine("root")
    machine.interfaces = [Interface(name=name, usable=name != "eth1") for name in ("docker0", "eth0", "eth1")]
    machine.gpus = [Gpu(index=0, name="A", uuid="GPU-a"), Gpu(index=1, name="B", uuid="GPU-b")]
    assert list(changes(plan_for(machine, only=["interface-*"]))) == ["interface-lo", "interface-eth0"]
    assert changes(plan_for(machine))["only-gpu-1"] == "CUDA_VISIBLE_DEVICES=GPU-b"
    for visible in ("", "1", "1,-1,0"):
        assert not [name for name in changes(plan_for(machine, {"CUDA_VISIBLE_DEVICES": visible})) if "gpu" in name]


def test_the_users_switches_come_first_and_show_no_secret(plan_for, tmp_path):
    file = tmp_path / "switches.toml"
    file.write_text('[[switch]]\nname = "one-thread"\nvariables = { OMP_NUM_THREADS = 1 }\nunset = ["LD_PRELOAD"]')
    texts = ("A='b c' --no-amp", "ALREADY=1", "HF_TOKEN=hunter2hunter2", "NCCL_IB_DISABLE=1")
    assert list(changes(plan_for(own=own(*texts, file=file))).items())[:5] == [
        ("own-1", "A='b c' --no-amp"),
        ("own-3", "HF_TOKEN=***"),
        ("no-infiniband", "NCCL_IB_DISABLE=1"),
        ("one-thread", "OMP_NUM_THREADS=1 unset LD_PRELOAD"),
        ("no-p2p", "NCCL_P2P_DISABLE=1"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("schema = 2", "schema 2 is unknown"),
        ("[[switch]", "not a valid file"),
        ('[[switch]]\nname = "a"\nvariable = {}', "unknown field `variable`"),
        ('[[switch]]\nname = "a"', "changes nothing"),
        ('[[switch]]\nname = "a b"\nunset = ["A"]', "a name has only"),
        ('[[switch]]\nname = "a"\nunset = ["A=B"]', "not a variable"),
        ('[[switch]]\nname = "a"\nunset = ["A"]\ncause = "luck"', "no cause 'luck'"),
        ('[[switch]]\nname = "no-p2p"\nunset = ["A"]', "two switches are named no-p2p"),
        ('[[switch]]\nname = "a"\nunset = ["A"]\ncovers = ["a"]', "cannot cover each other"),
    ],
)
def test_a_wrong_file_of_switches_is_explained(plan_for, tmp_path, text, message):
    (file := tmp_path / "switches.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        plan_for(own=own(file=file))


def test_wrong_options_are_explained(plan_for):
    for text in ("FOO", "A='b", "", "STALLWART_PROBE=1"):
        with pytest.raises(UserError, match="--switch"):
            own(text)
    with pytest.raises(UserError, match=r"no switch 'p2p'\. Choose from no-p2p"):
        plan_for(skip=["p2p"])
    with pytest.raises(UserError, match="no switch to try"):
        plan_for(skip=["*"])


def test_only_keeps_the_typed_switches_unless_it_chooses_among_them(plan_for):
    typed = own("A=1", "B=2")
    assert list(changes(plan_for(own=typed, only=["blocking"]))) == ["own-1", "own-2", "blocking"]
    assert list(changes(plan_for(own=typed, only=["own-2"]))) == ["own-2"]
