"""Runs scripts in forks of one process that has loaded PyTorch, since a search would load it more than ten times.

`warm.py serve` waits for callers. `warm.py SCRIPT` has the script run with the caller's environment and output, and
so with its probe, and exits with its status.
"""

import marshal
import os
import socket
import sys


def serve(connection):
    import runpy
    import traceback

    import torch.utils.data  # noqa: F401

    connection.bind("warm.socket")
    connection.listen()
    open("warm.ready", "w").close()
    while caller := connection.accept()[0]:
        request, streams, *_ = socket.recv_fds(caller, 1 << 20, 2)
        if (pid := os.fork()) == 0:
            script, environment = marshal.loads(request)
            os.environ.update(environment)
            os.dup2(streams[0], 1), os.dup2(streams[1], 2)
            sys.path.insert(0, os.path.dirname(environment["STALLWART_PROBE_BOOT"]))
            sys.modules.pop("sitecustomize", None)
            try:
                __import__("sitecustomize")
                runpy.run_path(script)
            except Exception:  # noqa: BLE001
                traceback.print_exc()
                os._exit(1)
            sys.stdout.flush()
            os._exit(0)
        os.close(streams[0]), os.close(streams[1])
        caller.send(bytes([os.waitpid(pid, 0)[1] != 0]))


with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
    if sys.argv[1] == "serve":
        serve(connection)
    connection.connect("warm.socket")
    socket.send_fds(connection, [marshal.dumps((sys.argv[1], dict(os.environ)))], [1, 2])
    sys.exit(connection.recv(1)[0])
