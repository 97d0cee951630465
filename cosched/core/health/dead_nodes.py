"""Decides when the jobs of an unreachable node count as ended ("written off").

Silence alone proves nothing, since the node may only be cut off. An attempt is written off when its
permit has run out (see `permits`), when the node has been fenced, or when an administrator sets the
unreachable node down. One that will not be rerun is also written off after a long silence. It is
billed up to the node's last message. All waits count in the daemon's uptime.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from cosched.core.execution import lifecycle, permits
from cosched.core.state.cluster import Cluster
from cosched.core.state.node import Node, NodeAllocation
from cosched.model.attempt import AttemptId, Ending
from cosched.model.job import JobRecord, State, Task

# Multiples of `node_timeout`: before a node is fenced, and before a job stops waiting for it.
FENCE_AFTER, GIVE_UP_AFTER = 4, 10
# With this many nodes silent and none heard, it is likelier the daemon that is cut off.
_MANY_NODES = 3
# Agents report every two seconds, so a shorter `node_timeout` is no margin.
_LEAST_MARGIN_S = 4


def review(cluster: Cluster, now: float, spared: Collection[str] = ()) -> None:
    """Writes off what is due on silent nodes. Call about once a second.

    `spared` are nodes whose agents are alive, but have been rejected by the daemon.
    """
    silent = _silent(cluster)
    cut_off = (
        len(silent) == len(cluster.nodes) and sum(bool(n.allocs) for n in silent) >= _MANY_NODES
    )
    for node in silent:
        if node.silent_since is None or cut_off or node.record.name in spared:
            node.silent_since = cluster.uptime_s
        if node.allocs and node.record.last_word_at is None:
            node.record.last_word_at = _last_word_at(cluster, node, now)
            cluster.save_node(node)
        for alloc in list(node.allocs.values()):
            _review_attempt(cluster, node, alloc, now)


def write_off_in_s(cluster: Cluster, node: Node, alloc: NodeAllocation) -> float | None:
    """Seconds until the attempt is written off if the node stays silent, or None for never."""
    task, timeout_s, silent_s = alloc.task, cluster.node_timeout_s, silence_s(cluster, node)
    waits, margin_s = [], max(timeout_s, _LEAST_MARGIN_S)
    if (left_s := permits.left_s(cluster, task)) is not None:
        # The margin is for a launch that was long on its way, and for the kill.
        waits.append(max(left_s, -silent_s) + margin_s)
    elif task.adjustment:
        pass  # Its node may not have heard of its walltime, and a suspension has no end.
    elif not alloc.share.filling and (run_s := permits.longest_run_s(cluster, alloc.job, task)):
        # An older supervisor's clock may have started at any time before the silence.
        waits.append(run_s + margin_s - silent_s)
    script_ended = task.shares[0].node not in task.occupied
    if task.verdict not in (None, State.PENDING) and (script_ended or not waits):
        # No other attempt will follow, so none can overlap.
        waits.append(GIVE_UP_AFTER * timeout_s - silent_s)
    return min(waits, default=None)


def silence_s(cluster: Cluster, node: Node) -> float:
    return 0 if node.silent_since is None else cluster.uptime_s - node.silent_since


def write_off(
    cluster: Cluster, node: Node, why: str, now: float, attempts: Iterable[AttemptId] | None = None
) -> None:
    """Ends these attempts, or all on the node, as lost. Each is requeued if it allows that."""
    ending = Ending("lost", message=why, age_s=max(0, now - _last_word_at(cluster, node, now)))
    for attempt in list(node.allocs if attempts is None else attempts):
        task = node.allocs[attempt].task
        if task.shares[0].node == node.record.name:
            task.written_off_on = node.record.name
        lifecycle.vacate(cluster, node, attempt, ending, now)


def ended_late(
    cluster: Cluster, node: Node, attempt: AttemptId, ending: Ending, now: float
) -> None:
    """Takes the ending of a written-off attempt, so that a job that completed is not rerun."""
    job = cluster.jobs.get(attempt.task.job)
    task = job.live.get(attempt.task) if job else None
    if not (job and task and (ending.cause, ending.exit_code) == ("exited", 0)):
        return
    if task.attempt != attempt or task.written_off_on != node.record.name:
        return
    outcome = State.COMPLETED, f"it completed while {node.record.name} was unreachable"
    if task.state is State.PENDING:
        lifecycle.end_waiting(cluster, job, task, outcome, 0, now)
    elif task.verdict in (State.PENDING, State.LOST):
        (task.verdict, task.reason), task.exit_code = outcome, 0
        cluster.save_task(task)


def amend(cluster: Cluster, record: JobRecord, task: Task, ending: Ending) -> bool:
    """Gives a lost task the outcome that its batch host now reports. Returns whether it did.

    Its bill stays as it was, and so does whatever followed for the jobs that depend on it.
    """
    if task.state is not State.LOST or (state := lifecycle.outcome_of(ending)) is None:
        return False
    task.state, task.exit_code = state, ending.exit_code
    task.reason = ending.message or f"it ended while {task.written_off_on} was unreachable"
    record.tally = dict(Counter(record.tally) + Counter([state]) - Counter([State.LOST]))
    if ending.exit_code is not None:
        record.exit_code = max(record.exit_code or 0, ending.exit_code)
    if job := cluster.jobs.get(record.number):
        if state is State.COMPLETED:
            job.mark_succeeded_after_all(task.id.task or 0)
        cluster.save_job(job)
        cluster.save_task(task)
    return True


def to_fence(cluster: Cluster) -> list[Node]:
    """Returns the long-silent nodes that hold jobs, or none if most nodes fell silent too."""
    silent = [node for node in _silent(cluster) if node.record.lease is None]
    heard = sum(node.connected for node in cluster.nodes.values())
    wait_s = FENCE_AFTER * cluster.node_timeout_s
    due = [node for node in silent if node.allocs and silence_s(cluster, node) >= wait_s]
    if not due or len(cluster.nodes) == 1:
        return due
    longest_s = max(silence_s(cluster, node) for node in due) + wait_s
    together = sum(
        bool(node.allocs)
        or (node.record.drain_reason is None and silence_s(cluster, node) <= longest_s)
        for node in silent
    )
    return due if together <= heard else []


def _silent(cluster: Cluster) -> list[Node]:
    return [node for node in cluster.nodes.values() if not node.connected]


def _review_attempt(cluster: Cluster, node: Node, alloc: NodeAllocation, now: float) -> None:
    task, name = alloc.task, node.record.name
    wait_s = write_off_in_s(cluster, node, alloc)
    if wait_s is not None and wait_s <= 0:
        write_off(cluster, node, "the node stopped responding", now, [task.attempt])
    elif (
        task.verdict is None
        and silence_s(cluster, node) >= GIVE_UP_AFTER * cluster.node_timeout_s
        and any(cluster.nodes[other].connected for other in task.occupied)
    ):
        # This frees its other nodes. It is requeued only once this one is settled too.
        outcome = lifecycle.after_loss(alloc.job, task, f"{name}: the node stopped responding")
        lifecycle.stop(cluster, task, *outcome, now)


def _last_word_at(cluster: Cluster, node: Node, now: float) -> float:
    return node.record.last_word_at or node.heard_at or cluster.listened_until or now
