"""Runs fillers on cycles that others leave, and gives them cores of their own when it can.

A filler holds only its memory, and gives even that up to a job of at least its priority that is due
to start. So measuring never changes what such a job was promised, or when. A filler waits in the
queues like any other job, and gets cores of its own only where it would as backfill, or when its
turn has come. From then on it is an ordinary job, frozen or moved only if it is a borrower.
"""

from msgspec.structs import replace

from cosched.base.units import format_duration, plural
from cosched.core.execution import filler_slots, interference, lending, lifecycle
from cosched.core.scheduling.availability import Availability
from cosched.core.state.cluster import Cluster
from cosched.core.state.eligibility import why_ineligible
from cosched.core.state.job import Job
from cosched.core.state.node import Node, NodeAllocation
from cosched.core.state.shape import BY_ORDER, LAST, BackfillWindow, Entry, Line, Shape
from cosched.model.attempt import AllocatedResources
from cosched.model.spec import JobId

# A starved filler's moves back off, since the cause may be no job, and then moving does not help.
_FIRST_BACKOFF_S, _MOST_DOUBLINGS = 60, 6
_WORK_TO_START = 100


def promote(cluster: Cluster, now: float) -> None:
    """Gives running fillers cores of their own where it can.

    Call before the queues are served, or a pending filler would displace a running one.
    """
    for node in list(cluster.touched):
        for alloc in _settled_fillers(node):
            if alloc.task.verdict is not None:
                continue
            if share := _own_share(cluster, node, alloc, now):
                cluster.note(alloc.task, "It moved to cores of its own, and is no filler now.", now)
                lending.move(cluster, alloc, share, now)
            elif _is_due(cluster, alloc, now):
                cluster.note(alloc.task, "Its turn came, so it gets the next free cores.", now)
                with cluster.changing([alloc], now):
                    alloc.take(replace(alloc.share, filling=False), now)


def fill(cluster: Cluster, now: float, work_limit: int) -> None:
    """Moves frozen and starved fillers to idle cores, and then starts new fillers.

    Only a new shape is tried on every node. Every node reports often, so each is soon tried.
    """
    shapes = cluster.queue.fillers
    nodes = list(cluster.nodes.values() if any(shapes.values()) else cluster.touched)
    shapes.update(dict.fromkeys(shapes, False))
    for node in nodes:
        if node.findings.takes_fillers:
            _move_fillers(cluster, node, now)
            while shapes and node.state == "up" and cluster.work < work_limit:
                if not _start_one(cluster, node, now):
                    break
                cluster.work += _WORK_TO_START


def share_for(availability: Availability, node: Node, job: Job) -> AllocatedResources | str:
    """Returns what the job would get on this node as a filler, or in words what is lacking."""
    cluster, now, name = availability.cluster, availability.now, node.record.name
    [group] = availability.shape.request.groups
    if why_ineligible(group, node):
        return "it may not run there"
    if not node.findings.takes_fillers:
        return "the node has no cpu cgroup, which fillers need"
    if victim := next(interference.victims(cluster, node, job.kind), None):
        return f"it would slow job {victim[0].task.id}"
    cores, needed = filler_slots.cores(node), group.count * group.cores
    if len(cores) < needed:
        hosts = filter(filler_slots.hosts, node.allocs.values())
        if node.resources.cores + sum(len(host.held_cores) for host in hosts) < needed:
            return "the jobs there do not allow fillers"
        window = format_duration(cluster.policy.slack.idle_window_s)
        return f"it needs {plural(needed, 'core')} that stayed idle for {window}"
    resources = availability.usable(node.resources)
    if (memory_mib := group.count * (group.memory_mib or 0)) > resources.memory_mib:
        return "too little memory is unallocated"
    # A reservation counts on the fillers that are here being gone.
    filled_mib = sum(filler.share.memory_mib for filler in node.fillers())
    resources = availability.unreserved(resources, now)
    if availability.meets_windows and memory_mib > resources.memory_mib:
        return "the node is reserved"
    spares = cluster.timeline.spares(name, availability.candidate, now)
    if any(spare.memory_mib < filled_mib + memory_mib for _, spare in spares):
        return "its memory is kept for a job that has a reservation"
    gpu_milli = filler_slots.gpus(cluster.policy, node, resources, group)
    if gpu_milli is None:
        return "no GPU with enough free memory is both idle and lent"
    return AllocatedResources(
        node=name,
        ranks=group.count * group.ranks,
        threads_per_rank=group.threads_per_rank,
        cores=_choose(node, cores, needed),
        memory_mib=memory_mib,
        gpu_milli=gpu_milli,
        filling=True,
    )


def _start_one(cluster: Cluster, node: Node, now: float) -> bool:
    """Starts the best filler that fits. If it outlasts a reservation, shorter ones are tried."""
    usable_cores = len(filler_slots.cores(node))
    preempting = any(top.preempted for top in cluster.top_jobs.values())
    if preempting and any(alloc.task.verdict is not None for alloc in node.allocs.values()):
        return False
    shapes = (shape for shape in cluster.queue.fillers if shape.cores <= usable_cores)
    lines = [line for shape in shapes if (line := _first_line(cluster, shape))]
    cluster.work += len(lines)
    while lines:
        lines.remove(line := min(lines, key=BY_ORDER))
        if cluster.is_outdated(line.job, now):
            continue
        availability = Availability(cluster, line, now)
        availability.borrows = False
        if isinstance(share := share_for(availability, node, line.job), AllocatedResources):
            _start(cluster, node, line.job, share, now)
            return True
        shorter = _first_line(cluster, line.shape, availability.backfill_window())
        if shorter and shorter.order > line.order:
            lines.append(shorter)
    return False


def _first_line(cluster: Cluster, shape: Shape, *windows: BackfillWindow) -> Line | None:
    within = shape.lines_within(windows)
    return next((line for line in within if not cluster.over_limit(line.job, shape)), None)


def _start(cluster: Cluster, node: Node, job: Job, share: AllocatedResources, now: float) -> None:
    task_id = job.next_to_start()
    assert task_id is not None
    task = lifecycle.start(cluster, job, task_id, (share,), now)
    cluster.note(task, f"It started as a filler on {_whose(node, share)}.", now)
    _tell_hosts(cluster, node, task_id, share, now)


def _move_fillers(cluster: Cluster, node: Node, now: float) -> None:
    starved = dict(node.findings.starved)
    for alloc in _settled_fillers(node):
        task, count = alloc.task, len(alloc.share.cores)
        may_escape = starved.get(task.attempt) == 2 * task.revision and now >= alloc.escape_at
        if not (alloc.frozen or may_escape):
            continue
        cores = filler_slots.cores(node)
        if len(cores) >= count and not any(interference.victims(cluster, node, alloc.job.kind)):
            share = replace(alloc.share, cores=_choose(node, cores, count))
            if not alloc.frozen:
                alloc.escape_at = now + _FIRST_BACKOFF_S * 2 ** min(alloc.escapes, _MOST_DOUBLINGS)
                alloc.escapes += 1
            verb = "went on" if alloc.frozen else "was starved, and moved"
            cluster.note(task, f"It {verb} as a filler on {_whose(node, share)}.", now)
            _tell_hosts(cluster, node, task.id, share, now)
            lending.move(cluster, alloc, share, now)


def _settled_fillers(node: Node) -> list[NodeAllocation]:
    """Returns the fillers whose cores can be changed now, in the order that they started."""
    if not node.connected or node.written_off:
        return []
    fillers = (t for t in node.fillers() if t.confirmed >= 0 and t.task.verdict is None)
    fillers = (t for t in fillers if not t.task.suspended)
    return sorted(fillers, key=lambda alloc: alloc.task.started_at or 0)


def _own_share(
    cluster: Cluster, node: Node, alloc: NodeAllocation, now: float
) -> AllocatedResources | None:
    """Finds a filler cores of its own. It keeps its memory and GPUs, so those must be free."""
    share, job = alloc.share, alloc.job
    if node.resources.cores < len(share.cores) or node.state != "up":
        return None
    availability = Availability(cluster, _as_queued(cluster, job), now)
    availability.borrows = availability.shape.can_freeze
    resources = availability.usable(node.resources)
    resources = availability.unreserved(resources.offering(resources.cores, share.memory_mib), now)
    if resources.cores < len(share.cores) or resources.memory_mib < share.memory_mib:
        return None
    if any(resources.gpu_milli.get(uuid, 0) < milli for uuid, milli in share.gpu_milli.items()):
        return None
    others = [t for t in node.fillers() if t is not alloc and not t.frozen]
    above = [t for t in others if t.job.spec.priority > job.spec.priority]
    for spared in (others, above):
        usable = node.free_cores.difference(*(t.share.cores for t in spared))
        if len(usable) >= len(share.cores):
            cores = node.topology.whole(node.topology.choose_like(usable, share.cores), usable)
            borrowed = lending.would_borrow(cluster, job, node, len(cores))
            return replace(share, cores=cores, filling=False, borrowed=borrowed)
    return None


def _as_queued(cluster: Cluster, job: Job) -> Entry:
    """Returns a running filler's place in the queue. It goes before its equals that still wait."""
    shape = cluster.queue.shape_of(job)
    order = cluster.order.of(job, shape) if job.record.queued else LAST
    top = cluster.top_jobs.get(shape.job_class)
    if top and top.job.spec.filler and top.job.spec.priority == shape.priority:
        order = min(order, top.reservation.order)
    return Entry(job, shape, order, job.length)


def _is_senior(cluster: Cluster, job: Job) -> bool:
    """Whether a running filler comes before the top job of its class."""
    entry = _as_queued(cluster, job)
    top = cluster.top_jobs.get(entry.shape.job_class)
    return top is None or entry.order <= top.reservation.order


def _is_due(cluster: Cluster, alloc: NodeAllocation, now: float) -> bool:
    """Whether a filler has been frozen for so long that it gets the next free cores.

    Cores that come free one at a time would otherwise never add up for a wide filler.
    """
    long_frozen = alloc.frozen and alloc.task.frozen_for(now) >= cluster.policy.max_frozen_s
    return long_frozen and not alloc.share.gpu_milli and _is_senior(cluster, alloc.job)


def _choose(node: Node, cores: list[int], count: int) -> tuple[int, ...]:
    """Takes the first `count` of these cores, from one NUMA node if it has enough."""
    for core in () if node.topology.flat else cores:
        domain = node.topology.numa_of([core])
        if len(together := [c for c in cores if c in domain]) >= count:
            return tuple(sorted(together[:count]))
    return tuple(sorted(cores[:count]))


def _owners(node: Node, share: AllocatedResources) -> dict[NodeAllocation, str]:
    """Returns the jobs whose idle cores or GPUs the share is on, each with the amount in words."""
    found = {}
    for alloc in node.allocs.values():
        cores = len(set(alloc.held_cores).intersection(share.cores))
        gpus = len(alloc.share.gpu_milli.keys() & share.gpu_milli.keys())
        parts = [plural(n, f"idle {noun}") for n, noun in ((cores, "core"), (gpus, "GPU")) if n]
        if parts and not alloc.share.filling:
            found[alloc] = " and ".join(parts)
    return found


def _whose(node: Node, share: AllocatedResources) -> str:
    parts = [f"{what} of job {owner.task.id}" for owner, what in _owners(node, share).items()]
    if free := len(node.free_cores.intersection(share.cores)):
        parts.append(plural(free, "free core"))
    return f"{node.record.name}, on {' and '.join(parts)}"


def _tell_hosts(
    cluster: Cluster, node: Node, filler: JobId, share: AllocatedResources, now: float
) -> None:
    for owner, what in _owners(node, share).items():
        cluster.note(owner.task, f"It left {what}, where job {filler} now fills in.", now)
