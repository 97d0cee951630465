"""The work that waits only for room, for whoever can add nodes."""

from typing import NamedTuple

from cosched.core.cluster import Cluster
from cosched.core.limits import over_limit
from cosched.core.request import Request


class Demand(NamedTuple):
    """The waiting tasks of one shape."""

    request: Request
    tasks: int
    # How many of them may run at once, given their arrays' throttles.
    at_once: int
    # The mean over the tasks that have a prediction or a walltime.
    runtime_s: float | None
    # The earliest.
    deadline: float | None


def unmet_demand(cluster: Cluster) -> list[Demand]:
    """Leaves out what is held, deferred, waiting for another job, or at a queue's limit."""
    found = []
    for shape in (*cluster.queue.shapes[True], *cluster.queue.shapes[False]):
        tasks = at_once = timed = 0
        total_s = 0.0
        deadlines = []
        for lane, heaps in shape.lanes.items():
            if over_limit(cluster, lane, shape):
                continue
            for job in (entry[-1] for heap in heaps.values() for entry in heap):
                if job.next_to_start() is None:
                    continue
                spec, ready = job.spec, (job.waiting & ~job.held).bit_count()
                throttle = spec.array and spec.array.throttle
                tasks += ready
                at_once += min(ready, throttle - job.running) if throttle else ready
                if spec.walltime_s:
                    timed, total_s = timed + ready, total_s + ready * spec.walltime_s
                if spec.deadline is not None:
                    deadlines.append(spec.deadline)
        if tasks:
            runtime_s = total_s / timed if timed else None
            deadline = min(deadlines, default=None)
            found.append(Demand(shape.request, tasks, at_once, runtime_s, deadline))
    return found
