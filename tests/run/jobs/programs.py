"""Makes distributed programs that look like deadlocks and cannot be one.

All operations stand in one order, and each rank waits for its own in that order. So the first unfinished one is
always reached by all who take part. An asynchronous operation may be issued earlier, and a helper thread may make a
call later on a group of its own; neither changes the order within a group, or makes anyone wait out of turn.
"""

import random
from typing import NamedTuple

COLLECTIVES = ("all_reduce", "all_gather", "broadcast", "barrier", "coalesced")
IDLE_PAUSES = {"gloo": ("sleep", "poll"), "nccl": ("sleep", "poll", "quiet_kernel", "quiet_kernel")}
BUSY_PAUSES = {"gloo": ("compute", "child"), "nccl": ("compute", "child", "busy_kernel")}


class Operation(NamedTuple):
    kind: str
    """One of COLLECTIVES; `transfer`, from the first rank to the second; or `ring`, a batch of sends and receives."""
    group: int
    ranks: tuple


class Step(NamedTuple):
    action: str
    """`call`, `issue`, `wait` or `delegate` for an operation; `sync`; or a kind of pause."""
    operation: int = -1
    seconds: float = 0


class Program(NamedTuple):
    groups: list
    operations: list
    steps: list
    """By rank."""


def generate(seed, backend, *, idle=(5, 9), busy=(5, 9), pauses=3, most_ranks=4, kinds=None):
    """`idle` and `busy` are ranges of seconds, and None leaves such pauses out. `kinds` allows only some pauses."""
    chance = random.Random(seed)
    size = chance.randint(2, most_ranks)
    groups = [tuple(range(size))]
    groups += [tuple(sorted(chance.sample(range(size), chance.randint(2, size)))) for _ in range(chance.randint(1, 3))]
    program = Program(groups, [], [[] for _ in range(size)])
    shared, length = len(groups), chance.randint(6, 14)
    lengths = dict.fromkeys(IDLE_PAUSES[backend], idle) | dict.fromkeys(BUSY_PAUSES[backend], busy)
    choices = [
        kind for kind in IDLE_PAUSES[backend] + BUSY_PAUSES[backend] if lengths[kind] and kind in (kinds or [kind])
    ]
    paused_at = chance.sample(range(1, length), min(pauses, length - 1))
    for position in range(length):
        if position in paused_at and idle and chance.random() < 0.35:
            _add_delegated(program, chance, chance.uniform(*idle))
        elif position in paused_at:
            kind = chance.choice(choices)
            for rank in chance.sample(range(size), chance.choice([1, size, chance.randint(1, size)])):
                program.steps[rank] += [Step(kind, seconds=chance.uniform(*lengths[kind]))]
                program.steps[rank] += [Step("sync")] * (kind.endswith("kernel") and chance.random() < 0.6)
        _add_operation(program, chance, chance.randrange(shared))
    program.operations.append(Operation("barrier", 0, groups[0]))
    for steps in program.steps:
        steps.append(Step("call", len(program.operations) - 1))
    return program


def _new_operation(program, chance, group, kinds):
    kind, members = chance.choice(kinds), program.groups[group]
    ranks = tuple(chance.sample(members, 2)) if kind == "transfer" else members
    program.operations.append(Operation(kind, group, ranks))
    return len(program.operations) - 1, kind, ranks


def _add_operation(program, chance, group):
    number, kind, ranks = _new_operation(
        program, chance, group, (*COLLECTIVES, "all_reduce", "transfer", "transfer", "ring")
    )
    for steps in (program.steps[rank] for rank in ranks):
        if kind in ("barrier", "coalesced") or chance.random() < 0.5:
            steps.append(Step("call", number))
        else:
            in_group = [
                i
                for i, step in enumerate(steps)
                if step.operation >= 0 and program.operations[step.operation].group == group
            ]
            steps.insert(chance.randint(in_group[-1] + 1 if in_group else 0, len(steps)), Step("issue", number))
            steps.append(Step("wait", number))
        steps += [Step("sync")] * (chance.random() < 0.6)


def _add_delegated(program, chance, seconds):
    program.groups.append(chance.choice(program.groups))
    number, _, ranks = _new_operation(program, chance, len(program.groups) - 1, ("all_reduce", "transfer"))
    helped = chance.choice(ranks)
    for rank in ranks:
        program.steps[rank] += (
            [Step("delegate", number, seconds)] if rank == helped else [Step("call", number), Step("sync")]
        )
