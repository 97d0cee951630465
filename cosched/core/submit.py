"""Accepting a job. One that could never start is refused here, and blocks nobody."""

from collections.abc import Mapping

from msgspec.structs import replace

from cosched.core import dependencies
from cosched.core.cluster import Cluster
from cosched.core.errors import BadInputError, CoschedError
from cosched.core.job import Caller, Job, JobRecord
from cosched.core.placement import place
from cosched.core.request import Request
from cosched.core.shortage import never_fits
from cosched.core.spec import MAX_WARNINGS, JobSpec
from cosched.core.units import MAX_MEMORY_MIB

DEFAULT_QUEUE = "default"
_MEMORY_PER_CORE_MIB = 2048
_MAX_REMEMBERED_SHAPES = 10_000


def submit(
    cluster: Cluster, spec: JobSpec, caller: Caller, parents: Mapping[int, Job], now: float
) -> Job:
    """`parents` holds each job that the spec depends on, ended or not, if it exists."""
    if not cluster.nodes:
        raise CoschedError("the cluster has no nodes yet; start an agent first")
    spec = _complete(cluster, spec, caller)
    if not is_feasible(cluster, spec.request):
        raise BadInputError(
            f"the job could never start: {never_fits(cluster.installed, spec.request)}"
        )
    dependencies.check(spec, parents)
    record = JobRecord(cluster.next_number, caller.user, spec, now, "owner" if spec.hold else None)
    cluster.next_number += 1
    job = cluster.jobs[record.number] = Job(record)
    cluster.save_job(job)
    dependencies.attach(cluster, job, parents, now)
    cluster.queue.offer(job)
    return job


def is_feasible(cluster: Cluster, request: Request) -> bool:
    """Whether the request fits once the cluster is empty and every node is back."""
    if request not in cluster.feasible:
        if place(cluster.installed, request) is None:
            return False
        if len(cluster.feasible) >= _MAX_REMEMBERED_SHAPES:
            cluster.feasible.clear()
        cluster.feasible.add(request)
    return True


def _complete(cluster: Cluster, spec: JobSpec, caller: Caller) -> JobSpec:
    """Fill in the defaults, and hold the job to what its owner may ask."""
    warnings = []
    if spec.queue not in (None, DEFAULT_QUEUE):
        warnings.append(f"there is no queue {spec.queue!r}; the job is in the default queue")
    priority = spec.priority if caller.admin else min(0, spec.priority)
    if priority != spec.priority:
        warnings.append("only an administrator can raise a priority above 0; the job has 0")
    per_core_mib = _memory_per_core_mib(cluster)
    groups = tuple(
        replace(g, memory_mib=g.memory_mib or min(g.cores * per_core_mib, MAX_MEMORY_MIB))
        for g in spec.request.groups
    )
    return replace(
        spec,
        request=replace(spec.request, groups=groups),
        walltime_s=spec.walltime_s or cluster.defaults.walltime_s,
        priority=priority,
        queue=DEFAULT_QUEUE,
        warnings=(*spec.warnings, *warnings)[-MAX_WARNINGS:],
    )


def _memory_per_core_mib(cluster: Cluster) -> int:
    if cluster.defaults.memory_per_core_mib:
        return cluster.defaults.memory_per_core_mib
    if cluster.least_memory_per_core_mib is None:
        rooms = cluster.installed.rooms.values()
        cluster.least_memory_per_core_mib = min(r.memory_mib // len(r.cores) for r in rooms)
    return max(1, min(_MEMORY_PER_CORE_MIB, cluster.least_memory_per_core_mib))
