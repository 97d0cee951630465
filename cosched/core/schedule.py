"""A scheduling pass: start what fits, by priority and then age.

A job that does not fit is passed over and holds no reservation.
"""

from itertools import islice

from cosched.core import dependencies, lifecycle
from cosched.core.cluster import Cluster
from cosched.core.placement import place

# Work, not time, bounds a pass, so that a run can be repeated exactly.
PLACEMENTS_PER_PASS = 1000


def schedule(cluster: Cluster, now: float) -> None:
    """Call again soon while `cluster.queue.restless`."""
    dependencies.propagate(cluster, now)
    for job in islice(cluster.queue.in_order(), PLACEMENTS_PER_PASS):
        task_id = job.next_to_start()
        assert task_id is not None
        if shares := place(cluster.free, job.spec.request):
            lifecycle.start(cluster, job, task_id, shares, now)
        else:
            cluster.queue.sleep(job.spec.request)
    dependencies.propagate(cluster, now)
