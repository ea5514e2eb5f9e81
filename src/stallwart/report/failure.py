"""The sections that show an incident: the first error, the stacks, the kernel's lines and the output."""

import re
from collections.abc import Iterator

from stallwart.diagnose.job.frames import as_text
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.evidence.job import Error, Process
from stallwart.evidence.log import LogEvidence
from stallwart.report.blocks import Block, Listing, Section
from stallwart.report.dossier import Dossier, Entry
from stallwart.report.wording import moment
from stallwart.terminal.naming import name_party
from stallwart.terminal.text import count, shorten

_MOST_STACKS = 16
_MOST_THREADS = 6
_LAST_LINES = 80
_FATES = {"handling": "; it was being handled", "thread": "; it ended only a thread"}
_LINES_BEFORE, _LINES_AFTER = 30, 6


def first_error(entry: Entry) -> Section:
    return Section("First error", list(_first_error(entry)))


def _first_error(entry: Entry) -> Iterator[Block]:
    incident, culprit = entry.incident, entry.incident.culprit
    processes = _processes(entry)
    blamed = [each for each in processes if culprit and (each.pid, each.rank) == (culprit.pid, culprit.rank)]
    # The others' errors, such as a time-out, only follow from what the culprit did.
    raised = [(error, each) for each in blamed or processes for error in each.errors]
    raised = [pair for pair in raised if pair[0].fate != "handling"] or (raised if blamed else [])
    cited = [each for cause in incident.causes[:1] for each in cause.evidence if each.line and each.source == "output"]
    if raised:
        error, process = min(raised, key=lambda pair: (pair[0].fate == "thread", pair[0].time))
        caption = f"In {_name(process)}, at {moment(error.time)}{_FATES.get(error.fate, '')}"
        yield Listing(list(_traceback(error)), caption, end_matters=True)
    elif incident.symptom == "hang":
        yield "None was seen: the job stopped making progress."
    elif cited and (lines := lines_of(entry.output)):
        number = cited[0].line or 0
        excerpt = lines[max(0, number - _LINES_BEFORE) : number + _LINES_AFTER]
        yield Listing(excerpt, f"The output around line {number}", end_matters=True)
    elif cited:
        yield Listing([each.text for each in cited])
    else:
        yield f"No error message is on record. {incident.headline}."


def _traceback(error: Error) -> Iterator[str]:
    for position, raised in enumerate(reversed(error.chain)):
        yield from ("", "That led to:", "") if position else ()
        yield from ["Traceback (most recent call last):"] if raised.stack else []
        for frame in reversed(raised.stack):
            yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
            yield from [f"    {frame.code}"] if frame.code else []
        yield from f"{raised.type}: {raised.message}".rstrip().split("\n")[:40]


def stacks(entry: Entry) -> Section:
    parties = [party for party in entry.incident.parties if party.stack]
    blocks: list[Block] = [
        Listing(party.stack, f"{name_party(party)} ({party.state})") for party in parties[:_MOST_STACKS]
    ]
    if len(parties) > _MOST_STACKS:
        blocks.append(f"The archive has {count(len(parties) - _MOST_STACKS, 'more stack')}.")
    blocks += list(_other_threads(entry))[:_MOST_THREADS]
    lead = "Ranks with the same stack are grouped. The innermost frame comes first."
    return Section("Stacks", [lead, *blocks] if blocks else ["None was recorded."])


def _other_threads(entry: Entry) -> Iterator[Block]:
    """The thread that holds a lock is as telling as the one that waits for it."""
    culprit, shown = entry.incident.culprit, [party.stack for party in entry.incident.parties]
    for process in _processes(entry):
        if culprit and (process.pid, process.rank) == (culprit.pid, culprit.rank):
            for thread in process.threads[1:]:
                if any(not frame.native for frame in thread.stack) and (stack := as_text(thread.stack)) not in shown:
                    shown.append(stack)
                    yield Listing(stack, f"{_name(process)}, thread {thread.name or thread.tid}")


def kernel_lines(dossier: Dossier) -> Section:
    machine, job = dossier.machine, dossier.evidence.job
    at_the_time = _texts([log for log in dossier.evidence.logs if log.source == "kernel log"])
    earlier = [line for line in _texts(machine.kernel_logs if machine else []) if line not in at_the_time]
    blocks: list[Block] = [
        Listing(lines, caption, end_matters=True)
        for lines, caption in ((at_the_time, "At the time of the incident"), (earlier, "In the machine's kernel log"))
        if lines
    ]
    if job and job.oom_kills:
        blocks.append(f"The kernel counted {count(job.oom_kills, 'kill')} for lack of memory.")
    if not (machine and machine.kernel_logs):
        why = next((reason for part, reason in machine.unread.items() if "kernel" in part), None) if machine else None
        blocks.append(f"The whole kernel log was not read{f' ({why})' if why else ''}. `sudo dmesg -T` shows it.")
    return Section(
        "Kernel lines", blocks or ["The kernel log has no line on GPUs, memory or crashes."], folded=not blocks
    )


def _texts(logs: list[LogEvidence]) -> list[str]:
    """A rule for a job's output can also match a harmless line of the boot."""
    for_output = {rule.id for rule in built_in_knowledge().rules.values() if not (rule.kernel or rule.xid or rule.sxid)}
    events = [each for log in logs for each in log.events if set(each.rules) - for_output or "NVRM" in each.text]
    return [each.text + (f"  [{each.count} times]" if each.count > 1 else "") for each in events]


def output(entry: Entry) -> Section | None:
    lines = lines_of(entry.output)[-_LAST_LINES:]
    return Section("End of the output", [Listing(lines, end_matters=True)], folded=True) if lines else None


def lines_of(text: str) -> list[str]:
    """Of a line that a progress bar has redrawn, only its last state."""
    lines = text.rstrip().split("\n") if text.strip() else []
    return [shorten(re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", line.rstrip().rpartition("\r")[2]), 500) for line in lines]


def _processes(entry: Entry) -> list[Process]:
    return entry.evidence.job.look.processes if entry.evidence and entry.evidence.job else []


def _name(process: Process) -> str:
    return f"{process.name} (pid {process.pid})" if process.rank is None else f"rank {process.rank}"
