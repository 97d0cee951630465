"""Takes a task from pending through running to ended.

A task stays running, and keeps each share, until that share's node reports it clean. The first
outcome decided (`Task.verdict`) stands, so a cancel that races with an exit frees everything once.
"""

from cosched.base.bitset import bitset
from cosched.core.execution import billing, learning, orders, permits
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.core.state.node import Node, NodeAllocation
from cosched.model.attempt import AllocatedResources, AttemptId, Ending, Measured
from cosched.model.job import State, Task
from cosched.model.spec import JobId

# How often a job may lose its node before it is no longer requeued.
MAX_NODE_FAULTS = 5

# The state that a task is to end in, and why. PENDING is a requeue.
Outcome = tuple[State, str]


def start(
    cluster: Cluster, job: Job, task_id: JobId, shares: tuple[AllocatedResources, ...], now: float
) -> Task:
    earlier = job.task(task_id)
    task = job.live[task_id] = Task(
        task_id,
        State.RUNNING,
        attempts=max(earlier.attempts, job.record.attempt_floor) + 1,
        node_faults=earlier.node_faults,
        unrun=earlier.unrun,
        refused_on=earlier.refused_on,
        stranded_gpu_s=earlier.stranded_gpu_s,
        events=earlier.events,
        trail=earlier.trail,
        shares=shares,
        occupied={share.node for share in shares},
        started_at=now,
        adjustable=all(cluster.nodes[share.node].obeys_adjustments for share in shares),
    )
    permits.issue(cluster, job, task)
    job.mark_started(task_id.task or 0)
    job.running += 1
    if job.record.started_at is None:
        job.record.started_at = now
        cluster.save_job(job)
    for alloc in occupy(cluster, job, task, now):
        orders.send(cluster, alloc)
    cluster.save_task(task)
    cluster.queue.started(job)
    cluster.progressed[job.number] = job
    return task


def occupy(cluster: Cluster, job: Job, task: Task, now: float) -> list[NodeAllocation]:
    """Creates the allocations of a running task, at its start or after the daemon's restart."""
    allocs = [NodeAllocation(job, task, s) for s in task.shares if s.node in task.occupied]
    for alloc in allocs:
        cluster.admit(alloc, now)
    if task.revision:
        cluster.nodes[task.shares[0].node].yielding.add(task.attempt)
    if len(task.shares) > 1 and task.verdict is None:
        cluster.unready[task.attempt] = {share.node for share in task.shares[1:]}
    return allocs


def node_ready(cluster: Cluster, attempt: AttemptId, node: str) -> None:
    """Notes that a node is ready. After the last, the script is launched on the batch host."""
    if node in cluster.unready.get(attempt, ()):
        cluster.unready[attempt].remove(node)
        if not cluster.unready[attempt]:
            del cluster.unready[attempt]
            batch_host = cluster.nodes[cluster.task_of(attempt)[1].shares[0].node]
            alloc = batch_host.allocs[attempt]
            orders.send(cluster, alloc, launched=alloc.confirmed >= 0)


def stop(cluster: Cluster, task: Task, outcome: State, reason: str, now: float) -> None:
    """Sets a running task's outcome, and stops it. Only a cancel replaces one: a requeue."""
    if task.verdict is None or (task.verdict, outcome) == (State.PENDING, State.CANCELLED):
        allocs = [cluster.nodes[node].allocs[task.attempt] for node in sorted(task.occupied)]
        task.verdict, task.reason, task.stopped_at = outcome, reason, now
        cluster.unready.pop(task.attempt, None)
        cluster.save_task(task)
        for alloc in allocs:
            cluster.mark_ending(alloc, now)
            orders.send(cluster, alloc)


def preempt(cluster: Cluster, task: Task, reason: str, now: float) -> None:
    """Requeues a running task for another job's sake, unless its outcome is already decided."""
    if task.verdict is None:
        closing = task.closing()
        closing.cause = closing.cause or "PREEMPTED"
        stop(cluster, task, State.PENDING, reason, now)


def vacate(
    cluster: Cluster,
    node: Node,
    attempt: AttemptId,
    ending: Ending,
    now: float,
    outcome: Outcome | None = None,
) -> None:
    """Frees a node that the attempt has left. `outcome` replaces the one that `ending` implies."""
    alloc = node.allocs[attempt]
    job, task, name = alloc.job, alloc.task, node.record.name
    cluster.dismiss(alloc, now)
    cluster.queue.freed[name] = None
    orders.let_go(cluster, node, alloc)
    if alloc.share.filling:
        task.filled_s = task.running_for(now - ending.age_s)
        orders.send_held_back(cluster, node)
    _add_measured(task, alloc.share, ending.measured)
    if ending.cause == "evicted":
        task.note(now - ending.age_s, f"It was {ending.message}.")
    for sentence in ending.notes:
        task.note(now - ending.age_s, sentence)
    task.occupied.remove(name)
    ended_at = billing.share_ended(cluster, alloc, ending, now)
    task.cpu_s += ending.cpu_s
    task.peak_memory_mib += ending.peak_memory_mib
    if name == task.shares[0].node:
        task.exit_code = ending.exit_code
    if task.verdict is None:
        stop(cluster, task, *(outcome or _judge(job, task, name, ending)), now)
    elif _overrules(task, ending, now):
        task.verdict, task.reason = _judge(job, task, name, ending)
    cluster.save_task(task)
    if task.occupied:
        return
    assert task.verdict is not None
    job.running -= 1
    if task.verdict is State.PENDING:
        billing.return_to_queue(task, ended_at)
        job.mark_requeued(task.id.task or 0)
        if task.held_by:
            job.set_held(job.held | task.bit)
    else:
        job.mark_ended(task.id.task or 0, succeeded=task.verdict is State.COMPLETED)
        _end_task(cluster, job, task, task.verdict, ended_at)
        learning.task_ended(cluster, job, task)
    _after_change(cluster, job, now)


def _add_measured(task: Task, share: AllocatedResources, measured: Measured) -> None:
    if task.measured is not None:
        closing = task.closing()
        gpus = closing.gpus_measured
        if gpus is None:
            gpus = sum(len(s.gpu_milli) for s in task.shares if s.node not in task.occupied)
        measured = task.measured.beside(measured, gpus, len(share.gpu_milli))
        closing.gpus_measured = gpus + len(share.gpu_milli)
    task.measured = measured


def _overrules(task: Task, ending: Ending, now: float) -> bool:
    """Whether an ending that arrives after the outcome was decided is the truer cause."""
    if task.verdict is State.FAILED:
        # A rank's death on another node often reaches mpirun before it reaches the daemon.
        return ending.cause == "out_of_memory"
    finished = (ending.cause, ending.exit_code) == ("exited", 0)
    before_stop = now - ending.age_s < (task.stopped_at or 0)
    if task.verdict is State.PENDING and finished:
        return True  # It finished before the stop reached it, and must not run twice.
    if task.verdict is State.LOST:
        return finished and before_stop
    ordered = task.verdict in (State.CANCELLED, State.PENDING)
    return ordered and before_stop and outcome_of(ending) is not None


def outcome_of(ending: Ending) -> State | None:
    """Returns the state of a job that ended by itself or at one of its own limits, or None."""
    if ending.cause == "exited":
        return State.FAILED if ending.exit_code else State.COMPLETED
    return {"timeout": State.TIMEOUT, "out_of_memory": State.OUT_OF_MEMORY}.get(ending.cause)


def _judge(job: Job, task: Task, node: str, ending: Ending) -> Outcome:
    if state := outcome_of(ending):
        spread = state is State.OUT_OF_MEMORY and len(task.shares) > 1
        return state, ending.message + f" on {node}" * spread
    match ending.cause:
        case "user_fault" | "node_fault":
            return State.PENDING, f"requeued unrun after a fault on {node}: {ending.message}"
        case "evicted":
            return State.PENDING, ending.message
    return after_loss(job, task, f"{node}: {ending.message}")


def after_loss(job: Job, task: Task, reason: str) -> Outcome:
    """Counts a node's failure under a task that may have run, and returns the task's outcome."""
    task.node_faults += 1
    if job.spec.requeue and task.node_faults < MAX_NODE_FAULTS:
        return State.PENDING, f"requeued after a fault on {reason}"
    return State.LOST, reason


def end_waiting(
    cluster: Cluster, job: Job, task: Task, outcome: Outcome, exit_code: int | None, now: float
) -> None:
    """Ends a requeued task, since its last attempt has turned out to be the final one."""
    state, task.reason = outcome
    job.set_held(job.held & ~task.bit)
    job.mark_started(task.id.task or 0)
    job.mark_ended(task.id.task or 0, succeeded=state is State.COMPLETED)
    task.exit_code = exit_code
    _end_task(cluster, job, task, state, now)
    _after_change(cluster, job, now)


def drop(cluster: Cluster, job: Job, mask: int, reason: str, now: float) -> None:
    """Cancel those of the tasks in `mask` that wait. Many at once get no record each."""
    mask &= job.waiting
    if not mask:
        return
    job.mark_dropped(mask)
    if mask.bit_count() == 1:
        job.task(job.task_id(mask.bit_length() - 1))
    recorded = [task for task in job.live_tasks(mask) if task.state is State.PENDING]
    for task in recorded:
        task.reason = reason
        _end_task(cluster, job, task, State.CANCELLED, now)
    if mask := mask & ~bitset([task.id.task or 0 for task in recorded]):
        record = job.record
        dropped = mask | int.from_bytes(record.dropped, "little")
        record.dropped = dropped.to_bytes(dropped.bit_length() // 8 + 1, "little")
        record.drop_reason = reason
        record.tally[State.CANCELLED] = record.tally.get(State.CANCELLED, 0) + mask.bit_count()
    _after_change(cluster, job, now)


def _end_task(cluster: Cluster, job: Job, task: Task, state: State, ended_at: float) -> None:
    task.state, task.verdict, task.ended_at = state, None, ended_at
    # An administrator's hold is kept, or the owner could cancel the task and requeue it.
    task.held_by = "administrator" if task.held_by == "administrator" else None
    del job.live[task.id]
    record = job.record
    record.tally[state] = record.tally.get(state, 0) + 1
    if task.exit_code is not None:
        record.exit_code = max(record.exit_code or 0, task.exit_code)
    cluster.save_task(task)


def _after_change(cluster: Cluster, job: Job, now: float) -> None:
    cluster.save_job(job)
    cluster.progressed[job.number] = job
    if job.ended:
        job.record.ended_at = now
        del cluster.jobs[job.number]
        cluster.jobs_by_name.remove(job)
    cluster.queue.offer(job)
