"""The GPU-style solver: in each step one thread works on the host, then waits for the device.

With a GPU, the device runs the demo's CUDA kernel. Without one, its time is a sleep.
"""

import sys
import time
from collections.abc import Callable
from ctypes import c_uint32

import numpy as np

from cosched.demo import cuda, kernel
from cosched.demo.program import report

_HOST_STREAMS = 1 << 16
_THREADS_PER_BLOCK = 256


def solve(steps: int, host_work: int, on_device: Callable[[], None]) -> tuple[bool, dict]:
    seeds = np.arange(_HOST_STREAMS, dtype=np.uint32)
    states = seeds.copy()
    host_s = device_s = 0.0
    for _ in range(steps):
        began = time.monotonic()
        for _ in range(host_work):
            np.multiply(states, np.uint32(kernel.MULTIPLIER), out=states)
            np.add(states, np.uint32(kernel.INCREMENT), out=states)
        handed_over = time.monotonic()
        on_device()
        host_s += handed_over - began
        device_s += time.monotonic() - handed_over
    right = np.array_equal(states, kernel.jump(seeds, steps * host_work))
    return right, {"host_s": host_s, "device_s": device_s}


def main(device: str, steps: int, host_work: int, device_work: int) -> int:
    """`device_work` counts the kernel's iterations, or else microseconds."""
    if device == "sleep":
        right, times = solve(steps, host_work, lambda: time.sleep(device_work / 1e6))
        return report(right, device=None, **times)
    seeds = np.arange(kernel.STREAMS, dtype=np.uint32)
    with cuda.first_device() as context:
        code, address = context.compile(kernel.PTX, "advance"), context.upload(seeds.tobytes())
        numbers = (len(seeds), device_work, kernel.MULTIPLIER, kernel.INCREMENT)
        launch = -(-len(seeds) // _THREADS_PER_BLOCK), _THREADS_PER_BLOCK
        arguments = [address, *map(c_uint32, numbers)]
        right, times = solve(steps, host_work, lambda: context.run(code, *launch, arguments))
        states = np.frombuffer(context.download(address, seeds.nbytes), dtype=np.uint32)
    right &= np.array_equal(states, kernel.jump(seeds, steps * device_work))
    return report(right, device=context.name, **times)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
