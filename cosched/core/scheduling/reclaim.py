"""Places a GPU job on cores that it takes back from borrowers.

It takes only cores that were borrowed, only from jobs of no higher priority, and at most its GPUs'
even share of the node. Each borrower must get a return within what is left of `max_frozen_s`.
"""

from collections.abc import Iterator

from cosched.core.execution import lending
from cosched.core.execution.returns import frees_no_cores_by, plan_returns
from cosched.core.resources.free_resources import FreeResources
from cosched.core.resources.placement import Part, ease, in_order, place
from cosched.core.scheduling.availability import Availability
from cosched.core.state.node import NodeAllocation
from cosched.core.state.shape import FIRST
from cosched.model.request import WHOLE_GPU, ChunkGroup

# Once it has found enough cores, it compares at most this many nodes for borrowers to freeze.
_MOST_NODES_COMPARED = 48
# A chunk with less of a GPU than this freezes nobody, or any job could ask for a sliver of one.
_LEAST_GPU_MILLI = WHOLE_GPU // 2

# The harm, the node, the cores that the job then has there, and whom that freezes.
_Step = tuple[float, str, int, lending.Returns]


def place_by_reclaiming(
    availability: Availability, among: int
) -> tuple[list[Part], dict[str, lending.Returns]] | None:
    """Takes cores back one chunk at a time, each where it does least harm, until the job fits."""
    cluster, shape, free = availability.cluster, availability.shape, availability.cluster.free
    group = min((each for each in shape.request.groups if each.gpus), key=ease)
    if shape.alone or group.gpus * group.gpu_milli < _LEAST_GPU_MILLI:
        return None
    if not (able := free.able(group, among)):
        return None
    others = free.with_cores.values() if shape.request.groups[1:] else ()
    offers = {e.node: availability.at_once(e) for e in others if free.is_among(e.node, among)}
    steps: list[_Step] = []
    # A job that outlasts any freeze can take cores only where others come free for the borrower.
    latest = availability.now + cluster.policy.max_frozen_s - cluster.grace_s
    outlasts = availability.now + availability.candidate.length[1] > latest
    for compared, resources in enumerate(free.resources_of(able)):
        if compared >= _MOST_NODES_COMPARED and len(steps) >= 2 * group.count:
            break
        is_short = outlasts and resources.cores < group.cores
        if is_short and frees_no_cores_by(cluster, resources.node, latest):
            continue
        offers[resources.node] = availability.at_once(resources)
        if resources.freezable_cores:
            steps += _steps(availability, group, offers[resources.node])
    cluster.work += 20 * len(offers)
    freezes: dict[str, lending.Returns] = {}
    unaided = {name: offer.cores for name, offer in offers.items()}
    for _, name, cores, returns in sorted(steps, key=lambda step: step[:3]):
        if cores > offers[name].cores:
            offers[name], freezes[name] = (
                offers[name].offering(cores, offers[name].memory_mib),
                returns,
            )
            if parts := place(shape.request, in_order(list(offers.values()))):
                for part in parts:
                    unaided[part.node] -= part.chunks * part.group.cores
                return parts, {name: each for name, each in freezes.items() if unaided[name] < 0}
    return None


def _steps(availability: Availability, group: ChunkGroup, offer: FreeResources) -> Iterator[_Step]:
    """Yields a step for each further chunk that the node could hold."""
    cluster, shape, now = availability.cluster, availability.shape, availability.now
    node, hardware = cluster.nodes[offer.node], offer.hardware
    reservations = cluster.timeline.by_node.get(offer.node, ())
    # A freeze puts off the borrower's end, which a job that is ahead may be waiting for.
    if any(FIRST < each.order < availability.candidate.order for each in reservations):
        return
    free_cores = availability.usable(node.resources).cores
    able = sorted(lending.borrowers(node, shape.priority), key=_harm)
    most = offer.offering(free_cores + sum(alloc.borrowed for alloc in able), offer.memory_mib)
    for chunks in range(offer.capacity(group) + 1, min(group.count, most.capacity(group)) + 1):
        cores, gpu_milli = chunks * group.cores, chunks * group.gpus * group.gpu_milli
        even_share = gpu_milli * len(hardware.cores) // (len(hardware.gpus) * WHOLE_GPU)
        if not 0 < (missing := cores - free_cores) <= even_share:
            continue
        taken = cores, now + availability.candidate.length[1]
        for victims in _choices(able, missing):
            cluster.work += 30
            # One that could resume at once is not in the way, or only until a stopping job is gone.
            planned = plan_returns(cluster, node, victims, now, taken) or ()
            returns = [(alloc, resumes_by) for alloc, resumes_by in planned if resumes_by > now]
            freed = sum(len(alloc.share.cores) for alloc, _ in returns)
            if 0 < cores - node.resources.cores <= freed:
                harm = sum(_harm(alloc) * (1 + resumes_by - now) for alloc, resumes_by in returns)
                yield harm, offer.node, cores, returns
                break


def _choices(able: list[NodeAllocation], cores: int) -> Iterator[list[NodeAllocation]]:
    """Yields sets of borrowers that have borrowed this many cores: single ones, then several."""
    yield from ([alloc] for alloc in able if alloc.borrowed >= cores)
    several = []
    for alloc in able:
        several.append(alloc)
        if (cores := cores - alloc.borrowed) <= 0:
            if several[1:]:
                yield several
            return


def _harm(alloc: NodeAllocation) -> float:
    """A large job leaves more cores idle, and one that has been frozen before has had its turn."""
    return len(alloc.share.cores) * (600 + alloc.task.frozen_s)
