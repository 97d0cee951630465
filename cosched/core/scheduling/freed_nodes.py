"""Finds the sleeping shapes that might start because nodes have more to offer.

Each freed node has a set of shapes that are yet to be tried on it. The set begins as every shape,
and narrows as jobs start on the node and reservations come to bind it. What a pass does not get to
stays in `Queue.untried_on` for the next.
"""

from functools import reduce
from operator import or_

from cosched.core.resources.free_resources import FreeResources
from cosched.core.state.cluster import Cluster
from cosched.core.state.reserved.windows import OUTSIDE
from cosched.core.state.shape import FIRST, Order, Shape, just_after
from cosched.core.state.timeline import Reservation

# With more freed nodes than this, trying every shape costs less than asking what fits each.
_MOST_FREED = 512


class FreedNodes:
    """Valid for one pass."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self._cluster, self._now, self._index = cluster, now, cluster.queue.index
        self._untried_on = cluster.queue.untried_on
        # The nodes as a bitset, and the shapes that are yet to be tried on any of them.
        self.nodes = cluster.free.bits(self._untried_on) if self._untried_on else 0
        self.shapes = reduce(or_, self._untried_on.values(), 0)
        # By node: what was free and which reservations counted when its set was last narrowed.
        self._narrowed_for: dict[str, tuple[FreeResources | None, list[Reservation]]] = {}
        # By node: the shapes that had failed before a start freed something there.
        self._tried_too_soon: dict[str, int] = {}

    def collect(self) -> None:
        """Takes in the nodes that have been freed since the last call."""
        cluster, index, untried_on = self._cluster, self._index, self._untried_on
        freed, free = cluster.queue.freed, cluster.free
        if index.all:
            self.nodes |= free.bits(freed)
            self.shapes = index.all
            for name in freed:
                untried_on[name] = index.all
                self._narrowed_for.pop(name, None)
        freed.clear()
        most = min(_MOST_FREED, index.all.bit_count() + 1)
        if len(untried_on) > most and len(untried_on.keys() & free.with_cores) > most:
            cluster.queue.wake()
            untried_on.clear()
            self.shapes = 0

    def retry_later(self, failed: int) -> None:
        """Call after a start, which can free headroom, or more cores than it takes back."""
        for name in self._cluster.queue.freed:
            if (free := self._cluster.free.node_resources.get(name)) is not None:
                self._tried_too_soon[name] = failed & self._index.fitting(
                    free, free.freezable_cores
                )

    def might_fit(self, shape: Shape, place: Order, ahead: int) -> bool:
        """Returns whether the shape is worth trying. If not, it leaves `shapes`.

        The reservations before `place` count. They do not bind the shapes in `ahead`.
        """
        bit, found, narrowed = 1 << shape.slot, False, []
        for name, shapes in self._untried_on.items():
            if shapes & bit:
                state = self._state_of(name, place)
                if self._narrowed_for.get(name) != state:
                    self._narrowed_for[name] = state
                    shapes &= self._fitting_on(*state) | ahead
                    narrowed.append((name, shapes))
                if found := bool(shapes & bit):
                    break
        if narrowed:
            self._keep(narrowed)
        return found

    def finish(self, tried: int) -> None:
        """Leaves for the next pass what this one has not tried."""
        untried_on, queued = self._untried_on, self._index.all
        left = {name: shapes & ~tried for name, shapes in untried_on.items()}
        for name, shapes in self._tried_too_soon.items():
            left[name] = left.get(name, 0) | shapes
        self._keep([(name, shapes & queued) for name, shapes in left.items()])

    def _keep(self, sets: list[tuple[str, int]]) -> None:
        for name, shapes in sets:
            if shapes:
                self._untried_on[name] = shapes
            else:
                self._untried_on.pop(name, None)
        self.shapes = reduce(or_, self._untried_on.values(), 0)

    def _state_of(self, name: str, place: Order) -> tuple[FreeResources | None, list[Reservation]]:
        planned = self._cluster.timeline.by_node.get(name, ())
        binding = [each for each in planned if each.order < place and self._now < each.end]
        return self._cluster.free.node_resources.get(name), binding

    def _fitting_on(self, free: FreeResources | None, reservations: list[Reservation]) -> int:
        """Returns the shapes that might start a chunk on this node, beside these reservations."""
        if free is None:
            return 0
        cluster, index, now, name = self._cluster, self._index, self._now, free.node
        timeline, windows = cluster.timeline, cluster.timeline.windows
        cluster.work += 10
        shapes = index.fitting(free)
        shapes = shapes and shapes & index.within_cores(cluster.free.cores)
        for reservation in reservations if shapes else ():
            spare = timeline.spare(name, reservation, now, just_after(reservation.order))
            shapes &= index.ending_within(reservation.start - now) | index.fitting(spare)
        # No job takes cores back on a node where one ahead of it has a planned start.
        if free.freezable_cores and free.gpu_milli and all(r.order == FIRST for r in reservations):
            shapes |= index.with_gpus & index.fitting(free, free.freezable_cores)
        if not shapes:
            return 0
        node = cluster.free.bits([name])
        if windows.by_name:
            outside = index.ending_within(windows.closes_at(node, now) - now)
            if name in windows.partial and not free.freezable_cores:
                outside &= index.fitting(windows.offer(free, OUTSIDE, 1, now))
            shapes &= outside | index.with_reservation
        return sum([self._with_room(nodes, shapes & its) for nodes, its in index.allowed_on(node)])

    def _with_room(self, nodes: int, shapes: int) -> int:
        """Leaves out the CPU jobs of many chunks for which these nodes have too few cores."""
        cluster, index, windows = self._cluster, self._index, self._cluster.timeline.windows
        if not (wide := shapes & index.wide & ~index.with_reservation):
            return shapes
        if windows.by_name:
            nodes &= ~(windows.closed(OUTSIDE, 1, self._now) | windows.fully_kept())
        cores = cluster.free.cores_on(nodes, index.least_memory_mib(wide))
        return shapes & ~wide | wide & index.within_cores(cores)
