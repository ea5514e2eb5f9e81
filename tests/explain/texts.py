"""Pieces from which the tests build logs."""

CLOSED = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4711"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
ILLEGAL_ACCESS = "RuntimeError: CUDA error: an illegal memory access was encountered"


def steps(first, last):
    return "".join(f"step {step} loss {1 / (step + 1):.4f}\n" for step in range(first, last))


def traceback(error, label="", function="train", caught=False):
    lines = [
        "Traceback (most recent call last):",
        *([] if caught else ['  File "/srv/train.py", line 90, in <module>', "    main()"]),
        f'  File "/srv/train.py", line 40, in {function}',
        "    loss = model(batch)",
        '  File "/opt/env/lib/python3.11/site-packages/torch/nn/modules/module.py", line 1750, in _call_impl',
        "    return forward_call(*args, **kwargs)",
        *error.splitlines(),
    ]
    return "".join(f"{label}{line}\n" for line in lines)


def watchdog(rank, number, operation="ALLREDUCE", size=4096, clock="12:00:00", group=0):
    head = f"[rank{rank}]:[E704 {clock}.260494728 ProcessGroupNCCL.cpp:616]"
    return (
        f"{head} [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, "
        f"OpType={operation}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600012 milliseconds "
        f"before timing out.\n{head} [PG ID {group} PG GUID {group} Rank {rank}] Exception (either an error or "
        f"timeout) detected by watchdog at work: {number}, last enqueued NCCL work: {number}, "
        f"last completed NCCL work: {number - 1}.\n"
    )


def launcher_exit(local_rank, code, pid=4100):
    return (
        f"E0606 14:47:43.995000 99 torch/distributed/elastic/multiprocessing/api.py:986] failed (exitcode: {code}) "
        f"local_rank: {local_rank} (pid: {pid}) of binary: /usr/bin/python\n"
    )


def verdict(diagnosis):
    """Return the symptom, the first cause and the culprit's rank."""
    cause = diagnosis.causes[0].id if diagnosis.causes else None
    return diagnosis.symptom, cause, diagnosis.culprit and diagnosis.culprit.rank


def py_spy(pid, *frames):
    lines = "".join(f"    {frame}\n" for frame in (*frames, "main (train.py:90)"))
    return f'Process {pid}: python train.py\nPython v3.11.9\n\nThread {pid} (idle): "MainThread"\n{lines}'
