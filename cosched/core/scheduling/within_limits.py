"""The pass's part in limits: it lets jobs through again, and puts guaranteed jobs first."""

import math
from collections.abc import Sequence
from itertools import islice

from cosched.core.resources.placement import Part
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.core.state.limits.budgets import month_of, start_of
from cosched.core.state.limits.ledger import PLACEMENT, Reached
from cosched.core.state.limits.sizes import placed_size
from cosched.core.state.shape import Shape

# More than any priority or delay is worth.
_AHEAD_S = 1e11
# How many of an account's waiting jobs are considered for its guarantee, oldest first.
_MOST_CONSIDERED = 200


def lift_limits(cluster: Cluster, now: float) -> None:
    """Returns to the queue the lines that are no longer at their limit."""
    queue, ledger = cluster.queue, cluster.ledger
    ledger.now = now
    if ledger.active and ledger.month != (month := month_of(now)):
        ledger.month = month
        queue.eased.update(queue.limited)
    if queue.freed and PLACEMENT in queue.limited:
        queue.eased.add(PLACEMENT)
    while queue.eased:
        for line in list(queue.limited.get(key := queue.eased.pop(), ())):
            job, size = line.job, cluster.size_of(line.shape)
            if not ledger.still_holds(key, job.record.owner.name, job.spec, size):
                queue.let_through(line)


def next_renewal(cluster: Cluster) -> float:
    """Returns when a budget that jobs wait for may next be renewed."""
    accounts = cluster.policy.accounts
    waits = any(
        isinstance(key, str) and key in accounts and accounts[key].budget_period
        for key in cluster.queue.limited
    )
    return start_of(cluster.ledger.month + 1) if waits else math.inf


def favour_guaranteed(cluster: Cluster) -> bool:
    """Moves the jobs that fit in an unused guarantee ahead of all others, and the rest back.

    Returns whether it moved any.
    """
    guarantees, queue, moved = cluster.ledger.guarantees, cluster.queue, False
    if not guarantees.changed:
        return False
    considered: dict[Job, None] = {}
    while guarantees.changed:
        name = guarantees.changed.pop()
        if guarantees.unused(name) > 0 or name in guarantees.favouring:
            guarantees.favouring.discard(name)
            jobs = guarantees.waiting[name].values()
            considered.update(dict.fromkeys(islice(jobs, _MOST_CONSIDERED)))
    entries = [queue.entries[job.number] for job in considered if job.number in queue.entries]
    cluster.work += 3 * len(entries)
    unused: dict[str, int] = {}
    for usual, entry in sorted((queue.order.of(each.job, each.shape), each) for each in entries):
        names, milli = guarantees.over(entry.job.spec.account), entry.shape.gpu_milli
        fits = any(milli <= unused.setdefault(name, guarantees.unused(name)) for name in names)
        fits = fits and not cluster.over_limit(entry.job, entry.shape)
        for name in names if fits else ():
            guarantees.favouring.add(name)
            unused[name] = unused.get(name, guarantees.unused(name)) - milli
        if fits != (entry.order[0] < usual[0] - _AHEAD_S / 2):
            queue.move(entry, (usual[0] - _AHEAD_S * fits, usual[1]))
            moved = True
    return moved


def exceeded_by(cluster: Cluster, job: Job, shape: Shape, parts: Sequence[Part]) -> Reached | None:
    """Returns the limit that a job exceeds on this placement, by taking more than its least."""
    size = placed_size(shape.request, parts, cluster.nodes)
    if size == cluster.size_of(shape):
        return None
    return cluster.ledger.reached(job.record.owner.name, job.spec, size)


def smaller_nodes(cluster: Cluster, parts: Sequence[Part]) -> int:
    """Returns the nodes that have fewer cores or less memory than the placement's largest."""
    nodes = cluster.installed.node_resources
    most = max((nodes[part.node].cores, nodes[part.node].memory_mib) for part in parts)
    cluster.work += len(nodes)
    return cluster.free.bits(
        [name for name, node in nodes.items() if node.cores < most[0] or node.memory_mib < most[1]]
    )
