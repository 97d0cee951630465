"""Which node and device a chunk should take, so that the GPUs left over stay usable.

Call `Mix.cost` with the same `Group` object for one gap after another: it is then hashed once.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from cosched.core.request import Group


class Gap(NamedTuple):
    """What is free on one node."""

    cores: int
    memory_mib: int
    # (model, free thousandths) of each device with any free, sorted.
    gpus: tuple[tuple[str, int], ...]


@lru_cache(maxsize=4096)
def model_matches(wanted: str, model: str) -> bool:
    """Whole words in any case, so `a100` finds `NVIDIA A100-SXM4-40GB` and `a10` does not.

    `wanted` may hold alternatives, as in `a100|h100`.
    """

    def words(text: str) -> str:
        return " " + " ".join(re.findall(r"[^\W_]+", text.lower())) + " "

    return any(words(choice) in words(model) for choice in wanted.split("|"))


class Mix:
    """The kinds of chunk that have been asked for lately."""

    def observe(self, group: Group) -> None:
        """Call once for each group of each submitted job, before it is placed."""

    def cost(self, gap: Gap, group: Group) -> tuple[float, int] | None:
        """One chunk's cost, and the free thousandths of its first device; None if it won't fit."""
        usable = [
            free
            for model, free in gap.gpus
            if free >= group.gpu_milli
            and (group.gpu_model is None or model_matches(group.gpu_model, model))
        ]
        if (
            group.cores > gap.cores
            or (group.memory_mib or 0) > gap.memory_mib
            or group.gpus > sum(free // group.gpu_milli for free in usable)
        ):
            return None
        return sum(free for _, free in gap.gpus), min(usable) if group.gpus else 0
