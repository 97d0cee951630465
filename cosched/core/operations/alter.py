"""Changes a submitted job. A refusal changes nothing.

A job that waits is held to the same rules as at submit. Once a task runs, the nodes have acted on
the spec, so only its walltime can change, and what they never see again. A job that was cancelled
because a dependency failed waits again when it is given other dependencies.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from cosched.base.errors import BadInputError, CoschedError, DeniedError
from cosched.core.execution import adjustments, dependencies, learning, singleton
from cosched.core.operations import accounts, queues, rerun, rules, submit
from cosched.core.operations.control import check_may_touch
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.model.alteration import Alteration
from cosched.model.attempt import Adjustment
from cosched.model.job import Caller, Requested, State, Task
from cosched.model.spec import JobId, JobSpec

_LABELS = frozenset({"name", "comment"})
_HARMLESS = _LABELS | {"throttle"}
WHILE_RUNNING = _HARMLESS | {"walltime_s"}
_WORDS = {
    "walltime_s": "walltime",
    "begin_at": "start time",
    "request": "resources",
    "freezable": "consent to be frozen",
}


def alter(
    cluster: Cluster,
    job: Job,
    target: JobId,
    alteration: Alteration,
    caller: Caller,
    parents: Mapping[int, Job],
    now: float,
    cancelled: Sequence[Task] = (),
) -> list[str]:
    """Applies an alteration, and returns warnings.

    `parents` holds the jobs that its dependencies name, and `cancelled` the records of the tasks
    that it `repairs`.
    """
    with cluster.queue.changing(job):
        return _alter(cluster, job, target, alteration, caller, parents, now, cancelled)


def _alter(
    cluster: Cluster,
    job: Job,
    target: JobId,
    alteration: Alteration,
    caller: Caller,
    parents: Mapping[int, Job],
    now: float,
    cancelled: Sequence[Task],
) -> list[str]:
    given = {field: value for field, value in asdict(alteration).items() if value is not None}
    _check_alterable(job, target, given, caller)
    spec, requested = _altered(job, given), _requested(cluster, job, given, caller)
    if alteration.walltime_s and job.running:
        return _retime(cluster, job, target, spec, requested, alteration.walltime_s, caller, now)
    if given.keys() <= _HARMLESS:
        _respecify(cluster, job, spec, requested)
    else:
        spec = rules.derive(cluster, spec, requested, job.record.owner.name, now)
        rules.check_fits(cluster, spec.request)
        if (spec.queue, spec.qos, spec.account) != (job.spec.queue, job.spec.qos, job.spec.account):
            accounts.check_room(cluster, spec, job.record.owner.name, job.number, job.waiting_count)
        relinks = alteration.dependencies is not None or bool(alteration.singleton)
        if relinks:
            spec = singleton.linked(cluster, spec, job.record.owner.uid, job.number)
            parents = _checked_parents(cluster, job, spec, parents)
        if repairs(job, alteration):
            dropped = job.never_ready & int.from_bytes(job.record.dropped, "little")
            rerun.check(cluster, job, spec, cancelled, dropped, caller)
        cluster.queue.withdraw(job)
        if repairs(job, alteration):
            rerun.reopen(cluster, job, cancelled, dropped, caller, now)
        _respecify(cluster, job, spec, requested)
        job.record.refusal = ""
        learning.predict(cluster, job)
        if alteration.request:
            submit.observe(cluster, job)
        if relinks:
            dependencies.detach(cluster, job)
            dependencies.attach(cluster, job, parents, now)
        cluster.defer(job, now)
    cluster.save_job(job)
    cluster.queue.offer(job)
    if not given.keys() <= _HARMLESS:
        submit.warn_of_deadline(cluster, job, now)
    return []


def repairs(job: Job, alteration: Alteration) -> bool:
    """Whether the alteration brings back tasks that were cancelled because a dependency failed."""
    return alteration.dependencies is not None and bool(job.record.never_ready)


def _retime(
    cluster: Cluster,
    job: Job,
    target: JobId,
    spec: JobSpec,
    requested: Requested,
    walltime_s: int,
    caller: Caller,
    now: float,
) -> list[str]:
    """Changes the walltime of running tasks, and of later attempts if the rules allow them that.

    So an administrator can take an attempt past `max_time`, and a job never waits with more.
    """
    running = [task for task in job.live_tasks(job.mask(target)) if task.state is State.RUNNING]
    tasks = [task for task in running if task.verdict is None] or running
    beyond, timed = [], replace(spec, walltime_s=walltime_s)
    try:
        rules.derive(cluster, spec, requested, job.record.owner.name, now)
    except BadInputError as error:
        if target.task is None and job.waiting_count:
            advice = "; to lengthen only a task that runs, name it"
            raise BadInputError(f"{error}{advice}") from None
        beyond = [f"only this attempt gets the new walltime, since {error}"]
    warnings = adjustments.set_walltime(cluster, tasks, walltime_s, caller, now)
    if target.task is None:
        if beyond:
            timed, requested = spec, rules.requested_of(job.record, cluster.policy)
        allocs = [cluster.nodes[n].allocs[task.attempt] for task in running for n in task.occupied]
        cluster.queue.withdraw(job)
        with cluster.changing(allocs, now):
            # Those that are ending keep theirs, which their bills depend on.
            for task in (task for task in running if task.verdict is not None):
                last = task.adjustment or Adjustment()
                task.adjustment = replace(last, walltime_s=task.walltime_s(job.spec))
                cluster.save_task(task)
            _respecify(cluster, job, timed, requested)
        learning.predict(cluster, job)
        cluster.save_job(job)
        cluster.queue.offer(job)
    return beyond + warnings


def _respecify(cluster: Cluster, job: Job, spec: JobSpec, requested: Requested) -> None:
    cluster.jobs_by_name.remove(job)
    job.record.requested = requested
    job.respecify(spec)
    cluster.jobs_by_name.add(job)


def _check_alterable(job: Job, target: JobId, given: Mapping[str, Any], caller: Caller) -> None:
    check_may_touch(caller, job, target, "alter")
    if job.ended and not ("dependencies" in given and job.record.never_ready):
        raise CoschedError(f"job {target} has already ended")
    task = job.live.get(target)
    retimes = given.keys() == {"walltime_s"} and task and task.state is State.RUNNING
    if target.task is not None and not retimes:
        raise BadInputError(
            f"an array's tasks share their settings, but for the walltime of one that runs; alter "
            f"job {job.number}"
        )
    if "throttle" in given and not job.spec.array:
        raise BadInputError(f"job {target} is not an array, so it has no throttle")
    if "singleton" in given and "dependencies" not in given:
        raise BadInputError("give the job's other dependencies too, even if there are none")
    if job.running and (fixed := [_WORDS.get(f, f) for f in given if f not in WHILE_RUNNING]):
        raise CoschedError(
            f"job {target} is running, so its {' and '.join(fixed)} cannot change; only its name, "
            "its comment, its walltime and an array's throttle can"
        )
    has_run = job.record.started_at is not None
    if has_run and given.get("account", job.spec.account) != job.spec.account:
        raise CoschedError(
            f"job {target} has already run and been billed, so its account cannot change; "
            "cancel it and submit it again"
        )


def _altered(job: Job, given: Mapping[str, Any]) -> JobSpec:
    """Changes the fields that no rule touches."""
    derived = ("freezable", *Requested.__struct_fields__)
    fields = {field: value for field, value in given.items() if field not in derived}
    if job.spec.array and "throttle" in fields:
        fields["array"] = replace(job.spec.array, throttle=fields.pop("throttle") or None)
    if "dependencies" in fields:
        fields.setdefault("singleton", False)
    if fields.get("name", job.spec.name) != job.spec.name:
        fields["program"] = 0
    if "begin_at" in fields:
        fields["begin_at"] = fields["begin_at"] or None
    return replace(job.spec, **fields)


def _requested(cluster: Cluster, job: Job, given: Mapping[str, Any], caller: Caller) -> Requested:
    """Returns what the job now asks for. It refuses what submit only warns of."""
    requested = rules.requested_of(job.record, cluster.policy)
    fields = {field: given[field] for field in given.keys() & Requested.__struct_fields__}
    if not given.keys() <= _HARMLESS:
        queues.check_exists(cluster.policy, given.get("queue", job.spec.queue))
    if job.record.started_at is not None:
        fields["account"] = job.spec.account
    if "priority" in given:
        if given["priority"] > 0 and not caller.admin:
            raise DeniedError(rules.PRIORITY_DENIED)
        fields["priority_granted"] = given["priority"] > 0
    if "freezable" in given:
        others = (name for name in requested.switches if name not in ("freezable", "no_freeze"))
        fields["switches"] = (*others, "freezable" if given["freezable"] else "no_freeze")
    if not caller.admin:
        _check_stays_set(job, requested, given)
    elif caller.user.uid != job.record.owner.uid:
        fields["set_by_admin"] = tuple(sorted({*requested.set_by_admin, *given} - _LABELS))
    return rules.shared(replace(requested, **fields))


def _check_stays_set(job: Job, requested: Requested, given: Mapping[str, Any]) -> None:
    """Refuses to undo what an administrator set. The owner may still ask for less."""
    limits = {
        "priority": requested.priority,
        # `adjustments` keeps the owner from lengthening a job that runs.
        "walltime_s": ((not job.running or job.waiting_count) and requested.walltime_s) or math.inf,
        "throttle": (job.spec.array and job.spec.array.throttle) or math.inf,
    }
    for field in (field for field in given if field in requested.set_by_admin):
        asked = (given[field] or math.inf) if field == "throttle" else given[field]
        if field not in limits or asked > limits[field]:
            verb = "raise" if field in limits else "change"
            raise DeniedError(
                f"an administrator set job {job.number}'s {_WORDS.get(field, field)}, so only an "
                f"administrator can {verb} that"
            )


def _checked_parents(
    cluster: Cluster, job: Job, spec: JobSpec, named: Mapping[int, Job]
) -> dict[int, Job]:
    numbers = {dependency.on.job for dependency in spec.dependencies}
    parents = {n: parent for n in numbers if (parent := cluster.jobs.get(n) or named.get(n))}
    dependencies.check(spec, parents)
    dependencies.check_no_circle(cluster, job, spec)
    return parents
