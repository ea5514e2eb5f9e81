"""`stallwart stress`."""

import math
import re
import signal
import sys
from typing import Annotated

import typer

from stallwart.cli.options import require_linux
from stallwart.errors import UserError
from stallwart.evidence.stress import StressTest
from stallwart.stress.settings import ALL_TESTS, StressSettings

DEFAULT_SECONDS, SELF_TEST_SECONDS = 100.0, 5.0
MOST_SECONDS = 366 * 86400


def command(
    seconds: Annotated[
        float | None,
        typer.Option(
            metavar="S", help="Time to test for, shared among the tests.", show_default=f"{DEFAULT_SECONDS:g}"
        ),
    ] = None,
    hours: Annotated[float | None, typer.Option(metavar="H", help="The same, for a long run.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="TEST", help=f"Run only this test; repeatable: {', '.join(ALL_TESTS)}.")
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="LIST", help="GPUs to test, by nvidia-smi's index or UUID, such as 0,2.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The Python with PyTorch that runs the GPU tests.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also test GPUs that others use. Their jobs may run out of memory.")
    ] = False,
    host_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Test at most this much RAM, such as 8G.")
    ] = None,
    max_temperature: Annotated[
        int | None,
        typer.Option(metavar="C", min=20, max=110, help="Stop when a GPU is this hot, not at its own slowdown point."),
    ] = None,
    hang_timeout: Annotated[
        float, typer.Option(metavar="S", help="A test that makes no progress for this long has hung.")
    ] = StressSettings.hang_timeout,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Flip one bit in each test's buffer, to show that the test finds it.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings and the diagnosis as JSON.")] = False,
) -> None:
    """Test GPU memory, compute, transfers and host memory, then all together, and say which part is at fault.

    Takes about two minutes. Exits 0 when nothing failed, 1 on a failure, 3 when nothing could be tested.

    Examples:
        stallwart stress
        stallwart stress --hours 8
        stallwart stress --only host-memory
    """
    require_linux("stress")
    from stallwart.diagnose.knowledge import load_knowledge
    from stallwart.machine.interpreter import find_python
    from stallwart.stress.display import conclude, progress_display, show_outcome
    from stallwart.stress.session import StressSession
    from stallwart.terminal.console import make_console, print_json

    tests = _tests(only or [])
    settings = StressSettings(
        seconds=_duration(seconds, hours) or (SELF_TEST_SECONDS if self_test else DEFAULT_SECONDS),
        tests=tests,
        gpus=() if gpus is None else tuple(name.strip() for name in gpus.split(",")),
        force=force,
        host_bytes=None if host_memory is None else _byte_count(host_memory),
        max_temperature=max_temperature,
        hang_timeout=_positive("--hang-timeout", hang_timeout, least=1),
        self_test=self_test,
        python=find_python(python) if python or tests != ("host-memory",) else sys.executable,
    )
    knowledge = load_knowledge()  # a mistake in the user's rules must show now, not after hours
    with progress_display(make_console(sys.stderr)) as update:
        session = StressSession(settings, update)
        names: dict[int, str] = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM", signal.SIGHUP: "SIGHUP"}
        for number in names:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda received, _: session.stop(names[received]))
        stress = session.run()
    outcome = conclude(stress, settings.python, knowledge)
    if as_json:
        print_json(outcome)
    else:
        show_outcome(make_console(), outcome)
    raise typer.Exit(outcome.exit_status)


def _tests(only: list[str]) -> tuple[StressTest, ...]:
    names = [name.strip() for option in only for name in option.split(",")]
    for name in names:
        if name not in ALL_TESTS:
            raise UserError(f"--only: there is no test {name!r}. Choose from {', '.join(ALL_TESTS)}.")
    return tuple(test for test in ALL_TESTS if test in names or not names)


def _positive(option: str, value: float, least: float, most: float = MOST_SECONDS) -> float:
    if math.isnan(value) or not least <= value <= most:
        raise UserError(f"{option} must be between {least:g} and {most:.0f}, not {value:g}")
    return value


def _duration(seconds: float | None, hours: float | None) -> float | None:
    if hours is None:
        return None if seconds is None else _positive("--seconds", seconds, least=0.1)
    if seconds is not None:
        raise UserError("give --seconds or --hours, not both")
    return 3600 * _positive("--hours", hours, least=0.001, most=MOST_SECONDS / 3600)


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([MGT])(?:i?B)?", text.strip(), re.IGNORECASE)
    byte_count = int(float(match[1]) * 1024 ** ("MGT".index(match[2].upper()) + 2)) if match else 0
    if byte_count < 8 << 20:
        raise UserError(f"--host-memory takes a size of 8M or more, such as 512M or 8G, not {text!r}")
    return byte_count
