"""Says whether a thread beside the main one could still act, and so end a wait that looks hopeless."""

import re

from stallwart.diagnose.job.frames import python_frames, users_frame
from stallwart.diagnose.job.waits import wait_of
from stallwart.evidence.job import Process, Thread

# Threads that libraries leave about, and that never release anyone.
_BYSTANDERS = (
    "tqdm/_monitor.py", "multiprocessing/queues.py", "multiprocessing/resource_sharer.py", "_utils/pin_memory.py",
    "checkpoint/sigterm.py",
)  # fmt: skip
# Those of loggers and services. They may wake another thread, but never call a collective.
_SERVICES = re.compile(
    r"-packages/(wandb|tensorboard|tensorboardX|mlflow|comet_ml|neptune\w*|clearml|aim|sentry_sdk|opentelemetry|rich"
    r"|prometheus_client|codecarbon|loguru|IPython|ipykernel|huggingface_hub)/"
    r"|/torch/_inductor/compile_worker/|/logging/handlers\.py$|/stallwart/checkpoint/"
)


def python_threads(process: Process) -> list[Thread]:
    """Without the main one and the bystanders."""
    return [thread for thread in process.threads[1:] if python_frames(thread.stack) and not _is_bystander(thread)]


def may_call_collective(process: Process) -> bool:
    """Any thread might that we do not know, daemon or not, unless it waits for a lock that nobody can release."""
    unknown = [thread for thread in python_threads(process) if not (_is_service(thread) or _is_idle_worker(thread))]
    is_free = any(thread.usage.wakeups or wait_of(process, thread).kind != "collective" for thread in unknown)
    return is_free and may_release_lock(process)


def may_release_lock(process: Process) -> bool:
    return not all(_is_held(process, thread) for thread in python_threads(process))


def _owner(thread: Thread) -> str:
    """Return the file of the function that the thread was started for."""
    return next((f.file for f in python_frames(thread.stack)[::-1] if not f.file.endswith("/threading.py")), "")


def _is_bystander(thread: Thread) -> bool:
    return _owner(thread).endswith(_BYSTANDERS)


def _is_service(thread: Thread) -> bool:
    """A library's thread that has called back into the user's code is the user's."""
    own = users_frame(thread.stack)
    is_users = own is not None and "-packages/" not in own.file and "/stallwart/" not in own.file
    return not is_users and bool(_SERVICES.search(_owner(thread)))


def _is_idle_worker(thread: Thread) -> bool:
    frame = python_frames(thread.stack)[0]
    return frame.function == "_worker" and frame.file.endswith("/futures/thread.py")


def _is_held(process: Process, thread: Thread) -> bool:
    """It waits for a collective, or with no time-out for another thread of its process."""
    if thread.usage.wakeups:
        return False
    kind = wait_of(process, thread).kind
    return kind == "collective" or _is_idle_worker(thread) or (kind in ("lock", "thread") and thread.timed is False)
