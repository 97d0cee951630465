"""Decides what an attempt is billed for, and records it.

An attempt is billed from its start until it has left its last node. One that loses a node is
billed only to the last word from that node, and one that never ran is not billed. Fair share
charges as time goes by, so what it charged beyond that is refunded.
"""

import math

from msgspec.structs import replace

from cosched.core.state.cluster import Cluster
from cosched.core.state.fairshare import charged_cores
from cosched.core.state.limits.budgets import hourly_cost, month_of
from cosched.core.state.node import NodeAllocation
from cosched.model.attempt import AllocatedResources, Ending
from cosched.model.job import JobRecord, State, Task
from cosched.model.task_history import Closing, Holding, PastAttempt, TaskHistory

_LAUNCH_FAULTS = ("node_fault", "user_fault")


def share_ended(cluster: Cluster, alloc: NodeAllocation, ending: Ending, now: float) -> float:
    """Bills a share that has left `task.occupied`. After the last, returns the attempt's end."""
    task, record, share = alloc.task, alloc.job.record, alloc.share
    started_at = task.started_at or 0
    left_at = max(started_at, now - ending.age_s)
    task.end_freeze(now)
    cluster.stranding.charge(share.node, now)
    _refund(cluster, record, task, share, left_at, now, now)
    usual = ending.cause not in (*_LAUNCH_FAULTS, "lost", "evicted")
    if usual and len(task.shares) == 1:
        _cut(task, left_at)
        _bill(cluster, record, task, share, started_at, left_at, now)
        return left_at
    closing = task.closing()
    closing.left_at[share.node] = left_at
    if ending.cause in _LAUNCH_FAULTS:
        closing.ran = False
    elif ending.cause == "lost":
        closing.lost_at = min(left_at, left_at if closing.lost_at is None else closing.lost_at)
    if ending.cause == "evicted":
        closing.cause = closing.cause or ("PREEMPTED" if share.filling else "REQUEUED")
    elif not usual:
        closing.cause = closing.cause or "NODE_FAIL"
    if task.occupied:
        _bill(cluster, record, task, share, started_at, left_at, now)
        return left_at
    ended_at = max(closing.left_at.values()) if closing.lost_at is None else closing.lost_at
    if not closing.ran:
        ended_at, task.measured = started_at, None
    for each in task.shares:
        until = closing.left_at.get(each.node, ended_at)
        _refund(cluster, record, task, each, ended_at, until, now)
    _cut(task, ended_at)
    for each in task.shares:
        billed_to = closing.left_at.get(each.node) if each.node != share.node else None
        _bill(cluster, record, task, each, billed_to or started_at, ended_at, now)
    closing.left_at, closing.gpus_measured = {}, None
    if task.trail == TaskHistory(closing=Closing()):
        task.trail = None
    return ended_at


def return_to_queue(task: Task, ended_at: float, requeued_at: float | None = None) -> None:
    """Moves a task's attempt to its history, and makes it pending. A suspended one is held."""
    history = task.history()
    task.unrun += bool(history.closing and not history.closing.ran)
    history.add_attempt(replace(latest_attempt(task, ended_at), requeued_at=requeued_at))
    for freeze in task.freezes:
        history.add_freeze(*freeze)
    history.closing = task.measured = None
    task.freezes = ()
    task.frozen_s = task.filled_s = task.cpu_s = task.peak_memory_mib = 0
    task.held_by = "administrator" if task.suspended else task.held_by
    task.state, task.verdict, task.adjustment = State.PENDING, None, None
    task.shares, task.exit_code, task.started_at = (), None, None


def latest_attempt(task: Task, ended_at: float) -> PastAttempt:
    """The attempt that the task's own fields describe, up to that time."""
    started_at = task.started_at or 0
    closing = (task.trail and task.trail.closing) or Closing()
    reported = closing.ran and (task.exit_code is not None or task.cpu_s > 0)
    return PastAttempt(
        started_at,
        max(started_at, ended_at),
        tuple(map(Holding.of, task.shares)),
        task.frozen_for(ended_at),
        task.running_for(ended_at) if task.shares[0].filling else task.filled_s,
        task.measured,
        cause=closing.cause or "REQUEUED",
        exit_code=task.exit_code,
        cpu_s=round(task.cpu_s, 3) if reported else None,
        peak_memory_mib=task.peak_memory_mib if reported else None,
        memory_mib=sum([share.memory_mib for share in task.shares]),
        ran=closing.ran,
    )


def _cut(task: Task, ended_at: float) -> None:
    """Drop the frozen, filled, stranded and idle time that lies after the attempt's end."""
    if task.trail and task.trail.stranded:
        task.stranded_gpu_s = max(0, task.stranded_gpu_s - task.trail.stranded.cut(ended_at))
    if task.trail:
        for accrual in filter(None, (task.trail.stranded_for_memory, task.trail.idle)):
            accrual.cut(ended_at)
    if not (task.freezes or task.filled_s):
        return
    kept = tuple((at, min(s, ended_at - at)) for at, s in task.freezes if at < ended_at)
    dropped_s = sum(s for _, s in task.freezes) - sum(s for _, s in kept)
    elapsed_s = ended_at - (task.started_at or 0)
    task.freezes, task.frozen_s = kept, min(max(0, task.frozen_s - dropped_s), elapsed_s)
    task.filled_s = min(task.filled_s, elapsed_s - task.frozen_s)


def _bill(
    cluster: Cluster,
    record: JobRecord,
    task: Task,
    share: AllocatedResources,
    since: float,
    until: float,
    now: float,
) -> None:
    """Bills the accounts for a share, or refunds them if `until` is the earlier time.

    Frozen time is free, and so is any beyond the walltime.
    """
    policy, spec, started_at = cluster.policy, record.spec, task.started_at or 0
    if not (accounts := policy.account_path(spec.account)):
        return
    before_s, after_s = (
        min(max(0, at - started_at - task.frozen_s), task.walltime_s(spec) or math.inf)
        for at in (since, until)
    )
    node = cluster.nodes.get(share.node)
    cost = hourly_cost(policy.rates_in(spec.queue), share, node.record.hardware if node else None)
    hours = cost * (after_s - before_s) / 3600
    for usage in cluster.ledger.budgets.bill(accounts, month_of(started_at), hours, now):
        cluster.effects.usage[usage.name] = usage


def _refund(
    cluster: Cluster,
    record: JobRecord,
    task: Task,
    share: AllocatedResources,
    since: float,
    until: float,
    now: float,
) -> None:
    """Refunds fair share. A filler was charged only for memory, and a frozen job for no cores."""
    if until <= since:
        return
    cores = charged_cores(share)
    gpu_milli = 0 if share.filling else sum(share.gpu_milli.values())
    refunds = [((cores, gpu_milli, share.memory_mib), since, until)]
    for at, seconds in task.freezes:
        if (start := max(since, at)) < (end := min(until, at + seconds)):
            refunds.insert(0, ((-cores, 0, 0), start, end))
    for held, start, end in refunds:
        user, account = record.owner.name, record.spec.account
        for usage in cluster.fair_share.refund(user, account, held, start, end, now):
            cluster.effects.usage[usage.name] = usage
