"""Records the progress rate of a real loop on this machine, once a second, as a line of JSON."""

import argparse
import io
import json
import os
import time
from collections.abc import Iterator

# One thread, as a job with one core would have. The library reads this when it loads.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy as np


def training() -> Iterator[int]:
    """Gradient descent. Each epoch ends with a compressed checkpoint, which is no progress."""
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(size=(512, 512)), rng.normal(size=(512, 64))
    weights = np.zeros((512, 64))
    while True:
        for _ in range(5000):
            weights -= 1e-4 * inputs.T @ (inputs @ weights - targets)
            yield 1
        for _ in range(20):
            np.savez_compressed(io.BytesIO(), inputs=inputs, weights=weights)
            yield 0


def stencil() -> Iterator[int]:
    """Memory-bound relaxation, which alternates between a coarse grid and a finer, slower one."""
    while True:
        for size, sweeps in ((900, 6000), (1100, 3000)):
            grid = np.zeros((size, size))
            grid[0] = 1
            for _ in range(sweeps):
                around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
                grid[1:-1, 1:-1] = around / 4
                yield 1


def feeding() -> Iterator[int]:
    """The host side of a GPU job: prepare a batch, then wait. The wait stands in for a kernel."""
    rng = np.random.default_rng(0)
    while True:
        for batches, wait_s in ((3000, 0.008), (500, 0.012)):
            for _ in range(batches):
                np.sort(rng.normal(size=60_000))
                time.sleep(wait_s)
                yield 1


LOOPS = {loop.__name__: loop for loop in (training, stencil, feeding)}


def record(loop: Iterator[int], seconds: int) -> list[int]:
    rates: list[int] = []
    since, steps = time.monotonic(), 0
    while len(rates) < seconds:
        steps += next(loop)
        if (elapsed_s := time.monotonic() - since) >= 1:
            rates.append(round(steps / elapsed_s))
            since, steps = since + elapsed_s, 0
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=LOOPS)
    parser.add_argument("--seconds", type=int, default=300)
    options = parser.parse_args()
    rates = record(LOOPS[options.loop](), options.seconds)
    print(json.dumps({"loop": options.loop, "steps_per_s": rates}, separators=(",", ":")))
