"""What is free on each node from now on.

Two kinds of entry hold resources. A running job holds them until it ends, and a reservation from
its start to its end. Backfill, start estimates, preemption and lending all read these.
Advance reservations and licences, which span nodes, are in `reserved`.
"""

import bisect
import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cosched.core.resources.free_resources import FreeResources, Resources
from cosched.core.resources.node_index import NodeIndex
from cosched.core.state.job import Job, Length
from cosched.core.state.node import Node, NodeAllocation
from cosched.core.state.reserved.licenses import LicensePool
from cosched.core.state.reserved.windows import Windows
from cosched.core.state.shape import FIRST, Order, Shape
from cosched.model.spec import Licenses

# How long a job without a walltime counts as holding its resources, where that must be finite.
FOREVER_S = 1e12

# When an allocation is expected to end, with a tie-breaker.
Ending = tuple[float, int, NodeAllocation]


class Candidate(Protocol):
    """A job that asks for a place on the timeline."""

    @property
    def job(self) -> Job: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def length(self) -> Length: ...

    @property
    def order(self) -> Order: ...


@dataclass(slots=True, eq=False)
class Reservation:
    """Resources that are kept from `start` to `end`, as for a planned start or a frozen job."""

    start: float
    end: float
    # By node.
    holds: dict[str, Resources]
    job: Job | None = None
    # It binds only the jobs that come after this in the queue.
    order: Order = FIRST
    # Other jobs are judged by their walltimes, and not by predictions.
    firm: bool = True
    # The allocations on its nodes that must end first, in that order.
    waits_for: Sequence[NodeAllocation] = ()
    licenses: Licenses = ()
    # Caches `Timeline.spare` by node: what was free, who held parts of it, and what that left.
    spares: dict[str, tuple[FreeResources, list["Reservation"], FreeResources]] = field(
        default_factory=dict, init=False
    )

    def binds(self, candidate: Candidate, start: float) -> bool:
        """Whether a job that starts then must leave these resources free."""
        return (
            self.order < candidate.order
            and start < self.end
            and self.start < start + candidate.length[self.firm]
        )


class Timeline:
    def __init__(self, nodes: Mapping[str, Node], index: NodeIndex) -> None:
        self._nodes = nodes
        self.windows = Windows(nodes, index)
        self.licenses = LicensePool(self.windows)
        # Every allocation, sorted.
        self.endings: list[Ending] = []
        self.reservations: dict[Reservation, None] = {}
        self.with_licenses: dict[Reservation, None] = {}
        self.by_node: dict[str, list[Reservation]] = {}
        # The nodes whose entries have changed since the planned starts were last reviewed.
        self.changed: set[str] = set()
        self._ending_of: dict[NodeAllocation, Ending] = {}
        self._returns: dict[NodeAllocation, Reservation] = {}
        self._arrivals = 0
        # How many reservations it has looked at, as a measure of work.
        self.visits = 0

    def without_plans(self) -> "Timeline":
        """Returns a copy to plan on, which has none of the planned starts."""
        other = copy.copy(self)
        other.reservations, other.with_licenses, other.by_node, other.changed = {}, {}, {}, set()
        for reservation in self.reservations:
            if reservation.order == FIRST:
                other.reserve(reservation)
        return other

    def add(self, alloc: NodeAllocation, now: float) -> None:
        """Enters an allocation's ending, and its return if it is frozen."""
        name, resumes_by = alloc.share.node, alloc.task.resumes_by
        self._arrivals += 1
        alloc.expected_at = alloc.expected_end(now)
        ending = self._ending_of[alloc] = alloc.expected_at, self._arrivals, alloc
        bisect.insort(self.endings, ending)
        if resumes_by is not None and alloc.task.verdict is None and not alloc.task.suspended:
            end = resumes_by + min(max(1, alloc.ends_at - resumes_by), FOREVER_S)
            holds = {name: Resources(len(alloc.share.cores))}
            self._returns[alloc] = Reservation(resumes_by, end, holds, alloc.job)
            self.reserve(self._returns[alloc])
        self._count_in(alloc, 1)
        self._nodes[name].forget_future()
        self.changed.add(name)

    def remove(self, alloc: NodeAllocation) -> None:
        del self.endings[bisect.bisect_left(self.endings, self._ending_of.pop(alloc))]
        self._count_in(alloc, -1)
        if self._returns and alloc in self._returns:
            self.release(self._returns.pop(alloc))

    def _count_in(self, alloc: NodeAllocation, sign: int) -> None:
        if alloc.job.spec.licenses:
            self.licenses.count_in(alloc, sign)
        if name := alloc.job.spec.reservation:
            self.windows.count_in(alloc, name, sign)

    def endings_on(self, names: Iterable[str]) -> list[Ending]:
        nodes = (self._nodes[name] for name in names if name in self._nodes)
        return sorted(self._ending_of[alloc] for node in nodes for alloc in node.allocs.values())

    def return_of(self, alloc: NodeAllocation) -> Reservation | None:
        return self._returns.get(alloc)

    def extend_overruns(self, now: float) -> None:
        """Gives a later end to each job that has run for longer than expected."""
        endings = self.endings
        first = bisect.bisect_left(endings, (-math.inf, math.inf))
        for _, _, alloc in endings[first : bisect.bisect_left(endings, (now, math.inf))]:
            if alloc.expected_at < alloc.ends_at:
                self.remove(alloc)
                self.add(alloc, now)

    def reserve(self, reservation: Reservation) -> None:
        self.reservations[reservation] = None
        if reservation.licenses:
            self.with_licenses[reservation] = None
        for name in reservation.holds:
            self.by_node.setdefault(name, []).append(reservation)
        self.changed.update(reservation.holds)

    def release(self, reservation: Reservation) -> None:
        del self.reservations[reservation]
        self.with_licenses.pop(reservation, None)
        reservation.spares.clear()
        for name in reservation.holds:
            self.by_node[name].remove(reservation)
            if not self.by_node[name]:
                del self.by_node[name]
        self.changed.update(reservation.holds)

    def spare(self, name: str, reservation: Reservation, now: float, order: Order) -> FreeResources:
        """What is left on a node as a reservation starts, for a job at this place in the queue."""
        at = max(now, reservation.start)
        free = self._nodes[name].free_at(at, by_walltimes=reservation.firm)
        others = self.by_node[name]
        self.visits += len(others)
        holding = [each for each in others if each.start <= at < each.end and each.order < order]
        known = reservation.spares.get(name)
        if known is None or known[0] is not free or known[1] != holding:
            left = free.minus([each.holds[name] for each in holding])
            known = reservation.spares[name] = free, holding, left
        return known[2]

    def spares(
        self, name: str, candidate: Candidate, start: float
    ) -> Iterator[tuple[Reservation, FreeResources]]:
        """Yields each reservation on the node that binds the job, with what that leaves over."""
        for reservation in self.by_node.get(name, ()):
            if reservation.binds(candidate, start):
                yield reservation, self.spare(name, reservation, start, candidate.order)
