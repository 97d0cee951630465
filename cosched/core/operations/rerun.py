"""Queues ended tasks again under their ids, and with them the jobs that their failure cancelled.

A job that had ended meets the site's present rules as if it were new, and goes to the back of the
queue. Its earlier attempts stay in its history, and stay billed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from cosched.base.bitset import as_bytes, bitset
from cosched.base.errors import BadInputError, CoschedError, DeniedError
from cosched.core.execution import billing, dependencies, learning
from cosched.core.operations import accounts, rules
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.model.job import Caller, State, Task
from cosched.model.reason import cancelled_by
from cosched.model.spec import JobId, JobSpec


def rerun(
    cluster: Cluster,
    job: Job,
    tasks: Sequence[Task],
    dropped: int,
    caller: Caller,
    parents: Mapping[int, Job],
    now: float,
    *,
    awaited: bool,
) -> None:
    """Queues these ended tasks, and the `dropped` ones, which have no records. Or raises.

    `parents` holds the jobs that it depends on, as far as they are still on record. `awaited` is
    whether an unfinished job may depend on it.
    """
    record, spec = job.record, job.spec
    if record.started_at is not None:
        # Those that have left the history were met when it first ran.
        known = tuple(each for each in spec.dependencies if each.on.job in parents)
        spec = replace(spec, dependencies=known)
    wanted = dropped | bitset([task.id.task or 0 for task in tasks])
    if not (able := wanted & ~dependencies.doomed(spec, parents, wanted)):
        raise BadInputError(
            f"job {job.number} could never start, since a job that it depends on has ended the "
            "wrong way; requeue that one, or change the dependency with `cosched alter --after`"
        )
    tasks, dropped = [task for task in tasks if able & task.bit], dropped & able
    if job.ended:
        requested = rules.requested_of(record, cluster.policy)
        if record.started_at is not None:
            requested = replace(requested, account=spec.account)
        spec = rules.derive(cluster, spec, requested, record.owner.name, now)
        rules.check_fits(cluster, spec.request)
    check(cluster, job, spec, tasks, dropped, caller)
    # Only then can it close a circle. Each job of a returning chain would otherwise walk it all.
    if job.ended and awaited:
        dependencies.check_no_circle(cluster, job, spec)
    cluster.queue.withdraw(job)
    job.respecify(spec)
    reopen(cluster, job, tasks, dropped, caller, now)
    learning.predict(cluster, job)
    dependencies.detach(cluster, job)
    dependencies.attach(cluster, job, parents, now)
    cluster.defer(job, now)
    cluster.queue.offer(job)


def check(
    cluster: Cluster, job: Job, spec: JobSpec, tasks: Sequence[Task], dropped: int, caller: Caller
) -> None:
    """Raises unless these tasks may be queued again, with this spec."""
    record = job.record
    reasons = [task.reason for task in tasks] + [record.drop_reason] * bool(dropped)
    if not caller.admin and {cancelled_by(each) for each in reasons} - {"", record.owner.name}:
        raise DeniedError(
            f"an administrator cancelled job {job.number}, so only one can requeue it"
        )
    for task in tasks:
        _check_gone(cluster, task)
    if spec.singleton and job.ended:
        uid, names = record.owner.uid, cluster.jobs_by_name
        if (later := names.latest_before(cluster.next_number, uid, spec.name) or 0) > job.number:
            raise CoschedError(
                f"job {job.number} is a singleton, and job {later} of the same name would not wait "
                "for it; submit it again"
            )
    count = job.waiting_count + job.running + len(tasks) + dropped.bit_count()
    accounts.check_room(cluster, spec, record.owner.name, job.number, count)


def _check_gone(cluster: Cluster, task: Task) -> None:
    """An attempt that was to be the last may have been given up with no proof of its end."""
    closing = task.trail and task.trail.closing
    for share in task.shares if closing and closing.lost_at is not None else ():
        node = cluster.nodes.get(share.node)
        if node and (task.attempt in node.written_off or not (node.connected or node.record.down)):
            raise CoschedError(
                f"job {task.id} may still be running on {share.node}; wait until that node is "
                "back, or until an administrator has set it down"
            )


def reopen(
    cluster: Cluster,
    job: Job,
    tasks: Sequence[Task],
    dropped: int,
    caller: Caller,
    now: float,
) -> None:
    """Makes ended tasks wait again. Call while the job is out of the queue, after `check`."""
    record = job.record
    if job.ended:
        record.ended_at, record.refusal = None, ""
        record.held_by = "administrator" if record.held_by == "administrator" else None
        cluster.jobs[job.number] = job
        cluster.jobs_by_name.add(job)
        for progress in (cluster.progressed, cluster.reviews):
            if job.number in progress:
                progress[job.number] = job
    if not job.waiting_count:
        record.queued = None
    mask = dropped | bitset([task.id.task or 0 for task in tasks])
    ended = Counter([task.state for task in tasks]) + Counter(
        {State.CANCELLED: dropped.bit_count()}
    )
    record.tally = dict(Counter(record.tally) - ended)
    record.dropped = as_bytes(int.from_bytes(record.dropped, "little") & ~dropped)
    record.drop_reason = record.drop_reason if record.dropped else ""
    record.never_ready = as_bytes(job.never_ready & ~mask)
    record.reopened = True
    job.mark_reopened(mask)
    if not job.failed:
        record.exit_code = 0 if job.succeeded else None
    for task in tasks:
        _reopen_task(task, f"requeued by {caller.user.name}", now)
        job.live[task.id] = task
        cluster.save_task(task)
    job.set_held(job.held | bitset([task.id.task or 0 for task in tasks if task.held_by]))
    cluster.save_job(job)


def _reopen_task(task: Task, reason: str, now: float) -> None:
    task.reason = reason
    if task.shares:
        task.note(now, f"Its last attempt ended as {task.state}.")
        billing.return_to_queue(task, task.ended_at or now, requeued_at=now)
    task.state, task.exit_code, task.ended_at, task.written_off_on = State.PENDING, None, None, None
    task.node_faults, task.refused_on = 0, ()


def ended_tasks(job: Job, target: JobId) -> int:
    """Returns the ended tasks that a requeue stands for.

    Of a whole array those are the tasks that did not complete, unless every task did. While some
    run, it stands only for those.
    """
    if target.task is not None:
        return job.mask(target) & (job.succeeded | job.failed)
    return 0 if job.running else job.failed or job.succeeded * job.ended
