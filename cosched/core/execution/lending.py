"""Takes lent cores back by moving or freezing their borrowers, and thaws those again.

A borrower is a freezable job that was given cores beside a free GPU. While it is frozen it keeps
its memory, its walltime stops, and cores are reserved for its return. Cores change hands here at
once; `orders` ensures that on the node they are released before they are taken.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from cosched.core.execution import lifecycle, orders
from cosched.core.execution.returns import FreeCores
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.core.state.node import Node, NodeAllocation
from cosched.model.attempt import AllocatedResources
from cosched.model.hardware import Gpu
from cosched.model.spec import JobId

# Jobs to freeze, each with the time by which it resumes.
Returns = Sequence[tuple[NodeAllocation, float | None]]


def would_borrow(cluster: Cluster, job: Job, node: Node, cores: int) -> int:
    """Returns how many cores of headroom a job borrows if it takes this many on this node."""
    if not (cluster.policy.lend and job.may_freeze):
        return 0
    walltimes_s = (each.spec.walltime_s for each in (job, *(t.job for t in node.allocs.values())))
    if cluster.headroom.typical_walltime_s == math.inf and not any(walltimes_s):
        # Nothing could bound a freeze, so its cores must not pass for lent.
        return 0
    free = node.resources
    lent = free.freezable_cores + free.evictable_cores
    kept = max(0, free.free_gpus * cluster.headroom.for_one_gpu(free)[0] - lent)
    return max(0, cores - max(0, free.cores - kept))


def cores_back_soon(cluster: Cluster, node: Node, now: float) -> int:
    """Estimates how many cores a typical GPU job could take from borrowers on this node."""
    most_s = cluster.policy.max_frozen_s - cluster.grace_s
    if cluster.headroom.typical_walltime_s <= most_s:
        return len(node.cores)
    return node.cores_freed_by(now + most_s)


def borrowers(node: Node, priority: int) -> list[NodeAllocation]:
    """Returns the running borrowers that can give cores to a job of this priority now."""
    return [
        t
        for t in node.allocs.values()
        if t.borrowed and t.confirmed >= 0 and not t.frozen and t.job.spec.priority <= priority
    ]


def filler_in_the_way(node: Node, priority: int, *, wants_gpus: bool) -> NodeAllocation | None:
    """A filler of higher priority that a job might displace if it started on this node."""
    for filler in _above(node, priority):
        if filler.share.filling and filler.task.verdict is None:
            cores = set(() if filler.frozen else filler.share.cores)
            if cores & node.free_cores:
                return filler
            if wants_gpus and (
                filler.share.gpu_milli.keys() & node.resources.gpu_milli.keys()
                or any(cores.intersection(t.share.cores) for t in borrowers(node, priority))
            ):
                return filler
    return None


def _above(node: Node, priority: int) -> list[NodeAllocation]:
    return [alloc for alloc in node.allocs.values() if alloc.job.spec.priority > priority]


def freeze(cluster: Cluster, returns: Returns, reason: str, now: float) -> None:
    allocs = [alloc for alloc, _ in returns]
    with cluster.changing(allocs, now):
        for alloc, resumes_by in returns:
            alloc.task.frozen_at, alloc.task.resumes_by, alloc.task.reason = now, resumes_by, reason
    for alloc in allocs:
        orders.revise(cluster, alloc, was_frozen=False)
        cluster.save_task(alloc.task)
        cluster.queue.freed[alloc.share.node] = None


def make_way(
    cluster: Cluster, node: Node, gpus: Sequence[Gpu], cores: int, priority: int, now: float
) -> None:
    """Move borrowers off the cores beside these GPUs, as far as other free cores allow."""
    near = {core for gpu in gpus for core in gpu.near_cores}
    if not near:
        return
    in_the_way = [t for t in borrowers(node, priority) if near.intersection(t.share.cores)]
    for alloc in sorted(in_the_way, key=lambda t: len(t.share.cores)):
        missing = node.topology.rounded(min(cores, len(near)) - len(node.free_cores & near))
        elsewhere = node.free_cores - near
        if missing <= 0 or not elsewhere:
            return
        old = alloc.share.cores
        whole = elsewhere | (set(old) - near)
        if len(whole) >= len(old):
            new = node.topology.choose_like(whole, old)
        else:
            given = set(node.topology.choose(near.intersection(old), min(missing, len(elsewhere))))
            taken = node.topology.choose(elsewhere, len(given))
            new = tuple(sorted((set(old) - given).union(taken)))
        move(cluster, alloc, replace(alloc.share, cores=new), now)


def thaw(cluster: Cluster, now: float) -> None:
    """Thaws the jobs whose cores are free, unless that would delay another job's return.

    Each other return is brought forward as far as the walltimes now allow.
    """
    nodes: dict[Node, list[NodeAllocation]] = {}
    for alloc in cluster.frozen:
        node, resumes_by = cluster.nodes[alloc.share.node], alloc.task.resumes_by
        if (node in cluster.touched or resumes_by is None or resumes_by <= now) and (
            alloc.awaits_thaw and alloc.task.verdict is None
        ):
            nodes.setdefault(node, []).append(alloc)
            # The job in its way is in its grace period. Its cores stay reserved meanwhile.
            if (late := cluster.timeline.return_of(alloc)) and late.start < now:
                late.start, late.end = now, late.end + now - late.start
    for node, frozen in nodes.items():
        frozen.sort(key=lambda each: (each.task.resumes_by or math.inf, each.job.number))
        # One job's thaw can make room for the return of another.
        while any(_advance(cluster, node, alloc, now) for alloc in frozen if alloc.frozen):
            pass


def _advance(cluster: Cluster, node: Node, alloc: NodeAllocation, now: float) -> bool:
    """Thaws a job, or gives it an earlier return. Returns whether it did either."""
    task, count = alloc.task, len(alloc.share.cores)
    # It has no return yet if it was a filler, or if a release before 0.5.0 froze it.
    planned_at = math.inf if task.resumes_by is None else task.resumes_by
    at = FreeCores(cluster, node, [alloc], now).first_return(alloc, now)
    reachable = node.connected and not node.written_off
    if reachable and node.resources.cores >= count and min(at, planned_at) <= now:
        cores = node.topology.choose_like(node.free_cores, alloc.share.cores)
        move(cluster, alloc, replace(alloc.share, cores=cores), now)
    elif at < planned_at:
        with cluster.changing([alloc], now):
            task.resumes_by = at
        cluster.save_task(task)
        cluster.queue.freed[alloc.share.node] = None
    else:
        return False
    return True


def displace(cluster: Cluster, share: AllocatedResources, taker: JobId, now: float) -> None:
    """Freezes or requeues the fillers on these cores and GPUs, before another job takes them."""
    for filler in cluster.nodes[share.node].fillers() if cluster.fillers else ():
        if filler.task.id == taker:
            continue
        if filler.share.gpu_milli.keys() & share.gpu_milli.keys():
            requeue(cluster, filler, f"job {taker} took the GPU that it was filling", now)
        elif not filler.frozen and set(filler.share.cores).intersection(share.cores):
            freeze_or_requeue(
                cluster, filler, f"job {taker} took the cores that it was filling", now
            )


def freeze_or_requeue(
    cluster: Cluster,
    alloc: NodeAllocation,
    reason: str,
    now: float,
    resumes_by: float | None = None,
) -> None:
    """Freezes a job. One that has yet to start is requeued instead, and loses no work."""
    if alloc.confirmed < 0:
        requeue(cluster, alloc, reason, now)
    elif alloc.task.verdict is None:
        cluster.note(alloc.task, f"It was frozen: {reason}.", now)
        freeze(cluster, [(alloc, resumes_by)], reason, now)


def requeue(cluster: Cluster, alloc: NodeAllocation, reason: str, now: float) -> None:
    if alloc.task.verdict is None:
        cluster.note(alloc.task, f"It was requeued: {reason}.", now)
        lifecycle.preempt(cluster, alloc.task, f"requeued: {reason}", now)


def move(cluster: Cluster, alloc: NodeAllocation, share: AllocatedResources, now: float) -> None:
    """Thaws or moves a job onto this share of the same node."""
    task, was_frozen = alloc.task, alloc.frozen
    if not share.filling:
        displace(cluster, share, task.id, now)
    with cluster.changing([alloc], now):
        task.end_freeze(now)
        task.reason = ""
        alloc.apart = False
        alloc.take(share, now)
    orders.revise(cluster, alloc, was_frozen=was_frozen)
    cluster.queue.freed[share.node] = None
    cluster.save_task(task)
