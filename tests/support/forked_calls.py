"""Calls the command line many times, in forks of one process that has loaded the libraries and the knowledge base.

That process can have another locale, or pass for another system.
"""

import contextlib
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import stallwart.cli.commands

COMMANDS = [module.name for module in pkgutil.iter_modules(stallwart.cli.commands.__path__)]
LIBRARIES = """jinja2 msgspec numpy platformdirs psutil rich.console rich.table sqlite3 tarfile typer.main zipfile"""
OURS_ON_ANY_SYSTEM = """cli.app cli.main diagnose.fleet diagnose.history.assess diagnose.live.assess diagnose.stress
    inputs report.writing terminal.doctor terminal.history"""
NOT_ON_WINDOWS = {
    "os": """O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK WNOHANG chown fchmod fdatasync fork getegid geteuid getgid
        getloadavg getpgid getsid getuid killpg mkfifo nice openpty posix_spawn pread register_at_fork set_blocking
        setsid statvfs sysconf uname waitid""",
    "signal": """SIGALRM SIGBUS SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGSYS SIGTRAP SIGTSTP SIGTTIN
        SIGTTOU SIGURG SIGUSR1 SIGUSR2 SIGWINCH SIGXCPU SIGXFSZ alarm pthread_sigmask setitimer""",
    "select": "poll POLLIN",
    "socket": "AF_UNIX SCM_RIGHTS recv_fds send_fds",
    "time": "clock_gettime tzset",
}
ONLY_ON_LINUX = {
    "os": "memfd_create pidfd_open pipe2 posix_fadvise sched_getaffinity",
    "signal": "sigtimedwait sigwaitinfo",
    "select": "epoll",
    "socket": "SO_PEERCRED",
}
_fork, _waitpid = os.fork, os.waitpid


def call_all(calls, directory, system=sys.platform, **variables):
    """Each call has `arguments`, and may have `variables` and an `output`.

    That is a terminal's width, "closed", "gone" for a pipe without a reader, "full", or by default a file.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.endswith(("COLOR", "COLUMNS"))}
    command = [sys.executable, __file__, system, json.dumps(calls)]
    options = {"cwd": directory, "env": inherited | variables, "stdin": subprocess.DEVNULL}
    answers = json.loads(subprocess.check_output(command, **options))
    return [
        SimpleNamespace(**call, status=status, stdout=out.encode("latin-1"), stderr=error)
        for call, (status, out, error) in zip(calls, answers, strict=True)
    ]


def _pass_for(system):
    import enum
    import signal

    is_windows = system == "win32"
    for missing in (ONLY_ON_LINUX, *[NOT_ON_WINDOWS] * is_windows):
        for module, names in missing.items():
            for name in names.split():
                vars(importlib.import_module(module)).pop(name, None)
    renumbered = {"SIGABRT": 22} if is_windows else {"SIGBUS": 10, "SIGUSR1": 30, "SIGUSR2": 31, "SIGSYS": 12}
    numbers = {each.name: each.value for each in signal.Signals if each < 16 and hasattr(signal, each.name)}
    signal.Signals = enum.IntEnum("Signals", numbers | renumbered)
    vars(signal).update(signal.Signals.__members__)
    absent = ["hyperscan", *["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"] * is_windows]
    sys.modules.update(dict.fromkeys(absent))
    sys.platform = system


def _open_output(kind, file):
    """Return the descriptor to write to, and a terminal's other end."""
    if isinstance(kind, int):
        import fcntl
        import struct
        import termios

        screen, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, kind, 0, 0))
        return terminal, screen
    if kind == "gone":
        reader, writer = os.pipe()
        os.close(reader)
        return writer, None
    return os.open("/dev/full", os.O_WRONLY) if kind == "full" else os.dup(file.fileno()), None


def _end_quickly(main):
    """As Python ends, but without clearing up, which would copy every page of the fork."""
    try:
        sys.exit(main())
    except SystemExit as ending:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(ending.code or 0)


def _call(arguments, variables=(), output=None):
    from stallwart.cli.main import main

    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as error:
        descriptor, screen = _open_output(output, out)
        if (pid := _fork()) == 0:
            os.dup2(descriptor, 1)
            os.dup2(error.fileno(), 2)
            if output == "closed":
                os.close(1)
                sys.stdout = None
            os.environ.update(variables)
            sys.argv = ["stallwart", *arguments]
            _end_quickly(main)
        os.close(descriptor)
        with contextlib.suppress(OSError):
            while screen and (data := os.read(screen, 1 << 16)):
                out.write(data.replace(b"\r", b""))
        status = os.waitstatus_to_exitcode(_waitpid(pid, 0)[1])
        out.seek(0), error.seek(0)
        return status, out.read().decode("latin-1"), error.read().decode(errors="replace")


def _serve(system, calls):
    import gc

    gc.disable()
    for library in LIBRARIES.split():
        importlib.import_module(library)
    import typer

    warming = typer.Typer()  # it loads much on first use

    @warming.command()
    def command(word: str = "", flag: bool = False):
        pass

    warming([], standalone_mode=False)
    if system != sys.platform:
        _pass_for(system)
    for module in OURS_ON_ANY_SYSTEM.split():
        importlib.import_module(f"stallwart.{module}")
    sys.modules["stallwart.diagnose.knowledge"].built_in_knowledge()
    gc.freeze()
    gc.enable()
    print(json.dumps([_call(**call) for call in calls]))


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
