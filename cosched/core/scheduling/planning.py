"""Finds when and where a job first fits on the timeline.

It goes through the endings in order. A wide job waits for thousands, and most leave their node too
full for any of its chunks. Those are only added up: what the job may take of a node is worked out
once the sums say that the job might fit.
"""

import heapq
import math
from collections.abc import Iterable
from itertools import islice
from operator import itemgetter

from msgspec import Struct

from cosched.core.resources.free_resources import FreeResources, Resources
from cosched.core.resources.node_index import EVERY_NODE
from cosched.core.resources.placement import (
    Part,
    by_size,
    ease,
    in_order,
    place,
    tmp_taken,
    without,
)
from cosched.core.scheduling import switches
from cosched.core.scheduling.availability import Availability
from cosched.core.state.node import NodeAllocation
from cosched.core.state.timeline import FOREVER_S, Ending, Reservation

# After unlike chunks have failed to fit, this share more of the endings pass before the next try.
_RETRY_SHARE = 1 / 8
# The nodes that a window's end opens are looked at in batches, of this many more than are needed.
_OPENED_AT_ONCE = 32
# Of jobs that end together, as an array's tasks do, it counts this many before each try.
_ENDED_AT_ONCE = 500
# In a cluster of more nodes, it pays to pick out the endings of a job that may use few of them.
_MANY_NODES = 500

# None is the opening or end of a window, or the end of a wait for switches.
_Event = tuple[float, int, NodeAllocation | Reservation | None]


def earliest_start(
    availability: Availability, among: int = EVERY_NODE, endings: Iterable[Ending] | None = None
) -> Reservation | None:
    """Plans the job's start. Returns None if it does not fit the nodes that are up, even empty.

    `endings` replaces the timeline's entries, to ask what would fit if just those jobs ended.
    """
    cluster, timeline, order = (
        availability.cluster,
        availability.timeline,
        availability.candidate.order,
    )
    if not cluster.node_types_up.might_hold(availability.shape.request):
        return None
    among &= availability.shape.nodes
    events: Iterable[_Event] = endings or ()
    if endings is None:
        events = timeline.endings
        few = among >= 0 and _MANY_NODES + 8 * among.bit_count() < len(cluster.nodes)
        if few and not availability.shape.terms.licenses:
            events = timeline.endings_on(cluster.free.names_of(among))
        if ends := [(each.end, 0, each) for each in timeline.reservations if each.order < order]:
            ends.sort(key=itemgetter(0))
            events = heapq.merge(events, ends, key=itemgetter(0))
        if availability.meets_windows:
            changes = ((at, 0, None) for at in timeline.windows.changes(availability.now))
            events = heapq.merge(events, changes, key=itemgetter(0))
        if cluster.network and switches.most_leaves(availability, now := availability.now):
            wait_end = switches.wait_ends(availability.candidate.job, now), 0, None
            events = heapq.merge(events, [wait_end], key=itemgetter(0))
    search = _Search(availability, among)
    visits = timeline.visits
    found = search.run(events)
    cluster.work += search.work + len(timeline.reservations) + (timeline.visits - visits) // 4
    return found


class _NodeSums(Struct):
    """What is free on a node once the jobs in `ended` have."""

    cores: int
    memory_mib: int
    gpu_milli: int
    jobs: int
    ended: list[NodeAllocation] = []
    # How many chunks it holds: exactly if it has been evaluated since it changed, else at most.
    chunks: int = 0
    offer: FreeResources | None = None


class _Search:
    def __init__(self, availability: Availability, among: int) -> None:
        self._availability, self._among = availability, among
        self._cluster, self._shape = availability.cluster, availability.shape
        # Only the chunks of this group are counted. With any others, a placement is the test.
        self._group = min(self._shape.request.groups, key=ease)
        self._sums: dict[str, _NodeSums | None] = {}
        self._unevaluated: dict[str, _NodeSums] = {}
        self._ended: list[NodeAllocation] = []
        self._chunks = self._evaluations = self._retry_after = 0
        # The nodes that windows close to the job, and those that have opened and not been counted.
        self._closed, self._opened = availability.closed(availability.now), 0
        # It lacked a licence at the last try, and none has come free since.
        self._lacks_license = False

    @property
    def work(self) -> int:
        return 20 + len(self._sums) + len(self._ended) + 6 * self._evaluations

    def run(self, events: Iterable[_Event]) -> Reservation | None:
        free, group, at = self._cluster.free, self._group, self._availability.now
        for resources in free.resources_of(free.holding(group) & self._among & ~self._closed):
            self._count(resources.node, self._begin(resources.node))
        known, ended, cores = self._sums, self._ended, group.cores
        meets_windows = self._availability.meets_windows
        try_after = _ENDED_AT_ONCE
        for event_at, _, entry in events:
            if event_at > at or len(ended) >= try_after:
                try_after = len(ended) + _ENDED_AT_ONCE
                enough = self._chunks >= group.count and len(ended) >= self._retry_after
                if (enough or self._opened) and (found := self._reservation(at)):
                    return found
                at = max(at, event_at)
                if meets_windows:
                    self._follow_windows(at)
            if self._lacks_license:
                self._lacks_license = (
                    isinstance(entry, NodeAllocation) and not entry.job.spec.licenses
                )
            if entry is None:
                self._retry_after = 0 if self._cluster.network else self._retry_after
                self._opened |= self._cluster.timeline.windows.partly_freed_at(at) & self._among
                continue
            if isinstance(entry, Reservation):
                for name in entry.holds:
                    self._count(name, known[name] if name in known else self._begin(name))
                continue
            share = entry.share
            if sums := known[share.node] if share.node in known else self._begin(share.node):
                ended.append(entry)
                sums.ended.append(entry)
                sums.cores += len(share.cores)
                sums.memory_mib += share.memory_mib
                sums.jobs -= 1
                if share.gpu_milli:
                    sums.gpu_milli += sum(share.gpu_milli.values())
                if sums.cores >= cores:
                    self._count(share.node, sums)
        enough = self._chunks >= group.count or bool(self._opened)
        return self._reservation(at) if enough and at < math.inf else None

    def _follow_windows(self, at: float) -> None:
        """Notes the nodes that a start at this time opens or closes."""
        before, self._closed = self._closed, self._availability.closed(at)
        if before != self._closed:
            nodes = self._among & self._cluster.timeline.windows.installed
            self._opened = (self._opened | (before & nodes)) & ~self._closed
            for name in self._cluster.free.names_of(self._closed & ~before & nodes):
                if (sums := self._sums.get(name)) and sums.chunks:
                    self._chunks -= sums.chunks
                    sums.chunks = 0

    def _count_opened(self) -> None:
        free, known = self._cluster.free, self._sums
        most = None if self._shape.request.groups[1:] else self._group.count + _OPENED_AT_ONCE
        names = list(islice(free.names_of(self._opened), most))
        self._opened &= ~free.bits(names)
        for name in names:
            self._count(name, known[name] if name in known else self._begin(name))

    def _begin(self, name: str) -> _NodeSums | None:
        free, sums = self._cluster.free, None
        if (now := free.node_resources.get(name)) and free.is_among(name, self._among):
            sums = _NodeSums(now.cores, now.memory_mib, sum(now.gpu_milli.values()), now.jobs)
        self._sums[name] = sums
        return sums

    def _count(self, name: str, sums: _NodeSums | None) -> None:
        if sums is None or (self._shape.alone and sums.jobs):
            return
        group = self._group
        chunks = min(sums.cores // group.cores, sums.memory_mib // (group.memory_mib or 1))
        if group.gpus:
            chunks = min(chunks, sums.gpu_milli // (group.gpus * group.gpu_milli))
        if chunks > 0:
            chunks = 1 if group.own_node else chunks
            self._chunks += chunks - sums.chunks
            sums.chunks, self._unevaluated[name] = chunks, sums

    def _offer(self, name: str, sums: _NodeSums | None, at: float) -> FreeResources:
        self._evaluations += 1
        return self._availability.at(
            self._cluster.nodes[name].without(sums.ended if sums else ()), at
        )

    def _evaluate(self, at: float) -> None:
        timeline, unevaluated = self._availability.timeline, self._unevaluated
        reserved, partly_kept = timeline.by_node, timeline.windows.partial
        for name, sums in list(unevaluated.items()):
            sums.offer = self._offer(name, sums, at)
            chunks = sums.offer.capacity(self._group)
            self._chunks += chunks - sums.chunks
            sums.chunks = chunks
            # A later start may run into a reservation that this one does not.
            if not (chunks and (name in reserved or name in partly_kept)):
                del unevaluated[name]

    def _reservation(self, at: float) -> Reservation | None:
        self._lacks_license = self._lacks_license or not self._availability.has_licenses(at)
        if self._lacks_license:
            return None
        self._evaluate(at)
        sees_all = self._shape.request.groups[1:] or self._cluster.network
        while self._opened and (self._chunks < self._group.count or sees_all):
            self._count_opened()
            self._evaluate(at)
        if self._chunks < self._group.count:
            return None
        offers, parts = self._place(at)
        if parts and self._cluster.network:
            parts = switches.planned(self._availability, parts, offers, at)
        if parts is None:
            self._retry_after = len(self._ended) + int(_RETRY_SHARE * len(self._ended))
            return None
        free_now, left = self._cluster.free.node_resources, dict[str, FreeResources]()
        for part in parts:
            before = left.get(part.node) or offers[part.node]
            left[part.node] = without(before, part, free_now[part.node])
        for name, tmp_mib in tmp_taken(parts).items():
            left[name].tmp_mib -= tmp_mib
        holds = {name: self._taken(offers[name], rest) for name, rest in left.items()}
        candidate = self._availability.candidate
        end = at + min(candidate.length[0], FOREVER_S)
        waits_for = [alloc for alloc in self._ended if alloc.share.node in holds]
        pool, licenses = self._cluster.timeline.licenses, self._shape.terms.licenses
        for name, count in licenses:
            holders = pool.holders(name) if count > pool.free_now(name) else ()
            waits_for += [
                a for _, a in holders if a.expected_at <= at and a.share.node not in holds
            ]
        return Reservation(at, end, holds, None, candidate.order, False, waits_for, licenses)

    def _place(self, at: float) -> tuple[dict[str, FreeResources], list[Part] | None]:
        """Prefers the nodes that are busy now, so that free ones stay usable."""
        free, request, known = self._cluster.free, self._shape.request, self._sums
        if request.groups[1:]:
            names = (n for n in free.with_cores | known if n in free.node_resources)
            names = (name for name in names if free.is_among(name, self._among))
            offers = {name: self._offer(name, known.get(name), at) for name in names}
            return offers, place(request, by_size(offers.values()))

        def free_now(offer: FreeResources) -> tuple[int, int]:
            now = free.node_resources[offer.node]
            return len(now.gpu_milli) if self._shape.gpu_milli else 0, now.cores

        offers = {name: s.offer for name, s in known.items() if s and s.chunks and s.offer}
        return offers, place(request, in_order(sorted(offers.values(), key=free_now)))

    def _taken(self, offer: FreeResources, left: FreeResources) -> Resources:
        return offer.difference(left.offering(0, 0) if self._shape.alone else left)
