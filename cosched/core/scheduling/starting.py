"""Finds nodes for one job now, and starts it there."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from cosched.base.units import format_duration
from cosched.core.execution import imex_channels, interference, lending, lifecycle
from cosched.core.execution.binding import choose_gpus, make_share
from cosched.core.resources.free_resources import FreeResources
from cosched.core.resources.node_index import EVERY_NODE, NodeIndex
from cosched.core.resources.placement import Part, place
from cosched.core.scheduling import gpu_choice, node_choice, switches, within_limits
from cosched.core.scheduling.availability import Availability
from cosched.core.scheduling.reclaim import place_by_reclaiming
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.core.state.limits.ledger import PLACEMENT
from cosched.core.state.shape import Shape, Terms
from cosched.model.attempt import AllocatedResources
from cosched.model.job import Task
from cosched.model.request import WHOLE_GPU, ChunkGroup


class Placement(NamedTuple):
    parts: list[Part]
    # By node: the borrowers to freeze, each with the time by which it resumes.
    freezes: Mapping[str, lending.Returns] = {}


def might_fit(cluster: Cluster, shape: Shape, among: int = EVERY_NODE) -> bool:
    """A quick test of the free resources, whoever they are kept for. It is never wrongly false."""
    free = cluster.free
    if shape.gpu_milli > free.gpu_milli:
        return False
    groups = (group for group in shape.request.groups if group.gpus or not shape.gpu_milli)
    return all(free.able(group, shape.nodes & among, alone=shape.alone) for group in groups)


def try_start(availability: Availability, job: Job, among: int = EVERY_NODE) -> bool:
    """Starts one task of the job if it fits."""

    def find(shape: Shape) -> Placement | None:
        view = copy.copy(availability)
        view.shape = shape
        return find_placement(view, among, job.spec.preferred_hosts)

    cluster, now = availability.cluster, availability.now
    if not (found := find_placement(availability, among, job.spec.preferred_hosts)):
        return False
    if cluster.is_outdated(job, now):
        return False
    found = gpu_choice.place_on_best_model(cluster, job, availability.shape, now, find) or found
    if cluster.ledger.active and not (found := _allowed(availability, job, found)):
        return False
    task = start(cluster, job, found, now, lambda free: availability.unreserved(free, now))
    if job.trusted:
        _note_start_on_prediction(availability, job, task)
    return True


def _allowed(availability: Availability, job: Job, found: Placement) -> Placement | None:
    """Returns a placement that keeps the job within its limits, or else sets its line aside."""
    cluster, shape, among = availability.cluster, availability.shape, EVERY_NODE
    while reached := within_limits.exceeded_by(cluster, job, shape, found.parts):
        among &= within_limits.smaller_nodes(cluster, found.parts) if shape.alone else 0
        if not (among and (smaller := find_placement(availability, among))):
            if line := cluster.queue.line_of(job):
                cluster.queue.hold_back(line, PLACEMENT)
                line.misplaced = reached
            return None
        found = smaller
    return found


def _note_start_on_prediction(availability: Availability, job: Job, task: Task) -> None:
    """Notes which top job the task delays if it takes its whole walltime."""
    cluster, candidate, now = availability.cluster, availability.candidate, availability.now
    expected_s, walltime_s = job.length
    for top in cluster.top_jobs.values():
        planned = top.reservation
        passes = job.number != top.job.number and planned.order < candidate.order
        in_time = passes and now + expected_s <= planned.start < now + walltime_s
        if in_time and any(share.node in planned.holds for share in task.shares):
            sentence = (
                f"It started ahead of job {top.job.number}, since it was predicted to end "
                f"within {format_duration(job.expected_s)}."
            )
            cluster.note(task, sentence, now)


def find_placement(
    availability: Availability, among: int = EVERY_NODE, preferred: Sequence[str] = ()
) -> Placement | None:
    """Places the job on what is free now, or failing that on cores taken back from borrowers."""
    cluster, shape = availability.cluster, availability.shape
    if shape.gpu_milli > cluster.free.gpu_milli:
        return None
    if wanted := shape.terms.licenses:
        free = all(count <= cluster.timeline.licenses.free_now(name) for name, count in wanted)
        if not (free and availability.has_licenses(availability.now)):
            return None
    among &= shape.nodes & ~availability.closed(availability.now)
    for top in cluster.top_jobs.values() if availability.timeline is cluster.timeline else ():
        if among & top.full_nodes and top.reservation.binds(
            availability.candidate, availability.now
        ):
            among &= ~top.full_nodes
            availability.in_the_way[top.reservation] = None
    if shape.cores <= cluster.free.cores:
        offering = among & ~availability.fully_kept()
        crowded = (
            cluster.free.bits(interference.slowed_on(cluster, shape.kind)) if shape.kind else 0
        )
        if crowded and (parts := _place(availability, offering & ~crowded, preferred)):
            return Placement(parts)
        if shape.can_freeze and not shape.one_chunk:
            borrowing = copy.copy(availability)
            borrowing.borrows = True
            if parts := _place(borrowing, offering, preferred, one_node=True):
                return Placement(parts)
        if parts := _place(availability, offering, preferred):
            return Placement(parts)
    if (
        shape.gpu_milli
        and cluster.borrowers
        and (found := place_by_reclaiming(availability, among))
        and switches.accepts(availability, found[0])
    ):
        return Placement(*found)
    return None


def _gets_every_gpu(cluster: Cluster, job: Job) -> bool:
    """Whether an exclusive job gets the GPUs that it did not ask for, as it does in Slurm.

    They were not counted when the job was admitted, so it gets none where GPUs are rationed.
    """
    spec, ledger = job.spec, cluster.ledger
    declines = spec.request.declines_gpus or spec.request.for_memory
    if spec.dialect != "slurm" or declines or ledger.guarantees.milli:
        return False
    rules = ledger.rules_for(job.record.owner.name, spec)
    wants_share = any(group.gpu_milli < WHOLE_GPU for group in spec.request.groups)
    return rules.tightest("gpus") is None and not (rules.budgeted or wants_share)


def start(
    cluster: Cluster,
    job: Job,
    placement: Placement,
    now: float,
    unreserved: Callable[[FreeResources], FreeResources] = lambda free: free,
) -> Task:
    """Starts the job's next task on this placement, freezing or moving borrowers as needed."""
    task_id = job.next_to_start()
    assert task_id is not None
    by_node: dict[str, list[Part]] = defaultdict(list)
    for part in placement.parts:
        by_node[part.node].append(part)
    cluster.work += 100 + 80 * len(by_node)
    shares, priority = [], job.spec.priority
    for name, here in by_node.items():
        node = cluster.nodes[name]
        cores = sum(part.chunks * part.group.cores for part in here)
        resources = unreserved(node.resources)
        if returns := placement.freezes.get(name):
            lending.freeze(cluster, returns, f"GPU job {task_id} took its cores back", now)
            resources = resources.offering(node.resources.cores, resources.memory_mib)
        spans_nodes = len(by_node) > 1
        gpus = (
            choose_gpus(node, resources, here, cluster.mix, spans_nodes) if job.wants_gpus else []
        )
        if gpus and cluster.borrowers:
            lending.make_way(cluster, node, [gpu for gpu, _ in gpus], cores, priority, now)
        if job.spec.request.exclusive and _gets_every_gpu(cluster, job):
            free = resources.gpu_milli
            gpus = [
                (g, WHOLE_GPU) for g in resources.hardware.gpus if free.get(g.uuid) == WHOLE_GPU
            ]
        share = make_share(node, resources, here, gpus, job.spec.request)
        if len(by_node) == 1 and (borrowed := lending.would_borrow(cluster, job, node, cores)):
            share = replace(share, borrowed=borrowed)
        shares.append(share)
        lending.displace(cluster, share, task_id, now)
    if cluster.network and cluster.network.imex_peers:
        shares = imex_channels.assigned(cluster, shares, job.number + (task_id.task or 0))
    # A power limit lengthens the walltime, which a firm reservation has not allowed for.
    firm = any(each.firm for name in by_node for each in cluster.timeline.by_node.get(name, ()))
    limited = tuple(shares) if firm else gpu_choice.limited(cluster, job, shares, now)
    if _is_stretched_into_window(cluster, job, limited, now):
        limited = tuple(shares)
    task = lifecycle.start(cluster, job, task_id, limited, now)
    gpu_choice.explain(cluster, job, task, now)
    return task


def _is_stretched_into_window(
    cluster: Cluster, job: Job, shares: Sequence[AllocatedResources], now: float
) -> bool:
    windows, walltime_s = cluster.timeline.windows, job.spec.walltime_s
    if not (windows.all and walltime_s) or (stretch := max(s.stretch for s in shares)) == 1:
        return False
    closed = windows.closed(Terms.of(job.spec), walltime_s * stretch, now) | windows.partial_nodes
    return bool(closed & cluster.free.bits(share.node for share in shares))


def _has_room(
    free: NodeIndex, group: ChunkGroup, nodes: int, offer: Callable[[FreeResources], FreeResources]
) -> bool:
    """Counts the chunks that the nodes offer, until those suffice or the rest cannot."""
    missing = group.count
    unseen = free.most_chunks(group, nodes) if nodes and missing > 1 else math.inf
    for resources in free.resources_of(nodes):
        missing -= offer(resources).capacity(group)
        unseen -= 1 if group.own_node else resources.cores // group.cores
        if not 0 < missing <= unseen:
            break
    return missing <= 0


def _place(
    availability: Availability, among: int, preferred: Sequence[str], *, one_node: bool = False
) -> list[Part] | None:
    cluster, shape, free = availability.cluster, availability.shape, availability.cluster.free
    offers: dict[str, FreeResources] = {}

    def offer(resources: FreeResources) -> FreeResources:
        if resources.node not in offers:
            cluster.work += 8
            offers[resources.node] = availability.at_once(resources)
        return offers[resources.node]

    def candidates(group: ChunkGroup, tightest_first: bool) -> Iterator[FreeResources]:
        together = tightest_first and not group.own_node
        nodes = free.able(group, among, alone=shape.alone, together=together)
        if nodes & (nodes - 1):
            cluster.work += free.amounts_among(nodes)
            ranked = free.candidates(group, tightest_first, nodes)
        else:
            return map(offer, free.resources_of(nodes))
        if tightest_first and not preferred and len(shape.request.groups) == 1:
            chunks = 1 if group.own_node else group.count
            return node_choice.best_first(availability, map(offer, ranked), group, chunks)
        if preferred:
            up = free.node_resources
            liked = {n: up[n] for n in preferred if n in up and free.is_among(n, nodes)}
            ranked = chain(liked.values(), (each for each in ranked if each.node not in liked))
        return map(offer, ranked)

    # Most tries fail, and counting the chunks that fit costs less than ranking the nodes.
    for group in shape.request.groups:
        if not _has_room(free, group, free.able(group, among, alone=shape.alone), offer):
            return None
    parts = place(shape.request, candidates, one_node=one_node)
    if not (parts and cluster.network):
        return parts

    def place_among(nodes: int) -> list[Part] | None:
        nonlocal among
        among = nodes
        return place(shape.request, candidates, one_node=one_node)

    return switches.gather(availability, parts, among, offer, place_among)
