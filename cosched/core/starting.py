"""Finding room for one job now, and starting it there."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from cosched.core import clashes, gpu_choice, lending, lifecycle
from cosched.core.backfill import Reservation, narrow, narrowed_by
from cosched.core.binding import choose_gpus, make_share
from cosched.core.cluster import Cluster
from cosched.core.job import Job, Task
from cosched.core.placement import Part, in_order, place
from cosched.core.queue import Shape
from cosched.core.request import Group, Request
from cosched.core.room import Room
from cosched.core.views import View, Views, shunning

_FEW_ROOMS = 64
# In choosing whom to freeze, the likely wait to thaw counts between these bounds.
_LEAST_DELAY_S, _MOST_DELAY_S = 600, 86_400


def find_room(
    cluster: Cluster,
    views: Views,
    shape: Shape,
    now: float,
    outlasted: Sequence[Reservation] = (),
    undisturbed: Sequence[Reservation] = (),
    *,
    reserve: bool = True,
    preferred: Sequence[str] = (),
) -> list[Part] | None:
    """The job keeps within what `outlasted` leave over, and freezes nobody on `undisturbed`."""
    if shape.gpu_milli > cluster.free.gpu_milli:
        return None
    request = shape.request
    if shape.cores <= cluster.free.cores:
        if shape.kind and (crowded := clashes.slowed_on(cluster, shape.kind)):
            view = shunning(narrowed_by(views.of(shape, reserve=reserve), outlasted), crowded)
            if parts := _place(cluster, request, view, preferred):
                return parts
        if shape.can_freeze:
            view = narrowed_by(views.of(shape, frozen_if_need_be=True, reserve=reserve), outlasted)
            parts = _place(cluster, request, view, preferred, one_node=True)
            if parts or request.groups[0].count == 1:
                return parts
        if shape.gpu_milli and cluster.frozen:
            view = narrowed_by(views.of(shape, reserve=reserve, overtake=False), outlasted)
            if parts := _place(cluster, request, view, preferred):
                return parts
        view = narrowed_by(views.of(shape, reserve=reserve), outlasted)
        if parts := _place(cluster, request, view, preferred):
            return parts
    if shape.gpu_milli and cluster.policy.lend:
        return _by_reclaiming(
            cluster, views, shape, views.of(shape, reserve=reserve), outlasted, undisturbed, now
        )
    return None


def start(
    cluster: Cluster, job: Job, parts: list[Part], outlasted: Sequence[Reservation], now: float
) -> Task:
    task_id = job.next_to_start()
    assert task_id is not None
    by_node: dict[str, list[Part]] = defaultdict(list)
    for part in parts:
        by_node[part.node].append(part)
    shares = []
    for name, here in by_node.items():
        node = cluster.nodes[name]
        cores = sum(part.chunks * part.group.cores for part in here)
        if (missing := cores - node.room.cores + node.room.overdue_cores) > 0:
            victims = lending.cheapest(cluster, lending.borrowers(node), missing)
            assert victims is not None
            lending.freeze(cluster, victims[1], f"GPU job {task_id} took its cores back", now)
        room = narrow(node.room, outlasted)
        gpus = choose_gpus(node, room, here, cluster.mix) if job.wants_gpus else []
        lending.make_way(cluster, node, [gpu for gpu, _ in gpus], cores, now)
        shares.append(make_share(node, room, here, gpus, job.spec.request.exclusive))
        lending.displace(cluster, shares[-1], task_id, now)
    task = lifecycle.start(
        cluster, job, task_id, gpu_choice.limited(cluster, job, shares, now), now
    )
    gpu_choice.explain(cluster, job, task, now)
    for reservation in outlasted:
        for name in by_node:
            reservation.outlasted_by(cluster.nodes[name].tenants[task.attempt])
    return task


def _place(
    cluster: Cluster,
    request: Request,
    view: View,
    preferred: Sequence[str],
    *,
    one_node: bool = False,
) -> list[Part] | None:
    free = cluster.free
    first = request.groups[0]
    if len(free.with_cores) <= _FEW_ROOMS:
        # On a busy cluster most tries fail, and counting finds that out sooner than ranking does.
        smallest = first.cores * (first.count if one_node else 1)
        rooms = (room for room in free.with_cores.values() if room.cores >= smallest)
        chunks = [view(room).capacity(first) for room in rooms]
        if (max(chunks, default=0) if one_node else sum(chunks)) < first.count:
            return None

    def candidates(group: Group, tightest_first: bool) -> Iterable[Room]:
        rooms = free.candidates(group, tightest_first)
        if not preferred:
            return map(view, rooms)
        liked = {name: free.rooms[name] for name in preferred if name in free.rooms}
        return map(view, chain(liked.values(), (r for r in rooms if r.node not in liked)))

    return place(request, candidates, one_node=one_node)


def _by_reclaiming(
    cluster: Cluster,
    views: Views,
    shape: Shape,
    view: View,
    outlasted: Sequence[Reservation],
    undisturbed: Sequence[Reservation],
    now: float,
) -> list[Part] | None:
    """Takes cores back one chunk at a time, each where it does least harm, until the job fits."""
    free = cluster.free
    several = len(shape.request.groups) > 1
    rooms = (free.with_cores if several else {}) | free.with_gpus
    seen = {name: narrow(view(room), outlasted) for name, room in rooms.items()}
    steps: list[tuple[float, str, int]] = []
    widened = views.with_reclaim(shape, view)
    for name, room in free.with_gpus.items():
        if views.reclaimable(shape, room) and not any(name in r.spare for r in undisturbed):
            steps += _steps(cluster, shape, seen[name], narrow(widened(room), outlasted), now)
    for _, name, cores in sorted(steps):
        seen[name] = seen[name].offering(max(cores, seen[name].cores), seen[name].memory_mib)
        if parts := place(shape.request, in_order(list(seen.values()))):
            return parts
    return None


def _steps(
    cluster: Cluster, shape: Shape, seen: Room, most: Room, now: float
) -> Iterator[tuple[float, str, int]]:
    """For each further chunk that a node could hold: the harm and the cores, of all up to it."""
    node = cluster.nodes[seen.node]
    able = lending.borrowers(node)
    for group in shape.request.groups:
        held = seen.capacity(group)
        for chunks in range(held + 1, min(group.count, most.capacity(group)) + 1):
            cores = chunks * group.cores
            missing = cores - node.room.cores + node.room.overdue_cores
            if found := lending.cheapest(cluster, able, missing):
                delay_s = min(_MOST_DELAY_S, lending.thaw_delay_s(node, missing, now))
                yield found[0] * (_LEAST_DELAY_S + delay_s), seen.node, cores
