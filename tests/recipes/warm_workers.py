"""Runs the real workers of doctor and stress on stand-in GPUs, in forks of one process that has loaded PyTorch.

`warm_workers.py serve` waits for callers. `warm_workers.py -c PROGRAM ...` is what `python -c PROGRAM ...` would be.
"""

import marshal
import os
import socket
import sys

TESTS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def run_doctor_worker(fault):
    import runpy
    import time

    import torch

    from stallwart.doctor import worker

    with open(f"{os.environ['TEST_BENCH']}/tested", "a") as tested:
        print(os.environ.get("CUDA_VISIBLE_DEVICES"), file=tested)
    sys.orig_argv = ["worker.py"]
    runpy.run_path(f"{TESTS}/doctor/fake_cuda/sitecustomize.py")
    if fault == "sockets" and os.environ.get("NCCL_SHM_DISABLE") != "0":
        torch.cuda.nccl.all_reduce = lambda _: time.sleep(600)
    worker.SIZES, worker.MATRIX = (1, 1 << 14), 64
    worker.main()


def run_stress_worker(program):
    import importlib.util

    spec = importlib.util.spec_from_file_location("workers.card", f"{TESTS}/stress/stand_in/card.py")
    card = sys.modules["workers.card"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(card)
    sys.path[0] = ""  # as under `python -c`
    exec(program, {})


def answer(caller):
    import threading
    import traceback

    request, streams, *_ = socket.recv_fds(caller, 1 << 20, 3)
    (_, program, *arguments), environment = marshal.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    threading.Thread(target=lambda: caller.recv(1) or os._exit(1), daemon=True).start()  # ends with the caller
    sys.argv = ["-c", *arguments]
    try:
        run_doctor_worker(os.environ["FAKE_CUDA"]) if "runpy" in program else run_stress_worker(program)
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(0)


def serve(connection):
    import signal

    connection.bind("workers.socket")
    connection.listen(64)
    print("listening", flush=True)

    import torch.cuda.nccl  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with connection.accept()[0] as caller:
            if os.fork() == 0:
                answer(caller)


with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
    if sys.argv[1] == "serve":
        serve(connection)
    os.chdir(os.environ["WORKERS_DIRECTORY"])  # a socket's path must be short
    connection.connect("workers.socket")
    socket.send_fds(connection, [marshal.dumps((sys.argv[1:], dict(os.environ)))], [0, 1, 2])
    connection.recv(1)
