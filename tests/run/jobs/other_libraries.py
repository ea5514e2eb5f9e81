"""A silent loop of GPU calls that each take a fraction of a second and little power. Usage: other_libraries.py NAME"""

import os
import sys
import time

SPIN = 'extern "C" __global__ void spin() { long long began = clock64(); while (clock64() - began < 500000000); }'


def with_jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    scan = jax.jit(lambda x: jax.lax.scan(lambda y, _: (jax.numpy.tanh(y @ x), None), x, None, length=30_000)[0])
    matrix = jax.numpy.ones((64, 64))
    return lambda: scan(matrix).block_until_ready()


def with_cupy():
    import cupy

    kernel = cupy.RawKernel(SPIN, "spin")
    return lambda: (kernel((1,), (1,), ()), cupy.cuda.Device().synchronize())


call = {"jax": with_jax, "cupy": with_cupy}[sys.argv[1]]()
call()
end = time.monotonic() + 14
while time.monotonic() < end:
    call()
