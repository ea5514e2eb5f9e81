"""The GPU stress tests beside what plain PyTorch reaches on the same card in the same run.

python -m benchmarks.stress_gpu [--seconds 1.5]
"""

import argparse
import multiprocessing
import sys
import time

from stallwart.stress.session import StressSession
from stallwart.stress.settings import StressSettings

GIB = 1 << 30


def measure_ceilings(seconds):
    import torch

    from stallwart.stress.workers.card import Card
    from stallwart.stress.workers.compute import FP32, TF32, formats_of, matrix_side

    def rate(amount, work, batch=8):
        """Sustained for as long as the test's own step: a short burst runs above the power limit."""
        work()
        torch.cuda.synchronize()
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for _ in range(batch):
                work()
            torch.cuda.synchronize()
            count += batch
        return count * amount / (time.perf_counter() - started)

    def product_rate(dtype, side, depth):
        left, right = torch.randn(2, side, depth, device="cuda", dtype=dtype)
        result = torch.empty(side, side, device="cuda", dtype=dtype)
        return rate(2 * side * side * depth, lambda: torch.matmul(left, right.t(), out=result), batch=16)

    def both_ways():
        with torch.cuda.stream(streams[0]):
            pinned[0].copy_(source, non_blocking=True)
        with torch.cuda.stream(streams[1]):
            target.copy_(pinned[1], non_blocking=True)

    torch.set_num_threads(1)
    card = Card(0)
    source, target = torch.randint(256, (2, GIB), dtype=torch.uint8, device="cuda")
    pinned, pageable = torch.zeros(2, GIB, dtype=torch.uint8, pin_memory=True), torch.zeros(GIB, dtype=torch.uint8)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    ceilings = {"copy": rate(2 * GIB, lambda: target.copy_(source), batch=32)}
    for form in formats_of(card):
        torch.backends.cuda.matmul.allow_tf32 = form is TF32
        side = matrix_side(card) // (2 if form is FP32 else 1)
        ceilings[form.name] = max(product_rate(form.dtype, side, depth) for depth in (side, 2 * side))
    ceilings["one way"] = max(
        rate(GIB, lambda: pinned[0].copy_(source, non_blocking=True)),
        rate(GIB, lambda: target.copy_(pinned[1], non_blocking=True)),
    )
    ceilings["both ways"] = rate(2 * GIB, both_ways)
    ceilings["pageable"] = rate(2 * GIB, lambda: (pageable.copy_(source), target.copy_(pageable)), batch=1)
    return f"{card.name}, PyTorch {torch.__version__}", ceilings


def run_test(test, seconds):
    stress = StressSession(StressSettings(python=sys.executable, seconds=seconds, tests=(test,))).run()
    if not stress.runs or stress.runs[0].ending != "finished" or stress.runs[0].tests[test].wrong_words:
        sys.exit(f"{test} did not pass: {stress.runs or stress.skipped}")
    return stress.runs[0].tests[test]


def rate_of(works, amount):
    return sum(getattr(work, amount) for work in works) / sum(work.seconds for work in works)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each step and each ceiling")
    seconds = parser.parse_args().seconds
    memory, compute, transfer = (
        run_test(test, steps * seconds) for test, steps in (("gpu-memory", 2), ("compute", 5), ("transfer", 2))
    )
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        machine, ceilings = pool.apply(measure_ceilings, (seconds,))
    pinned, pageable = (rate_of([transfer.work[kind]], "bytes_moved") for kind in ("pinned", "pageable"))
    rows = [("gpu-memory / device copy", rate_of(memory.work.values(), "bytes_moved"), ceilings["copy"], "GB/s", 0.85)]
    rows += [
        (f"  {step}", rate_of([work], "bytes_moved"), ceilings["copy"], "GB/s", None)
        for step, work in memory.work.items()
        if work.bytes_verified
    ]
    rows += [
        (f"compute {step} / torch.matmul", rate_of([work], "operations"), ceilings[step], "GFLOP/s", 0.9)
        for step, work in compute.work.items()
        if step in ceilings
    ]
    rows += [
        ("pinned transfer / copy one way", pinned, ceilings["one way"], "GB/s", 0.85),
        ("pinned transfer / copies both ways", pinned, ceilings["both ways"], "GB/s", 0.85),
        ("pageable transfer / round trip", pageable, ceilings["pageable"], "GB/s", None),
    ]
    print(f"{machine}\n{'':36}{'verified':>12}{'ceiling':>12}")
    for name, ours, ceiling, unit, target in rows:
        verdict = "" if target is None else f"target {target:.0%}: {'met' if ours >= target * ceiling else 'MISSED'}"
        print(f"{name:36}{ours / 1e9:12,.1f}{ceiling / 1e9:12,.1f} {unit:8}{ours / ceiling:6.0%}  {verdict}")
    print(f"memory covered: {memory.buffer_bytes / memory.free_bytes:.0%} of {memory.free_bytes / GIB:.1f} GiB free")
    print(f"tiny launches: {rate_of([compute.work['launches']], 'launches'):,.0f} a second")
    sys.exit(any(target and ours < target * ceiling for _, ours, ceiling, _, target in rows))


if __name__ == "__main__":
    main()
