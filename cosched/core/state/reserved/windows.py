"""The times at which nodes are closed to jobs: advance reservations, and the ends of allocations.

A window's nodes are one bitset, so its cost does not grow with their number. Between two times at
which some window opens or ends, one sorted list tells which nodes are closed to any job.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from operator import or_
from typing import NamedTuple

from cosched.core.resources.free_resources import FreeResources
from cosched.core.resources.node_index import EVERY_NODE, NodeIndex
from cosched.core.state.node import Node, NodeAllocation
from cosched.core.state.shape import Terms
from cosched.model.hardware import Hardware
from cosched.model.policy import Policy
from cosched.model.request import WHOLE_GPU
from cosched.model.reservation import AdvanceReservation, Span

# The key in `Queue.limited` of the lines to which every node is closed.
SHUT_OUT = ("shut out",)
# The terms of a job that only reservations bind, and that is in none of them.
OUTSIDE = Terms((), None, has_walltime=False, requeueable=True)
# A start is planned past at most this many openings and ends.
_MOST_PERIODS = 400


@dataclass(slots=True, eq=False)
class Window:
    # None for the end of an allocation, which lasts for ever.
    reservation: AdvanceReservation | None
    nodes: int
    ends_at: float = math.inf
    # Jobs that can run again may be cut off by it.
    cuts_requeueable: bool = False

    def span_after(self, at: float) -> Span | None:
        return self.reservation.span_after(at) if self.reservation else (self.ends_at, math.inf)

    def binds(self, terms: Terms) -> bool:
        if self.reservation:
            return self.reservation.name != terms.reservation
        return terms.has_walltime and not (self.cuts_requeueable and terms.requeueable)


class Opening(NamedTuple):
    """One span of a window."""

    start: float
    end: float
    window: Window


class _Ladder(NamedTuple):
    """The openings that bind some jobs, in order, and the nodes that the first N close."""

    starts: list[float]
    openings: list[Opening]
    closed: list[int]


@dataclass(slots=True)
class _Period:
    """A time in which no reservation opens or ends, with each window's present or next span."""

    until: float
    openings: dict[Window, Opening]
    # The nodes of the reservations that ended as it began.
    freed: int
    ladders: dict[Terms, _Ladder] = field(default_factory=dict)


class Windows:
    def __init__(self, nodes: Mapping[str, Node], index: NodeIndex) -> None:
        self._nodes, self._index = nodes, index
        self.by_name: dict[str, Window] = {}
        self.all: list[Window] = []
        # By node, the windows that keep only a part of it.
        self.partial: dict[str, list[Window]] = {}
        self.with_licenses: list[Window] = []
        # The allocations of the jobs that name each reservation.
        self.inside: dict[str, dict[NodeAllocation, None]] = {}
        self.installed = self.partial_nodes = 0
        # A cache of the requests that fit a reservation, or the nodes outside some.
        self.fitting: set[object] = set()
        self._node_ends: dict[str, float] = {}
        # By node, the latest `offer`, with the resources, openings and time that it was for.
        self._offers: dict[str, tuple[FreeResources, list[Opening], float, FreeResources]] = {}
        # The nodes of `partial` that have changed since `fully_kept` last looked at them.
        self.changed: set[str] = set()
        self._fully_kept = 0
        self._periods: list[_Period] = []
        self._untils: list[float] = []
        # The time of the latest pass, and that at which the first period begins.
        self.now = self._since = 0.0
        # When `advance` next has something to do.
        self.next_change = math.inf

    def survey(self, policy: Policy) -> None:
        """Call when the policy, the installed nodes or a node's end has changed."""
        had_some, self.by_name, self.partial = bool(self.all), {}, {}
        for each in policy.reservations.values():
            names = each.node_names()
            nodes = EVERY_NODE if names is None else self._index.bits(names)
            window = self.by_name[each.name] = Window(each, nodes)
            for name in (self._nodes if names is None else names) if each.is_partial else ():
                self.partial.setdefault(name, []).append(window)
        self.all = list(self.by_name.values())
        self.with_licenses = [w for w in self.all if w.reservation and w.reservation.licenses]
        if policy.ends_at is not None:
            self.all.append(Window(None, EVERY_NODE, policy.ends_at, cuts_requeueable=True))
        self.all += (Window(None, self._index.bits([n]), at) for n, at in self._node_ends.items())
        self.installed = self._index.bits(self._nodes) if self.all else 0
        self.partial_nodes = self._index.bits(self.partial)
        self.changed, self._fully_kept = set(self.partial), 0
        self.fitting.clear()
        self._periods, self._untils, self._since = [], [], self.now
        if self.all or had_some:
            self.next_change = -math.inf

    def set_node_ends(self, ends: dict[str, float], policy: Policy) -> None:
        """Gives the times at which nodes will be taken away, as elastic ones are by Slurm."""
        if ends != self._node_ends:
            self._node_ends = ends
            self.survey(policy)

    def concerns(self, terms: Terms) -> bool:
        return bool(self.all or terms.reservation)

    def advance(self, now: float) -> bool:
        """Returns whether a window has opened, ended or changed since the last call."""
        self.now = now
        if self._since <= now < self.next_change:
            return False
        passed = bisect_right(self._untils, now) if now >= self._since else len(self._untils)
        del self._periods[:passed], self._untils[:passed]
        self._since = now
        self.changed.update(self.partial)
        self.next_change = self._period(now).until
        return True

    def count_in(self, alloc: NodeAllocation, name: str, sign: int) -> None:
        if sign > 0:
            self.inside.setdefault(name, {})[alloc] = None
            return
        del self.inside[name][alloc]
        if not self.inside[name]:
            del self.inside[name]

    def changes(self, after: float) -> Iterator[float]:
        """Yields the next times at which a reservation opens or ends."""
        for _ in range(_MOST_PERIODS):
            if (after := self._period(after).until) == math.inf:
                return
            yield after

    def opening(self, name: str, at: float) -> Opening | None:
        """Returns a reservation's present or next span."""
        window = self.by_name.get(name)
        return self._period(at).openings.get(window) if window else None

    def partly_freed_at(self, change: float) -> int:
        """Returns the nodes of which a part stops being kept, at one of the `changes`."""
        return self._period(change).freed & self.partial_nodes & self.installed

    def open_at(self, at: float) -> list[Opening]:
        return [each for each in self._period(at).openings.values() if each.start <= at]

    def closed(self, terms: Terms, walltime_s: float, start: float) -> int:
        """Returns the nodes on which such a job may not start then."""
        end = self._end(terms, walltime_s, start)
        if end is None:
            return EVERY_NODE
        ladder = self._ladder(terms, start)
        return ladder.closed[bisect_left(ladder.starts, end)]

    def closes_at(self, nodes: int, now: float) -> float:
        """Returns when a reservation first takes the whole of any of these nodes."""
        ladder = self._ladder(OUTSIDE, now)
        steps = bisect_left(ladder.closed, True, key=lambda closed: bool(closed & nodes))
        return ladder.starts[steps - 1] if steps < len(ladder.closed) else math.inf

    def shuts_out(self, terms: Terms, nodes: int, walltime_s: float, now: float) -> bool:
        """Whether all of these nodes stay closed to such a job until `next_change`."""
        closed = self.closed(terms, walltime_s, now)
        return bool(closed) and not nodes & self.installed & ~closed

    def overlapped(self, terms: Terms, walltime_s: float, start: float) -> list[Opening]:
        """Returns the openings that such a job would run into, in order."""
        ladder, end = self._ladder(terms, start), self._end(terms, walltime_s, start)
        return ladder.openings[: bisect_left(ladder.starts, end or start + walltime_s)]

    def never_open(self, terms: Terms, walltime_s: float) -> list[Window]:
        """Returns the windows that repeat too often for such a job to fit between them."""
        return [
            window
            for window in (() if terms.reservation else self.by_name.values())
            if (each := window.reservation)
            and each.repeat
            and not each.is_partial
            and walltime_s > each.longest_gap_s()
        ]

    def offer(
        self, free: FreeResources, terms: Terms, walltime_s: float, start: float
    ) -> FreeResources:
        """Returns what such a job may take of a node that reservations keep parts of."""
        node, here = self._nodes[free.node], self.partial[free.node]
        openings, end = self._period(start).openings, self._end(terms, walltime_s, start) or start
        binding = [
            opening
            for window in here
            if (opening := openings.get(window)) and opening.start < end and window.binds(terms)
        ]
        own = self.by_name.get(terms.reservation or "")
        if free.cores <= 0 or (own and own.reservation and own.reservation.maintenance):
            binding = []
        # Every job that is tried asks about the nodes whose kept cores are idle.
        is_usual = free is node.resources and start == self.now and not (own or self.inside)
        known = self._offers.get(free.node) if is_usual else None
        if known and known[0] is free and known[1:3] == (binding, start):
            return known[3]
        asked = free
        for at in {max(start, each.start) for each in binding}:
            spare = node.free_at(at, by_walltimes=True) if at > start else asked
            for each in binding:
                if each.start <= at < each.end:
                    cores, memory_mib, gpu_milli = self._unused(each.window, node, at)
                    spare = spare.offering(spare.cores - cores, spare.memory_mib - memory_mib)
                    spare.add_gpus(_freest(spare.gpu_milli, gpu_milli), -1)
                    spare.jobs += 1
            free = free.within(spare)
        if own and own in here:
            cores, memory_mib, gpu_milli = self._unused(own, node, start)
            free = free.offering(min(free.cores, cores), min(free.memory_mib, memory_mib))
            free.gpu_milli = _freest(free.gpu_milli, gpu_milli)
        if is_usual:
            self._offers[free.node] = asked, binding, start, free
        return free

    def fully_kept(self) -> int:
        """Returns the nodes whose free cores are all kept by reservations that are open."""
        if self.changed:
            up = self._index.node_resources
            with_cores = self.changed & self._index.with_cores.keys()
            kept = [n for n in with_cores if self.offer(up[n], OUTSIDE, 1, self.now).cores <= 0]
            self._fully_kept &= ~self._index.bits(self.changed)
            self._fully_kept |= self._index.bits(kept)
            self.changed.clear()
        return self._fully_kept

    def cores_kept(self, name: str, now: float) -> list[tuple[int, float, float]]:
        """Returns the cores that frozen jobs cannot count on, each with a start and an end.

        None may stay frozen through a window that takes the whole node, so that has no end.
        """
        hardware, parts, closes_at = self._nodes[name].record.hardware, [], math.inf
        for start, end, window in self._period(now).openings.values() if self.all else ():
            if not self._index.is_among(name, window.nodes):
                continue
            if window.reservation and window.reservation.is_partial:
                parts.append((part_of(hardware, window.reservation)[0], max(now, start), end))
            elif window.reservation:
                closes_at = min(closes_at, max(now, start))
        parts = [(n, start, min(end, closes_at)) for n, start, end in parts if start < closes_at]
        return parts + [(len(hardware.cores), closes_at, math.inf)] * (closes_at < math.inf)

    def _unused(self, window: Window, node: Node, at: float) -> tuple[int, int, int]:
        """Returns what a reservation keeps on a node, less what its own jobs then hold."""
        assert window.reservation
        cores, memory_mib, gpu_milli = part_of(node.record.hardware, window.reservation)
        for alloc in node.allocs.values():
            if alloc.job.spec.reservation == window.reservation.name and (
                alloc.ends_at > at or at <= self.now
            ):
                cores -= len(alloc.share.cores)
                memory_mib -= alloc.share.memory_mib
                gpu_milli -= sum(alloc.share.gpu_milli.values())
        return max(0, cores), max(0, memory_mib), max(0, gpu_milli)

    def _end(self, terms: Terms, walltime_s: float, start: float) -> float | None:
        """Returns when the job would end, or None if its own reservation does not hold it."""
        if terms.reservation is None:
            return start + walltime_s
        own = self.opening(terms.reservation, start)
        if own is None or start < own.start:
            return None
        end = start + walltime_s if terms.has_walltime else own.end
        return end if end <= own.end else None

    def _ladder(self, terms: Terms, at: float) -> _Ladder:
        period = self._period(at)
        if (ladder := period.ladders.get(terms)) is None:
            own = self.by_name.get(terms.reservation or "")
            openings = [each for each in period.openings.values() if each.window.binds(terms)]
            if own and own.reservation and own.reservation.maintenance:
                openings = [each for each in openings if not each.window.reservation]
            openings.sort(key=lambda each: each.start)
            closed = list(accumulate(map(_whole_nodes, openings), or_, initial=0))
            ladder = period.ladders[terms] = _Ladder([e.start for e in openings], openings, closed)
        return ladder

    def _period(self, at: float) -> _Period:
        periods, untils = self._periods, self._untils
        if periods and at < untils[0]:
            return periods[0]
        if not periods:
            self._since = self._since or at
            self._add_period(self._since, {})
        while untils[-1] <= at and untils[-1] < math.inf and len(periods) <= 2 * _MOST_PERIODS:
            self._add_period(untils[-1], periods[-1].openings)
        # No start is planned beyond the last.
        return periods[min(bisect_right(untils, at), len(periods) - 1)]

    def _add_period(self, at: float, earlier: Mapping[Window, Opening]) -> None:
        openings, until, freed = {}, math.inf, 0
        for window in earlier or self.all:
            opening = earlier.get(window)
            if opening is None or opening.end <= at:
                freed |= window.nodes if opening else 0
                span = window.span_after(at)
                opening = span and Opening(*span, window)
            if opening:
                openings[window] = opening
                if window.reservation:
                    until = min(until, opening.start if opening.start > at else opening.end)
        self._periods.append(_Period(until, openings, freed))
        self._untils.append(until)


def part_of(hardware: Hardware, reservation: AdvanceReservation) -> tuple[int, int, int]:
    """Returns the cores, MiB and thousandths of GPUs that a reservation keeps on such a node.

    GPUs come with their even share of the cores unless it names those, and cores with their memory.
    """
    all_cores, all_gpus = len(hardware.cores), len(hardware.gpus)
    if not reservation.is_partial:
        return all_cores, hardware.memory_mib, all_gpus * WHOLE_GPU
    gpus = min(reservation.gpus or 0, all_gpus)
    cores = min(all_cores, reservation.cores or -(-all_cores * gpus // max(1, all_gpus)))
    return cores, hardware.memory_mib * cores // all_cores, gpus * WHOLE_GPU


def nodes_of(windows: Iterable[Window]) -> int:
    nodes = 0
    for window in windows:
        nodes |= window.nodes
    return nodes


def _whole_nodes(opening: Opening) -> int:
    window = opening.window
    return 0 if window.reservation and window.reservation.is_partial else window.nodes


def _freest(gpu_milli: Mapping[str, int], wanted: int) -> dict[str, int]:
    """Takes this many thousandths, from the devices that have the most free."""
    taken = {}
    for uuid in sorted(gpu_milli, key=gpu_milli.__getitem__, reverse=True):
        if wanted > 0:
            taken[uuid] = min(wanted, gpu_milli[uuid])
            wanted -= taken[uuid]
    return taken
