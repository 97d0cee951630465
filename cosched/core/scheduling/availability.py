"""Computes how much of a node one waiting job may take: what is free, less what is kept."""

import math

from cosched.core.execution import interference, lending
from cosched.core.resources.free_resources import FreeResources
from cosched.core.state.cluster import Cluster
from cosched.core.state.shape import FIRST, BackfillWindow
from cosched.core.state.timeline import Candidate, Reservation, Timeline


class Availability:
    """One job's view of the nodes."""

    # It was found to fit, but not under few enough switches.
    too_scattered = False

    def __init__(
        self,
        cluster: Cluster,
        candidate: Candidate,
        now: float,
        *,
        headroom: bool = True,
        timeline: Timeline | None = None,
    ) -> None:
        """Without `headroom`, the job may take what is kept for GPUs."""
        self.cluster, self.candidate, self.now = cluster, candidate, now
        self.timeline = timeline or cluster.timeline
        self.shape = shape = candidate.shape
        # Whether it would be a borrower. That takes a single node.
        self.borrows = shape.can_freeze and shape.one_chunk
        # The reservations that have cut what it was offered.
        self.in_the_way: dict[Reservation, None] = {}
        self.meets_windows = (
            self.timeline.windows.concerns(shape.terms) and candidate.order != FIRST
        )
        self._closed: dict[float, int] = {}
        exempt = not headroom or shape.can_evict or shape.gpu_weight == 1
        exempt |= shape.terms.reservation is not None
        self._ready = {} if exempt else cluster.headroom.ready
        kind = shape.borrower_kind
        self._avoided = interference.gpu_jobs_slowed_by(cluster, kind) if kind else {}

    def usable(self, free: FreeResources) -> FreeResources:
        """Returns what the job may take of these resources, if there were no reservations."""
        if free.jobs and (self.shape.alone or free.node in self._avoided):
            return free.offering(0, 0)
        if not (gpus := self._ready.get(free.node)) or self._needs_headroom(free):
            return free
        # Until GPU jobs have shown their walltimes, only the borrower's own bounds their wait.
        borrows = self.borrows and (
            self.cluster.headroom.typical_walltime_s > 0 or self.candidate.length[1] < math.inf
        )
        cores, memory_mib = idle_headroom(self.cluster, free, gpus, self.now, borrows=borrows)
        # A job with a small part of a GPU may have as small a part of the headroom.
        part = 1 - self.shape.gpu_weight
        return free.offering(
            free.cores - round(part * cores), free.memory_mib - round(part * memory_mib)
        )

    def _needs_headroom(self, free: FreeResources) -> bool:
        """Whether a chunk of the job leaves too little of this node for even one GPU."""
        cores, memory_mib = self.cluster.headroom.for_one_gpu(free)
        cores, memory_mib = len(free.hardware.cores) - cores, free.hardware.memory_mib - memory_mib
        groups = self.shape.request.groups
        too_large = (g.cores > cores or (g.memory_mib or 0) > memory_mib for g in groups)
        return self.shape.alone or any(too_large)

    def at(self, free: FreeResources, start: float) -> FreeResources:
        """Returns what it may take from `start` until it ends, of what is free at `start`."""
        offer = self.unreserved(self.usable(free), start)
        return offer if free.core_unit == 1 else offer.in_whole_cores(free)

    def at_once(self, free: FreeResources) -> FreeResources:
        """Like `at`, for a start now. A planned start counts on every filler being gone."""
        if self.cluster.fillers:
            node, shape = self.cluster.nodes[free.node], self.shape
            if lending.filler_in_the_way(node, shape.priority, wants_gpus=shape.gpu_milli > 0):
                return free.offering(0, 0)
        offer = self.unreserved(self.usable(free), self.now)
        return offer if free.core_unit == 1 else offer.in_whole_cores(free)

    def closed(self, start: float) -> int:
        """Returns the nodes that advance reservations close to the job, if it starts then."""
        if not self.meets_windows:
            return 0
        if start not in self._closed:
            windows, asked = self.timeline.windows, (self.shape.terms, self.candidate.length[1])
            self._closed[start] = windows.closed(*asked, start)
            openings = windows.overlapped(*asked, start) if start == self.now else []
            # Only a job that ends before the last has more nodes, and before the first it has all.
            for each in openings[:1] + openings[1:][-1:]:
                self.in_the_way[Reservation(each.start, each.end, {})] = None
        return self._closed[start]

    def fully_kept(self) -> int:
        """Returns the nodes on which advance reservations keep every free core from the job."""
        is_outside = self.meets_windows and not self.shape.terms.reservation
        return self.timeline.windows.fully_kept() if is_outside else 0

    def has_licenses(self, start: float) -> bool:
        """Whether the job's licences are to spare from then on, if jobs end as expected."""
        timeline = self.timeline
        if not self.shape.terms.licenses or self.candidate.order == FIRST:
            return True
        found = timeline.licenses.obstacle(self.candidate, start, timeline.with_licenses)
        if found and (keeper := found[1]):
            if not isinstance(keeper, Reservation):
                keeper = Reservation(keeper.start, keeper.end, {})
            self.in_the_way[keeper] = None
        return found is None

    def unreserved(self, free: FreeResources, start: float) -> FreeResources:
        if self.meets_windows:
            if (closed := self.closed(start)) and self.cluster.free.is_among(free.node, closed):
                return free.offering(0, 0)
            if free.node in (windows := self.timeline.windows).partial:
                free = windows.offer(free, self.shape.terms, self.candidate.length[1], start)
        if free.node in self.timeline.by_node:
            for reservation, spare in self.timeline.spares(free.node, self.candidate, start):
                self.in_the_way[reservation] = None
                free = free.within(spare)
        # What is kept on a node counts as a job there.
        return free.offering(0, 0) if self.shape.alone and free.jobs else free

    def backfill_window(self) -> BackfillWindow:
        """Returns the lengths of job that would avoid at least one reservation in the way."""
        longest_s = [0.0, 0.0]
        for each in self.in_the_way:
            # Rounding must not let the job that has just failed into its own window.
            gap_s = min(each.start - self.now, self.candidate.length[each.firm] - 1e-3)
            longest_s[each.firm] = max(longest_s[each.firm], gap_s)
        return BackfillWindow(*longest_s)


def idle_headroom(
    cluster: Cluster, free: FreeResources, gpus: int, now: float, *, borrows: bool = False
) -> tuple[int, int]:
    """The cores and MiB that must stay free for a node's ready GPUs, beyond what is lent.

    Cores count as lent only as far as a GPU job could take them back.
    """
    gpus = min(gpus, free.free_gpus)
    cores, memory_mib = (gpus * each for each in cluster.headroom.for_one_gpu(free))
    if not cluster.policy.lend:
        return cores, memory_mib
    cores -= free.evictable_cores
    if cores > 0 and (borrows or free.freezable_cores):
        most = cores if borrows else free.freezable_cores
        cores -= min(most, lending.cores_back_soon(cluster, cluster.nodes[free.node], now))
    return max(0, cores), max(0, memory_mib - free.evictable_mib)
