"""Cancels, holds, requeues, suspends and signals jobs, for their owner or an administrator."""

from cosched.base.bitset import as_bytes, bitset
from cosched.base.errors import CoschedError, DeniedError
from cosched.core.execution import adjustments, lifecycle
from cosched.core.state.cluster import Cluster
from cosched.core.state.effects import Signal
from cosched.core.state.job import Job
from cosched.model.alteration import Verb
from cosched.model.job import Caller, Holder, State
from cosched.model.spec import JobId, SignalTarget


def may_touch(caller: Caller, owner_uid: int) -> bool:
    return caller.admin or caller.user.uid == owner_uid


def check_may_touch(caller: Caller, job: Job, target: JobId, verb: str) -> None:
    owner = job.record.owner
    if not may_touch(caller, owner.uid):
        raise DeniedError(
            f"job {target} belongs to {owner.name}; only they or an administrator can {verb} it"
        )


def control(
    cluster: Cluster, verb: Verb, job: Job, target: JobId, caller: Caller, now: float, why: str = ""
) -> None:
    """Applies a verb to a job or one task. Repeating a cancel, hold or release is harmless."""
    check_may_touch(caller, job, target, verb)
    if verb in ("suspend", "resume") and not caller.admin:
        raise DeniedError(f"only an administrator can {verb} job {target}")
    with cluster.queue.changing(job):
        _apply(cluster, verb, job, target, caller, now, why)


def _apply(
    cluster: Cluster, verb: Verb, job: Job, target: JobId, caller: Caller, now: float, why: str
) -> None:
    mask = job.mask(target)
    if verb not in ("cancel", "drop") and not mask & ~(job.succeeded | job.failed):
        raise CoschedError(f"job {target} has already ended")
    running = [task for task in job.live_tasks(mask) if task.state is State.RUNNING]
    holder: Holder = "owner" if caller.user.uid == job.record.owner.uid else "administrator"
    by = f"by {caller.user.name}" + (f": {why}" if why else "")
    match verb:
        case "cancel" | "drop":
            reason = f"cancelled {by}"
            _keep_cancelled(cluster, job, mask)
            for task in running if verb == "cancel" else ():
                lifecycle.stop(cluster, task, State.CANCELLED, reason, now)
            lifecycle.drop(cluster, job, mask, reason, now)
        case "requeue" | "requeuehold":
            if not running:
                raise CoschedError(f"job {target} is not running, so there is nothing to requeue")
            for task in running:
                lifecycle.stop(cluster, task, State.PENDING, f"requeued {by}", now)
            if verb == "requeuehold":
                _hold(cluster, job, target, holder)
                cluster.queue.offer(job)
        case "suspend":
            if not running:
                raise CoschedError(f"job {target} is not running, so there is nothing to suspend")
            # A task that is ending does not keep the rest of its array from being suspended.
            awake = [task for task in running if task.verdict is None] or running
            adjustments.suspend(cluster, awake, by.removeprefix("by "), now)
        case "resume":
            if not any(task.suspended for task in running):
                raise CoschedError(f"job {target} is not suspended")
            adjustments.resume(cluster, running, caller.user.name, now)
        case "hold":
            if not mask & job.waiting:
                raise CoschedError(f"job {target} has already started; cancel or requeue it")
            _hold(cluster, job, target, holder)
            cluster.queue.offer(job)
        case "release":
            _release(cluster, job, target, caller)


def signal(
    cluster: Cluster, job: Job, target: JobId, number: int, to: SignalTarget, caller: Caller
) -> None:
    """Signals the running tasks, then raises if any was unreachable: signals are not kept."""
    check_may_touch(caller, job, target, "signal")
    mask = job.mask(target)
    running = [task for task in job.live_tasks(mask) if task.state is State.RUNNING]
    if not running:
        state = "has not started" if mask & job.waiting else "has already ended"
        raise CoschedError(f"job {target} {state}, so there is nothing to signal")
    missed = []
    for task in running:
        batch_host = task.shares[0].node
        if batch_host not in task.occupied:
            continue  # Its script has just ended.
        if not cluster.nodes[batch_host].connected:
            missed.append(f"job {task.id} got no signal, since {batch_host} is unreachable")
        elif task.attempt in cluster.unready:
            missed.append(f"job {task.id} got no signal, since it is still starting")
        else:
            cluster.effects.orders.append(Signal(batch_host, task.attempt, number, to))
    if missed:
        more = f"; nor did {len(missed) - 1} more of its tasks" if missed[1:] else ""
        raise CoschedError(missed[0] + more)


def _keep_cancelled(cluster: Cluster, job: Job, mask: int) -> None:
    """Keeps the tasks that a failed dependency cancelled from coming back when it is repaired."""
    if job.never_ready & mask:
        job.record.never_ready = as_bytes(job.never_ready & ~mask)
        (cluster.effects.amended if job.ended else cluster.effects.jobs)[job.number] = job.record


def _hold(cluster: Cluster, job: Job, target: JobId, holder: Holder) -> None:
    if target.task is None:
        if job.record.held_by != "administrator":
            job.record.held_by = holder
            cluster.save_job(job)
    elif (task := job.task(target)).held_by != "administrator":
        task.held_by = holder
        job.set_held(job.held | task.bit & job.waiting)
        cluster.save_task(task)


def _release(cluster: Cluster, job: Job, target: JobId, caller: Caller) -> None:
    if target.task is not None and job.record.held_by:
        raise CoschedError(
            f"the whole array is held; release job {job.number}, which frees all its tasks"
        )
    tasks = [task for task in job.live_tasks(job.mask(target)) if task.held_by]
    if not caller.admin and "administrator" in [job.record.held_by, *(t.held_by for t in tasks)]:
        raise DeniedError(f"an administrator holds job {target}, so only one can release it")
    job.record.held_by = None
    cluster.save_job(job)
    for task in tasks:
        task.held_by = None
        cluster.save_task(task)
    job.set_held(job.held & ~bitset([task.id.task or 0 for task in tasks]))
    cluster.queue.offer(job)
