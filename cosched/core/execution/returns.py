"""Plans when frozen jobs get their cores back, going by the walltimes of the jobs on their node.

A return is a firm reservation, so no later job can put it off. It may still come one grace period
late, since a job that reaches its walltime has that long to end. So it is planned that much early.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from cosched.core.state.cluster import Cluster
from cosched.core.state.node import Node, NodeAllocation
from cosched.core.state.shape import FIRST
from cosched.core.state.timeline import FOREVER_S


class FreeCores:
    """The number of a node's cores that is free at each time, if these jobs were frozen."""

    def __init__(
        self, cluster: Cluster, node: Node, frozen: Sequence[NodeAllocation], now: float
    ) -> None:
        self._now, self._grace_s, name = now, cluster.grace_s, node.record.name
        self._changes = [(now, node.resources.cores)]
        for alloc in node.allocs.values():
            ends_at = now if alloc in frozen else min(alloc.ends_at, now + FOREVER_S)
            self._changes.append((max(now, ends_at), len(alloc.held_cores)))
        own = [cluster.timeline.return_of(alloc) for alloc in frozen]
        for each in cluster.timeline.by_node.get(name, ()):
            if each.order == FIRST and each not in own and each.end > now:
                # A job that returns late ends late.
                end = each.end + self._grace_s * (each.job is not None)
                self.take(each.holds[name].cores, max(now, each.start), end)

        for kept in cluster.timeline.windows.cores_kept(name, now):
            self.take(*kept)

    def take(self, cores: int, start: float, end: float) -> None:
        self._changes += (start, -cores), (end, cores)

    def first_return(self, alloc: NodeAllocation, not_before: float) -> float:
        """Returns the first time from which a frozen job could run to its walltime."""
        return self.first_fit(len(alloc.share.cores), self._held_s(alloc), not_before)

    def take_for(self, alloc: NodeAllocation, start: float) -> None:
        self.take(len(alloc.share.cores), start, start + self._held_s(alloc))

    def _held_s(self, alloc: NodeAllocation) -> float:
        return alloc.walltime_left_s(self._now) + self._grace_s

    def first_fit(self, cores: int, seconds: float, not_before: float) -> float:
        """Returns the first time from which this many cores stay free for this long."""
        start, free = not_before, 0
        steps = [(at, sum(c for _, c in step)) for at, step in groupby(sorted(self._changes), _AT)]
        for (at, change), (until, _) in zip(steps, [*steps[1:], (math.inf, 0)], strict=True):
            if at >= start + seconds:
                break
            if (free := free + change) < cores:
                start = max(start, until)
        return start


_AT = itemgetter(0)


def freeze_left_s(cluster: Cluster, alloc: NodeAllocation, now: float) -> float:
    """Returns how far ahead a borrower's return may be planned."""
    return cluster.policy.max_frozen_s - cluster.grace_s - alloc.task.frozen_for(now)


def frees_no_cores_by(cluster: Cluster, name: str, at: float) -> bool:
    """Whether no walltime or reservation on the node can end by then. It is quick."""
    timeline = cluster.timeline
    reserved = name in timeline.by_node or name in timeline.windows.partial
    return not reserved and cluster.nodes[name].first_walltime_end > at


def plan_returns(
    cluster: Cluster,
    node: Node,
    borrowers: Sequence[NodeAllocation],
    now: float,
    taken: tuple[int, float] | None = None,
) -> list[tuple[NodeAllocation, float]] | None:
    """Returns when each borrower would resume if it were frozen now, or None if one is too late.

    `taken` is the cores that another job takes, and until when. Without it, the borrowers stay
    frozen for as long as they may.
    """
    cores, returns = FreeCores(cluster, node, borrowers, now), []
    if taken:
        cores.take(taken[0], now, taken[1])
    for alloc in sorted(borrowers, key=lambda each: -each.task.frozen_s):
        if alloc.ends_at <= now:
            return None  # It is in its grace period, and about to end.
        latest = now + freeze_left_s(cluster, alloc, now)
        if latest <= now or (at := cores.first_return(alloc, now if taken else latest)) > latest:
            return None
        cores.take_for(alloc, at)
        returns.append((alloc, at))
    # The returns that were planned before must still find their cores.
    return returns if cores.first_fit(0, math.inf, now) == now else None
