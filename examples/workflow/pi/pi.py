"""The steps of flow.toml. `count` holds a GPU slot but computes on the CPU, so it runs anywhere."""

import os
import random
import sys
from array import array
from pathlib import Path

POINTS = 1 << 18


def draw(seed: str, points: str) -> None:
    Path(points).write_bytes(random.Random(int(seed)).randbytes(8 * POINTS))


def count(points: str, result: str) -> None:
    print("GPUs:", os.environ.get("CUDA_VISIBLE_DEVICES") or "none")
    values = array("I", Path(points).read_bytes())
    inside = sum(x * x + y * y < 1 << 64 for x, y in zip(values[::2], values[1::2], strict=True))
    Path(result).write_text(f"{inside}\n")


def combine(*results: str) -> None:
    inside = sum(int(Path(result).read_text()) for result in results)
    print(f"{4 * inside / (POINTS * len(results)):.5f}")


if __name__ == "__main__":
    {"draw": draw, "count": count, "combine": combine}[sys.argv[1]](*sys.argv[2:])
