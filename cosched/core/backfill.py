"""Reservations: when and where a job will start, if every running job takes its whole walltime.

A reservation is of cores, memory and GPUs, not of nodes. Another job may start if it ends first,
or if it fits in what the reservation leaves over.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter

from cosched.core.cluster import Cluster
from cosched.core.node import Tenant
from cosched.core.placement import Part, by_size, in_order, place, without
from cosched.core.queue import Head, Shape
from cosched.core.room import Room
from cosched.core.views import View, Views

_FOREVER_S = 1e12


@dataclass(slots=True)
class Reservation:
    # Infinite if it waits for a job that has no walltime.
    at: float
    # For each of its nodes, what is left over at that time.
    spare: dict[str, Room]
    # The tenants of those nodes that end before it starts, in that order.
    in_the_way: list[Tenant]
    # It can start only by taking cores that are kept for GPUs.
    takes_reserve: bool = False

    def allows(self, walltime_s: int | None, now: float) -> bool:
        """Whether a job that starts now is gone in time."""
        return walltime_s is not None and now + walltime_s <= self.at

    def outlasted_by(self, tenant: Tenant) -> None:
        if spare := self.spare.get(tenant.share.node):
            tenant.count_in(spare, 1)


def longest_window_s(outlasted: Sequence[Reservation], now: float) -> int:
    """The longest walltime that ends before one of these."""
    return math.floor(max((min(r.at - now, _FOREVER_S) for r in outlasted), default=0))


def narrow(room: Room, reservations: Sequence[Reservation]) -> Room:
    """The part of the room that these reservations leave over."""
    for reservation in reservations:
        if (spare := reservation.spare.get(room.node)) is not None:
            room = room.within(spare)
    return room


def narrowed_by(view: View, reservations: Sequence[Reservation]) -> View:
    return (lambda room: narrow(view(room), reservations)) if reservations else view


def reserve(
    cluster: Cluster,
    views: Views,
    shape: Shape,
    now: float,
    head: Head | None = None,
    leaving: Sequence[Tenant] = (),
) -> Reservation | None:
    """None if the job does not fit the nodes that are up, even when they are empty.

    It takes cores that are kept for GPUs if it has no other way to start at all. A head also does
    to keep its promised time, or the room that it has preempted for: the reserve moves between
    nodes, and may have moved onto the job's.

    The tenants in `leaving` count as gone now.
    """

    def planned(honour_reserve: bool) -> Reservation | None:
        view = future_view(views, shape, honour_reserve)
        departures = by_walltime(cluster)
        if leaving:
            later = ((at, [t for t in batch if t not in leaving]) for at, batch in departures)
            departures = chain([(now, leaving)], later)
        if found := plan(cluster, view, shape, departures, now):
            found.takes_reserve = not honour_reserve
        return found

    if head and head.preempted:
        return planned(False)
    promised_at = head.promised_at if head else math.inf
    polite = planned(True)
    if polite and (polite.at <= promised_at or promised_at < now):
        return polite
    forced = planned(False)
    return forced if forced and (not polite or forced.at <= promised_at) else polite


def future_view(views: Views, shape: Shape, honour_reserve: bool) -> View:
    borrows = shape.can_freeze and shape.request.groups[0].count == 1
    view = views.of(shape, frozen_if_need_be=borrows, reserve=honour_reserve)
    return views.with_reclaim(shape, view) if shape.gpu_milli else view


def plan(
    cluster: Cluster,
    view: View,
    shape: Shape,
    departures: Iterable[tuple[float, Iterable[Tenant]]],
    now: float,
) -> Reservation | None:
    """Lets tenants leave, a batch at a time, until the job fits."""
    free = cluster.free
    first = shape.request.groups[0]
    present = free.with_gpus if first.gpus and len(shape.request.groups) == 1 else free.with_cores
    seen = {name: view(room) for name, room in present.items()}
    if shape.gpu_milli and present is not free.with_gpus:
        seen |= {name: view(room) for name, room in free.with_gpus.items()}
    capacity = {name: room.capacity(first) for name, room in seen.items()}
    total = sum(capacity.values())
    future: dict[str, Room] = {}
    gone: list[Tenant] = []
    at = now
    batches = iter(departures)
    while True:
        if total >= first.count and (parts := _place_late(cluster, shape, seen)):
            spare = {part.node: seen[part.node] for part in parts}
            for part in parts:
                room = spare[part.node]
                spare[part.node] = (
                    room.offering(0, 0)
                    if shape.alone
                    else without(room, part, free.rooms[part.node])
                )
            return Reservation(max(now, at), spare, [t for t in gone if t.share.node in spare])
        if (batch := next(batches, None)) is None:
            return None
        at, tenants = batch
        for tenant in tenants:
            name = tenant.share.node
            if name in free.rooms:
                room = future.get(name) or future.setdefault(name, free.rooms[name].copy())
                tenant.count_in(room, -1)
                cluster.nodes[name].keep_to_hardware(room)
                gone.append(tenant)
                seen[name] = view(room)
                total -= capacity.get(name, 0)
                capacity[name] = seen[name].capacity(first)
                total += capacity[name]


def _place_late(cluster: Cluster, shape: Shape, seen: dict[str, Room]) -> list[Part] | None:
    """On what is busy now, where it can be, so that what is free now stays free to use."""
    if len(shape.request.groups) > 1:
        return place(shape.request, by_size(seen.values()))
    rooms = cluster.free.rooms

    def free_now(room: Room) -> tuple[int, int]:
        now = rooms[room.node]
        return len(now.gpu_milli) if shape.gpu_milli else 0, now.cores

    return place(shape.request, in_order(sorted(seen.values(), key=free_now)))


def by_walltime(cluster: Cluster) -> Iterable[tuple[float, Iterable[Tenant]]]:
    """Jobs with no walltime leave one by one, the oldest first."""
    for ends_at, entries in groupby(cluster.endings, itemgetter(0)):
        if ends_at == math.inf:
            yield from ((ends_at, (entry[2],)) for entry in entries)
        else:
            yield ends_at, map(itemgetter(2), entries)
