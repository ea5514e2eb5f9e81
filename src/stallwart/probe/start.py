"""Installs the probe."""

import atexit
import faulthandler
import os

from .hooks import ImportWatcher, Spy, quietly
from .session import Session


def start() -> None:
    session = Session(os.environ["STALLWART_PROBE"])
    session.failures.install()
    for name in ("enable", "disable"):  # a job that uses faulthandler itself keeps it, in forked children too
        Spy(faulthandler, name, session.on_faulthandler_claimed)
    atexit.register(quietly, session.at_exit)
    os.register_at_fork(after_in_child=lambda: quietly(session.after_fork))
    if os.environ.get("STALLWART_BISECT"):
        quietly(_start_switches, session)
    ImportWatcher(
        {
            "threading": session.failures.watch_threading,
            "multiprocessing.process": session.watch_multiprocessing,
            "torch.distributed.distributed_c10d": session.watch_groups,
            "torch.utils.data.dataloader": session.pytorch.watch_loaders,
            "torch": session.watch_torch,
        }
    )


def _start_switches(session: Session) -> None:
    from .switches import Switches

    Switches(session)
