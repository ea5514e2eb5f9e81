"""What the job's source files add to a stack."""

import ast
import functools
import os
import re
import tokenize
import warnings
from collections.abc import Iterator

from stallwart.analysis.frames import is_own, users_frame
from stallwart.collect import procfs
from stallwart.evidence.job import Branch, Frame, JobSnapshot, Loop, SourceLine

CELLS: dict[str, str] = {}
"""The source of a notebook's cells, by their names. They are in no file."""
_LARGEST_FILE = 2 << 20
_COLLECTIVE_WRAPPERS = (
    "/distributed/distributed_c10d.py",
    "/distributed/c10d_logger.py",
    "/torch/overrides.py",
    "/torch/utils/_device.py",
)
_MOST_LINES, _LONGEST_LINE = 200, 200
_EXITS = {"exit", "_exit", "abort", "quit"}
_SWALLOWING = ("suppress", "raises", "Raises", "catch", "attempt", "retry")
# These turn any exception of the job into a failed exit.
_ENDS_THE_PROCESS = ("runpy.py", "<frozen runpy>", "multiprocessing/process.py", "multiprocessing/spawn.py")


@functools.lru_cache(maxsize=16)
def _source(path: str) -> str:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_FILE:
            return ""
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, ValueError):
        return ""


def _source_of(pid: int, frame: Frame) -> str:
    if frame.file == "<string>":  # which is also the name of what is given to exec
        words = procfs.read(f"/proc/{pid}/cmdline").split("\0")[:8]
        return words[words.index("-c") + 1] if "-c" in words[:-1] else ""
    if frame.file in CELLS:
        return CELLS[frame.file]
    return _source(procfs.path_in(pid, frame.file)) if frame.file.endswith(".py") else ""


def _line_of(pid: int, frame: Frame) -> str | None:
    lines = _source_of(pid, frame).split("\n")
    return lines[frame.line - 1].strip()[:_LONGEST_LINE] if 0 < frame.line <= len(lines) else None


def with_code(pid: int, stack: list[Frame]) -> list[Frame]:
    """Add the source line to the innermost Python frame: it names the built-in call that the thread is in."""
    for position, frame in enumerate(stack):
        if not frame.native:
            code = _line_of(pid, frame)
            return [*stack[:position], Frame(frame.function, frame.file, frame.line, code=code), *stack[position + 1 :]]
    return stack


@functools.lru_cache(maxsize=8)
def _syntax(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what the job's source is warned of is not ours to print
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _around(pid: int, frame: Frame) -> list[tuple[ast.stmt, str]] | None:
    """Return the compound statements of its function that the frame is in, or None without its source."""
    if not (body := _syntax(_source_of(pid, frame)).body):
        return None
    around = list(_statements_around(body, frame.line))
    scopes = [index for index, (node, _) in enumerate(around) if isinstance(node, ast.FunctionDef)]
    return around[scopes[-1] + 1 :] if scopes else around


def source_lines(snapshot: JobSnapshot) -> list[SourceLine]:
    """Describe the user's own lines on the stacks of threads, errors, crashes and the latest collectives."""
    places: dict[tuple[str, int], tuple[int, Frame]] = {}
    for process in snapshot.processes:
        calls = [entry.stack for entry in (process.collectives or [])[::-1]]  # NCCL may have let the odd one pass
        errors = [link.stack for error in process.errors for link in error.chain]
        crash = [process.ending.stack] if process.ending else []
        for stack in (*(thread.stack for thread in process.threads), *calls, *errors, *crash):
            for frame in (each for each in stack if not each.native and is_own(each.file)):
                places.setdefault((frame.file, frame.line), (process.pid, frame))
    return list(filter(None, (_describe_line(*place) for place in list(places.values())[:_MOST_LINES])))


def _describe_line(pid: int, frame: Frame) -> SourceLine | None:
    if not (code := _line_of(pid, frame)):
        return None
    found = SourceLine(file=frame.file, line=frame.line, code=code)
    found.returns = _earlier_returns(_syntax(_source_of(pid, frame)), frame.line)
    for node, part in _around(pid, frame) or ():
        if isinstance(node, ast.If) and "__name__" not in (test := ast.unparse(node.test)[:_LONGEST_LINE]):
            found.branches.append(Branch(node.lineno, f"the {'branch' if part == 'body' else 'else of'} `if {test}`"))
        elif isinstance(node, ast.For | ast.While) and part == "body":
            found.loops.append(_describe_loop(node, frame.line))
            found.yields_for_ever |= _yields_for_ever(node)
    return found


def _earlier_returns(module: ast.Module, line: int) -> list[int]:
    functions = [node for node, _ in _statements_around(module.body, line) if isinstance(node, ast.FunctionDef)]
    nodes: list[ast.AST] = [node for function in functions[-1:] for node in function.body]
    for node in nodes:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            nodes += ast.iter_child_nodes(node)
    return sorted(node.lineno for node in nodes if isinstance(node, ast.Return) and node.lineno < line)


def _describe_loop(loop: ast.For | ast.While, line: int) -> Loop:
    found = Loop(line=loop.lineno)
    nodes = [(node, False) for node in loop.body]
    for node, is_nested in nodes:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not is_nested):
            found.breaks.append(node.lineno)
        elif isinstance(node, ast.Continue) and not is_nested and node.lineno < line:
            found.skips.append(node.lineno)
        elif isinstance(node, ast.Try) and node.lineno < line <= (node.body[-1].end_lineno or 0):
            found.skips += [each.lineno for each in node.handlers if not _gives_up(each.body)]
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            parts = [*getattr(node, "body", ()), *getattr(node, "orelse", ()), *getattr(node, "finalbody", ())]
            parts += [each for handler in getattr(node, "handlers", ()) for each in handler.body]
            nodes += [(each, is_nested or isinstance(node, ast.For | ast.While)) for each in parts]
    return found


def _yields_for_ever(loop: ast.For | ast.While) -> bool:
    is_endless = ast.unparse(loop.test) in ("True", "1") if isinstance(loop, ast.While) else not _is_bounded(loop)
    passes_on = (
        isinstance(node, ast.YieldFrom)
        or (isinstance(node, ast.For) and isinstance(getattr(node.body[0], "value", None), ast.Yield))
        for statement in loop.body
        for node in ast.walk(statement)
    )
    return is_endless and any(passes_on)


def in_bounded_loop(pid: int, stack: list[Frame]) -> bool:
    """Say whether the innermost loop counts towards an end, unlike one that polls until something happens.

    Without its source, as in a notebook or a script on standard input, it may.
    """
    frames = [frame for frame in stack if not frame.native]
    if not frames or not re.search(r"^$|sleep\(|\.acquire\(", frames[0].code or ""):
        return False  # what wakes it is inside the call
    for frame in frames:
        if (around := _around(pid, frame)) is None:
            return frame is users_frame(frames)
        if loops := [node for node, part in around if isinstance(node, ast.For | ast.While) and part == "body"]:
            return _is_bounded(loops[-1])
    return False


def _is_bounded(loop: ast.For | ast.While) -> bool:
    if isinstance(loop, ast.For):
        return not re.search(r"\b(count|cycle|repeat)\(", ast.unparse(loop.iter))
    counters = {ast.unparse(node.target) for node in ast.walk(loop) if isinstance(node, ast.AugAssign)}
    exits = [node.test for node in ast.walk(loop) if isinstance(node, ast.If) and _leaves_loop(node.body[-1])]
    # Not a clock inside the loop: libraries compare one with a timeout that may be endless.
    has_deadline = any(re.search(r"\b(time|monotonic|perf_counter|now)\(\)", side) for side in _compared(loop.test))
    return has_deadline or any(side in counters for test in (loop.test, *exits) for side in _compared(test))


def _leaves_loop(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Break | ast.Return | ast.Raise)


def _compared(test: ast.expr) -> list[str]:
    comparisons = [node for node in ast.walk(test) if isinstance(node, ast.Compare)]
    return [ast.unparse(side) for node in comparisons for side in (node.left, *node.comparators)]


def is_synchronous(pid: int, stack: list[Frame]) -> bool:
    """Say whether the collective that this stack issued makes its caller's stream wait."""
    if not stack:
        return True  # DDP's own, from a thread without Python. The backward pass ends by waiting for it
    caller = next((frame for frame in stack if not frame.file.endswith(_COLLECTIVE_WRAPPERS)), None)
    if caller is None or caller is stack[0]:
        return False
    tree = _syntax(_source_of(pid, caller))
    calls = [n for n in ast.walk(tree) if isinstance(n, ast.Call) and n.lineno <= caller.line <= (n.end_lineno or 0)]
    return bool(calls) and not any(map(_may_ask_for_async, calls))


def _may_ask_for_async(call: ast.Call) -> bool:
    named = any(each.arg in ("async_op", None) and ast.unparse(each.value) != "False" for each in call.keywords)
    return named or len(call.args) > 3 or any(isinstance(each, ast.Starred) for each in call.args)


def passes_errors_on(pid: int, stack: list[Frame]) -> bool:
    """Say whether the thread waits for `mp.spawn`, and nothing above would catch the error of a rank."""
    frames = [frame for frame in stack if not frame.native]
    spawns = [index for index, frame in enumerate(frames) if frame.file.endswith("/torch/multiprocessing/spawn.py")]
    callers = (
        [frame for frame in frames[spawns[-1] + 1 :] if not frame.file.endswith(_ENDS_THE_PROCESS)] if spawns else []
    )
    return bool(callers) and all(_lets_through(pid, frame, is_handler=False) for frame in callers)


def catches_errors(pid: int, stack: list[Frame]) -> bool:
    """Say whether the job's own code would catch an error of the call that a thread is in, and go on."""
    own = (frame for frame in stack if not frame.native and is_own(frame.file))
    around = ((node, part, frame.line) for frame in own for node, part in _around(pid, frame) or ())
    return not all(_passes(*each) for each in around)


def sure_to_escape(pid: int, traceback: list[Frame], stack: list[Frame]) -> bool:
    """Say whether the exception that a thread is handling will end the program once the clean-up is over.

    It will if the thread is in a `finally`, or an `except` that ends in `raise`, and no caller would catch it.
    """
    if not traceback:
        return False
    handler = traceback[-1]
    start = next((i for i, f in enumerate(stack) if (f.file, f.function) == (handler.file, handler.function)), None)
    if start is None:
        return False
    frames = [frame for frame in stack[start:] if not frame.native]
    if ending := [index for index, frame in enumerate(frames) if frame.file.endswith(_ENDS_THE_PROCESS)]:
        frames = frames[: ending[0]]
    return all(_lets_through(pid, frame, is_handler=not position) for position, frame in enumerate(frames))


def _lets_through(pid: int, frame: Frame, *, is_handler: bool) -> bool:
    around = _around(pid, frame)
    if around is None or (is_handler and not any(part in ("finalbody", "handlers") for _, part in around)):
        return False
    return all(_passes(node, part, frame.line) for node, part in around)


def _statements_around(body: list[ast.stmt], line: int) -> Iterator[tuple[ast.stmt, str]]:
    """Yield each compound statement around the line, outermost first, with the part of it that holds the line."""
    for node in body:
        for part in ("body", "handlers", "orelse", "finalbody", "cases"):
            for child in getattr(node, part, ()):
                inner = child.body if part in ("handlers", "cases") else [child]
                if inner[0].lineno <= line <= (inner[-1].end_lineno or 0):
                    yield node, part
                    yield from _statements_around(inner, line)


def _passes(node: ast.stmt, part: str, line: int) -> bool:
    if isinstance(node, ast.With):
        return not any(word in ast.unparse(item.context_expr) for item in node.items for word in _SWALLOWING)
    if not isinstance(node, ast.Try):
        return not hasattr(node, "handlers") and not isinstance(node, ast.AsyncFunctionDef | ast.AsyncWith)
    handlers = {
        "body": [handler for handler in node.handlers if not _only_interrupts(handler)],
        "handlers": [handler for handler in node.handlers if handler.lineno <= line <= (handler.end_lineno or 0)],
    }.get(part, [])
    return not _jumps(node.finalbody) and all(_gives_up(handler.body) for handler in handlers)


def _only_interrupts(handler: ast.ExceptHandler) -> bool:
    return handler.type is not None and ast.unparse(handler.type) == "KeyboardInterrupt"


def _jumps(body: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Return | ast.Break | ast.Continue) for part in body for node in ast.walk(part))


def _gives_up(body: list[ast.stmt]) -> bool:
    last = body[-1]
    call = last.value if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call) else None
    exits = call is not None and ast.unparse(call.func).rpartition(".")[2] in _EXITS
    return (isinstance(last, ast.Raise) or exits) and not _jumps(body)
