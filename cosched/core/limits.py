"""A queue's limits on what one user runs at a time."""

from cosched.core.cluster import Cluster
from cosched.core.queue import Lane, Shape
from cosched.core.request import WHOLE_GPU, Request
from cosched.core.units import plural


def over_limit(cluster: Cluster, lane: Lane, shape: Shape) -> str | None:
    """The limit that starting one more such job would pass."""
    if not cluster.policy.queues:
        return None
    rules, key = cluster.policy.queue(lane.queue), (lane.user, lane.queue)
    if rules.max_cores is not None:
        cores = cluster.cores_in_queue[key] + cores_held(cluster, shape.request)
        if cores > rules.max_cores:
            return plural(rules.max_cores, "core")
    gpu_milli = cluster.gpus_in_queue[key] + shape.gpu_milli
    if shape.gpu_milli and rules.max_gpus is not None and gpu_milli > rules.max_gpus * WHOLE_GPU:
        return plural(rules.max_gpus, "GPU")
    return None


def cores_held(cluster: Cluster, request: Request) -> int:
    """An exclusive job holds whole nodes, and is counted by the smallest that could take it."""
    if not request.exclusive:
        return request.cores
    able = (r for r in cluster.installed.rooms.values() if any(map(r.capacity, request.groups)))
    return max(request.cores, (request.nodes or 1) * min((room.cores for room in able), default=0))
