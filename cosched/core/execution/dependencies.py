"""Holds back jobs until the jobs that they depend on allow them to start.

Nothing here is stored: it all follows from the parents' tasks. A job whose dependency can no
longer be met is cancelled, so that nothing waits for it for ever. `rerun` can bring it back.
"""

from collections.abc import Mapping

from cosched.base.bitset import as_bytes, bitset
from cosched.base.errors import BadInputError
from cosched.core.execution import lifecycle, singleton
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.model.job import State
from cosched.model.spec import Dependency, JobSpec


def check_no_circle(cluster: Cluster, job: Job, spec: JobSpec) -> None:
    """Raises if, with this spec, the job would wait for one that waits for it.

    A dependency that is met counts too: once its job is requeued, a restart finds it unmet.
    """
    numbers = {dependency.on.job for dependency in spec.dependencies}
    if job.number in numbers:
        raise BadInputError(f"job {job.number} cannot depend on itself")
    seen: set[int] = set()
    for first in sorted(numbers):
        frontier = [first]
        while frontier:
            if (number := frontier.pop()) == job.number:
                raise BadInputError(
                    f"job {first} already waits for job {job.number}, so neither could start"
                )
            if number not in seen and (parent := cluster.jobs.get(number)) and parent.waiting:
                seen.add(number)
                frontier += [*parent.unmet, *(each.on.job for each in parent.spec.dependencies)]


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
        if unmet := job.unmet.get(number):
            follows = any(d.on.task is not None or d.kind in ("after", "aftercorr") for d in unmet)
            cluster.dependents[number].add(job.number, follows=follows)


def detach(cluster: Cluster, job: Job) -> None:
    for number in job.unmet:
        cluster.dependents[number].discard(job.number)
        job.set_gate(number, None)
    job.unmet.clear()


def doomed(spec: JobSpec, parents: Mapping[int, Job], tasks: int) -> int:
    """Returns those of these tasks whose dependencies can no longer be met."""
    lost = 0
    for dependency in spec.dependencies:
        parent = parents.get(dependency.on.job)
        if parent and _pairs_tasks(spec, dependency, parent):
            lost |= tasks & parent.failed
        elif parent is None or _met(dependency, parent) is False:
            return tasks
    return lost


def propagate(cluster: Cluster, now: float, most: int) -> int:
    """Release or cancel the dependents of every job that has moved on, and theirs in turn.

    Returns how many of `most` it could still have looked at. The rest wait in `cluster.reviews`.
    """
    reviews = cluster.reviews
    while True:
        while cluster.progressed:
            number, parent = cluster.progressed.popitem()
            if number in cluster.dependents:
                failed = any(state is not State.COMPLETED for state in parent.record.tally)
                cluster.dependents[number].note(ended=parent.ended, failed=failed)
                reviews[number] = parent
        if not (reviews and most):
            return most
        parent = reviews[next(reversed(reviews))]
        dependents = cluster.dependents[parent.number]
        if (due := dependents.next_due()) is None:
            del reviews[parent.number]
            if parent.ended:
                del cluster.dependents[parent.number]
            continue
        most -= 1
        if (job := cluster.jobs.get(due)) and parent.number in job.unmet:
            _review(cluster, job, parent, now)
            singleton.wait_on(cluster, job, parent)
            cluster.queue.offer(job)
        if not job or parent.number not in job.unmet:
            dependents.discard(due)


def _review(cluster: Cluster, job: Job, parent: Job, now: float) -> None:
    job.set_gate(parent.number, None)
    unmet = []
    for dependency in job.unmet[parent.number]:
        if _pairs_tasks(job.spec, dependency, parent):
            _cancel(cluster, job, parent.failed, dependency, now)
            met: bool | None = None if job.waiting & ~parent.succeeded else True
        elif (met := _met(dependency, parent)) is False:
            _cancel(cluster, job, job.indices, dependency, now)
        if met is None:
            unmet.append(dependency)
    if not unmet:
        del job.unmet[parent.number]
        return
    job.unmet[parent.number] = unmet
    if all(_pairs_tasks(job.spec, dependency, parent) for dependency in unmet):
        job.set_gate(parent.number, job.indices & ~parent.succeeded)


def _cancel(cluster: Cluster, job: Job, tasks: int, dependency: Dependency, now: float) -> None:
    if tasks := tasks & job.waiting:
        job.record.never_ready = as_bytes(job.never_ready | tasks)
        lifecycle.drop(cluster, job, tasks, _never(dependency), now)


def _pairs_tasks(spec: JobSpec, dependency: Dependency, parent: Job) -> bool:
    """`aftercorr` pairs the tasks of two arrays. Elsewhere it means `afterok`."""
    arrays = spec.array is not None and parent.spec.array is not None
    return dependency.kind == "aftercorr" and arrays and dependency.on.task is None


def _met(dependency: Dependency, parent: Job) -> bool | None:
    """Whether the dependency is met. False if it never can be, and None if that is still open."""
    if dependency.on.task is not None and dependency.on in parent.live:
        return (dependency.kind == "after" and parent.live[dependency.on].attempts > 0) or None
    mask = parent.mask(dependency.on)
    if dependency.on.task is None:
        failed, ended = bool(parent.failed), parent.ended
    else:
        failed = bool(parent.failed & mask)
        ended = failed or bool(parent.succeeded & mask)
    match dependency.kind:
        case "after":
            if dependency.on.task is None and parent.waiting_count > len(parent.live):
                return None
            requeued = bitset([task.id.task or 0 for task in parent.live.values() if task.attempts])
            return not parent.waiting & mask & ~requeued or None
        case "afterany":
            return ended or None
        case "afternotok":
            return failed if ended else None
        case "afterok" | "aftercorr":
            return False if failed else ended or None


def _never(dependency: Dependency) -> str:
    outcome = "succeeded" if dependency.kind == "afternotok" else "did not succeed"
    return f"it depends ({dependency.kind}) on job {dependency.on}, which {outcome}"
