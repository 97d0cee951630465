"""Jobs that wait for other jobs.

Nothing here is stored: it all follows from the parents' tasks. A job whose dependency can no
longer be met is cancelled, so that nothing waits for it for ever.
"""

from collections.abc import Mapping

from cosched.core import lifecycle, singleton
from cosched.core.cluster import Cluster
from cosched.core.errors import BadInputError
from cosched.core.job import Job
from cosched.core.spec import Dependency, JobSpec


def check(spec: JobSpec, parents: Mapping[int, Job]) -> None:
    for dependency in spec.dependencies:
        parent = parents.get(dependency.on.job)
        if parent is None or not parent.mask(dependency.on):
            raise BadInputError(f"the job depends on job {dependency.on}, which does not exist")
        if spec.array and _pairs_tasks(spec, dependency, parent):
            if spec.array.indices() & ~parent.indices:
                raise BadInputError(
                    f"aftercorr pairs equal indices, but array {parent.number} lacks some of "
                    "this array's; give both the same indices, or use afterok"
                )
        elif _met(dependency, parent) is False:
            raise BadInputError(f"the job could never start: {_never(dependency)}")


def attach(cluster: Cluster, job: Job, parents: Mapping[int, Job], now: float) -> None:
    for dependency in job.spec.dependencies:
        job.unmet.setdefault(dependency.on.job, []).append(dependency)
    for number in list(job.unmet):
        _review(cluster, job, parents[number], now)
        if number in job.unmet:
            cluster.dependents.setdefault(number, set()).add(job.number)


def propagate(cluster: Cluster, now: float) -> None:
    """Release or cancel the dependents of every job that has moved on, and theirs in turn."""
    while cluster.progressed:
        _, parent = cluster.progressed.popitem()
        still_waiting = set()
        for number in sorted(cluster.dependents.pop(parent.number, ())):
            if job := cluster.jobs.get(number):
                _review(cluster, job, parent, now)
                singleton.wait_on(cluster, job, parent)
                cluster.queue.offer(job)
                if parent.number in job.unmet:
                    still_waiting.add(number)
        if still_waiting:
            cluster.dependents[parent.number] = still_waiting


def _review(cluster: Cluster, job: Job, parent: Job, now: float) -> None:
    job.gated.pop(parent.number, None)
    unmet = []
    for dependency in job.unmet.pop(parent.number):
        if _pairs_tasks(job.spec, dependency, parent):
            lifecycle.drop(cluster, job, parent.failed, _never(dependency), now)
            met: bool | None = None if job.waiting & ~parent.succeeded else True
        elif (met := _met(dependency, parent)) is False:
            lifecycle.drop(cluster, job, job.indices, _never(dependency), now)
        if met is None:
            unmet.append(dependency)
    if unmet:
        job.unmet[parent.number] = unmet
        if all(_pairs_tasks(job.spec, dependency, parent) for dependency in unmet):
            job.gated[parent.number] = job.indices & ~parent.succeeded


def _pairs_tasks(spec: JobSpec, dependency: Dependency, parent: Job) -> bool:
    """`aftercorr` pairs the tasks of two arrays. Elsewhere it means `afterok`."""
    arrays = spec.array is not None and parent.spec.array is not None
    return dependency.kind == "aftercorr" and arrays and dependency.on.task is None


def _met(dependency: Dependency, parent: Job) -> bool | None:
    """None while it is still open."""
    if dependency.on.task is not None and dependency.on in parent.live:
        return (dependency.kind == "after" and parent.live[dependency.on].attempts > 0) or None
    mask = parent.mask(dependency.on)
    failed = bool(parent.failed & mask)
    ended = not mask & ~(parent.succeeded | parent.failed)
    match dependency.kind:
        case "after":
            unstarted = parent.waiting & mask
            requeued = (task.bit for task in parent.live.values() if task.attempts)
            few = unstarted.bit_count() <= len(parent.live)
            return (few and not unstarted & ~sum(requeued)) or None
        case "afterany":
            return ended or None
        case "afternotok":
            return failed if ended else None
        case "afterok" | "aftercorr":
            return False if failed else ended or None


def _never(dependency: Dependency) -> str:
    outcome = "succeeded" if dependency.kind == "afternotok" else "did not succeed"
    return f"it depends ({dependency.kind}) on job {dependency.on}, which {outcome}"
