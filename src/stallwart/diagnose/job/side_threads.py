"""Says whether a thread beside the main one could still act, and so end a wait that looks hopeless."""

import re

from stallwart.diagnose.job.frames import python_frames, users_frame
from stallwart.diagnose.job.waits import wait_of
from stallwart.evidence.job import Process, Thread

# Threads that libraries leave about, and that never release anyone.
_BYSTANDERS = ("tqdm/_monitor.py", "multiprocessing/queues.py", "_utils/pin_memory.py", "checkpoint/sigterm.py")
# Those of loggers and services. They may hold a lock, but never call a collective.
_SERVICES = re.compile(
    r"-packages/(wandb|tensorboard|tensorboardX|mlflow|comet_ml|neptune\w*|clearml|aim|sentry_sdk|opentelemetry|rich"
    r"|prometheus_client|codecarbon|loguru|IPython|ipykernel|filelock|huggingface_hub)/"
    r"|/torch/_inductor/compile_worker/|/logging/handlers\.py$|/futures/process\.py$|/multiprocessing/\w+\.py$"
    r"|/stallwart/checkpoint/"
)


def python_threads(process: Process) -> list[Thread]:
    """Without the main one and the bystanders."""
    return [
        thread
        for thread in process.threads[1:]
        if python_frames(thread.stack) and not any(frame.file.endswith(_BYSTANDERS) for frame in thread.stack)
    ]


def may_call_collective(process: Process) -> bool:
    """Any thread might that we do not know, daemon or not."""
    return any(not (_is_service(thread) or _is_held(process, thread)) for thread in python_threads(process))


def may_release_lock(process: Process) -> bool:
    return any(not _is_held(process, thread) for thread in python_threads(process))


def _is_service(thread: Thread) -> bool:
    """A library's thread that has called back into the user's code is the user's."""
    own = users_frame(thread.stack)
    is_users = own is not None and "-packages/" not in own.file and "/stallwart/" not in own.file
    return not is_users and any(_SERVICES.search(frame.file) for frame in thread.stack)


def _is_held(process: Process, thread: Thread) -> bool:
    """It waits for a collective, or with no time-out for another thread of its process."""
    if thread.usage.wakeups:
        return False
    kind = wait_of(process, thread).kind
    is_idle_worker = python_frames(thread.stack)[0].file.endswith("/futures/thread.py")
    return kind == "collective" or is_idle_worker or (kind in ("lock", "thread") and thread.timed is False)
