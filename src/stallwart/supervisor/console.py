"""What Stallwart says while the job runs. It speaks on standard error, and only when something is amiss."""

import contextlib
import sys
from collections.abc import Iterator

from stallwart.analysis.collectives import group_calls
from stallwart.analysis.frames import location
from stallwart.analysis.parties import who
from stallwart.analysis.remote import RemoteProcess
from stallwart.analysis.wait_graph import WaitGraph, is_loader_worker
from stallwart.diagnose.live.hangs import describe
from stallwart.diagnose.live.nodes import describe_missing
from stallwart.diagnosis import Diagnosis
from stallwart.findings import Finding
from stallwart.supervisor.relay import Relay
from stallwart.terminal.console import make_console
from stallwart.terminal.stderr import say
from stallwart.util.text import duration, name_ranks, shorten


class JobConsole:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self.muted = False
        """Another supervisor of the job says the same to the same reader."""
        self.machine: str | None = "this machine"
        """What to call it when warning of its traps. None leaves that to another supervisor on it."""

    @contextlib.contextmanager
    def _on_a_fresh_line(self) -> Iterator[None]:
        # Rich answers a broken pipe with SystemExit.
        with self._relay.own_output() as line_end, contextlib.suppress(OSError, ValueError, SystemExit):
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.write(line_end)  # after a progress bar
            yield
            sys.stderr.flush()

    def say(self, text: str) -> None:
        if self.muted:
            return
        with self._on_a_fresh_line():
            say(text)

    def show_diagnosis(self, diagnosis: Diagnosis) -> None:
        from stallwart.terminal.diagnosis import show_diagnosis

        with self._on_a_fresh_line():
            console = make_console(sys.stderr)
            console.print(f"\n--- stallwart {'-' * max(3, min(console.width, 80) - 14)}", style="dim")
            show_diagnosis(console, diagnosis)

    def show_findings(self, findings: list[Finding]) -> None:
        from stallwart.terminal.findings import show_findings

        if self.machine is None:
            return
        self.say(f"{self.machine} has a known trap for this job; `stallwart doctor` shows all checks")
        with self._on_a_fresh_line():
            show_findings(make_console(sys.stderr), findings)


def describe_graph(graph: WaitGraph) -> str:
    """Say in a sentence who is being waited for, and what that one does."""
    calls = [calls[0] for calls in graph.calls.values()]
    waiters = " and ".join(
        f"{who(*waiting)} {'waits' if len(waiting) == 1 else 'wait'} in {text}"
        for text, waiting in group_calls(calls, with_place=not graph.awaited).items()
    )
    waiters = shorten(waiters, 600)
    if graph.nodes and (missing := describe_missing(graph, graph.nodes)):
        return f"{missing}; {waiters}" if waiters else missing
    if not graph.awaited:
        unseen = f"; {name_ranks(graph.unseen_ranks)} cannot be seen from here" if graph.unseen_ranks else ""
        return waiters + unseen
    awaited = next((each for each in graph.awaited if each.light_work), graph.awaited[0])
    focus = graph.focus(awaited)
    place = location(focus.stack) or location(awaited.stack)
    state = describe(focus) + (f" at {place}" if place else "")
    if focus is not awaited:
        below = f"its worker (pid {focus.process.pid})" if is_loader_worker(focus) else who(focus.process)
        state = f"{awaited.wait.text}: {below} is {state}"
    others = [(worker, work) for worker, work in graph.workers if worker not in (awaited, focus)]
    if others and len(others) == len(graph.workers):
        state += f", while {who(others[0][0].process)} is {others[0][1]}"
    name = who(awaited.process)
    if isinstance(awaited.process, RemoteProcess) and awaited.process.rank is not None:
        name += f" on {awaited.process.node.host}"
    return f"{waiters} for {name}, which is {state}" if calls else f"{name} is {state}"


def time_left_in_group(graph: WaitGraph, stalled_for: float) -> tuple[float, float] | None:
    """Return the seconds until PyTorch's own timeout ends the job, and that timeout."""
    limits = []
    for call in (call for calls in graph.calls.values() for call in calls):
        timeout = call.group.timeout if call.group else None
        timeout = timeout or min((group.timeout for group in call.process.groups if group.timeout), default=None)
        if timeout:
            issued_at = call.entry.issued_at if call.entry else None
            limits.append((timeout - (graph.snapshot.time - issued_at if issued_at else stalled_for), timeout))
    return min(limits, default=None)


def warn_of_group_timeout(graph: WaitGraph, left: float, timeout: float) -> str:
    return (
        f"the process group's own timeout ({duration(timeout)}) will end the job in about {duration(max(left, 1))}: "
        f"{describe_graph(graph)}. To allow more, pass a longer timeout= to init_process_group."
    )
