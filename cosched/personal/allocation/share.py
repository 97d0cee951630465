"""A node's grant as real CPUs, memory and GPUs, whether or not the site confines the job."""

import os
import zlib
from collections.abc import Callable, Sequence

import psutil

from cosched.personal.allocation.grant import NodeGrant


def choose_cpus(
    node: NodeGrant,
    job: str,
    allowed: Sequence[int],
    installed: int,
    busy_percent: Callable[[], Sequence[float]],
) -> list[int]:
    """`allowed` is this process's affinity mask, in order, out of `installed` CPUs."""
    if len(allowed) <= node.cores:
        return list(allowed)
    if len(allowed) == installed:
        named = dict.fromkeys(allowed[position % installed] for position in node.cpu_positions)
        if len(named) >= node.cores:
            return sorted(list(named)[: node.cores])
        # So that two allocations which start on one idle node are unlikely to choose alike.
        start = zlib.crc32(os.fsencode(job)) % (installed // node.cores) * node.cores
        allowed = [*allowed[start:], *allowed[:start]]
    quarters = dict(enumerate(percent // 25 for percent in busy_percent()))
    return sorted(sorted(allowed, key=lambda cpu: quarters.get(cpu, 0))[: node.cores])


def memory_mib(node: NodeGrant, installed_cpus: int) -> int:
    """Where none was granted, the cores' share of the node's."""
    share = min(1, node.cores / installed_cpus)
    return node.memory_mib or max(1, int(psutil.virtual_memory().total * share) >> 20)


def visible_gpus(node: NodeGrant, given: str | None) -> str:
    """`given` is the scheduler's CUDA_VISIBLE_DEVICES. Leaving it unset would offer every GPU."""
    if given:
        return ",".join(given.split(",")[: node.gpus])
    return ",".join(map(str, node.gpu_indices or range(node.gpus)))
