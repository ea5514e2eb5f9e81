"""Python imports this at start-up where `stallwart run` has put its directory on PYTHONPATH.

It starts the probe, steps out of the way and runs the `sitecustomize` that it hid. In Stallwart's own environment,
`stallwart-probe.pth` runs it under another name, only to start the probe. Any Python, however old, must be able to
parse it, hence the type comments.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_stallwart_probe"


def _leave_path():
    # type: () -> None
    positions = [index for index, entry in enumerate(sys.path) if os.path.abspath(entry) == _HERE]
    # `PYTHONPATH=$PYTHONPATH:lib` with nothing set before means the working directory too, and scripts rely on that.
    extended = os.environ.get("STALLWART_PATH_WAS_EMPTY") and os.pathsep in os.environ.get("PYTHONPATH", "")
    for index in reversed(positions):
        sys.path[index : index + 1] = [os.getcwd()] if extended else []


def _start_probe():
    # type: () -> None
    if tuple(sys.version_info) < (3, 8) or _PACKAGE in sys.modules or not os.environ.get("STALLWART_PROBE"):
        return
    # Under a name of its own, so that it clashes with no copy of Stallwart in the job's environment.
    package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(_HERE)]
    __import__(_PACKAGE + ".start").start.start()


def _run_hidden_sitecustomize():
    # type: () -> None
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)
        sys.modules["_stallwart_boot"] = this  # Python 2 clears a module that nothing refers to


if __name__ == "sitecustomize":
    try:
        _leave_path()
        _start_probe()
    except Exception:  # noqa: BLE001 - an error of ours never reaches the job
        pass
    if _HERE not in sys.path:
        _run_hidden_sitecustomize()
elif __name__ == "_stallwart_pth":
    try:  # noqa: SIM105 - contextlib would cost every process of the job its import
        _start_probe()
    except Exception:  # noqa: BLE001
        pass
