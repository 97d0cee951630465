"""A cluster from its stored records. Every node is unreachable until its agent speaks."""

from collections.abc import Iterable, Mapping

from cosched.core import dependencies, lifecycle
from cosched.core.cluster import Cluster, Defaults
from cosched.core.job import Job, State
from cosched.core.node import Node, NodeRecord


def restore(
    defaults: Defaults,
    next_number: int,
    nodes: Iterable[NodeRecord],
    jobs: Mapping[int, Job],
    now: float,
) -> Cluster:
    """`jobs` holds every job that has not ended, and every job that those depend on."""
    cluster = Cluster(defaults, next_number)
    for record in nodes:
        cluster.install(Node(record))
    cluster.jobs = {number: job for number, job in sorted(jobs.items()) if not job.ended}
    for job in list(cluster.jobs.values()):
        for task in job.live.values():
            if task.state is State.RUNNING:
                lifecycle.occupy(cluster, task)
        if all(dependency.on.job in jobs for dependency in job.spec.dependencies):
            dependencies.attach(cluster, job, jobs, now)
        else:
            reason = "the record of a job that it depends on is damaged"
            lifecycle.drop(cluster, job, job.indices, reason, now)
        cluster.queue.offer(job)
    return cluster
