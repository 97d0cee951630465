"""Whose turn it is: a queue's jobs in order, found without looking at most of them.

Each user's first job bounds the rank of all their others. So users are taken in order, and a
user's jobs are looked into only when none of those before could have the turn.
"""

from bisect import bisect_left
from collections.abc import Mapping
from heapq import heapify, heappop, heapreplace

from cosched.core.cluster import Cluster
from cosched.core.limits import shapes_allowed
from cosched.core.shape import ANY_LENGTH, BY_ORDER, Entry, Line, Order, Shape, Window, first_within

# Lower goes first: priority, the account's and the user's past use, and the rest of its `Order`.
Rank = tuple[int, float, float, float, int]


def rank_of(cluster: Cluster, entry: Entry, now: float) -> Rank:
    user, account, _ = entry.line.lane
    account_use, user_use = cluster.fair_share.standing(user, account, now)
    priority, latest_start, number = entry.order
    return priority, account_use, user_use, latest_start, number


def first_of_shape(
    cluster: Cluster, shape: Shape, now: float, window: Window = ANY_LENGTH
) -> tuple[Rank, Entry] | None:
    lines = (
        line
        for line in shape.lines
        if (allowed := shapes_allowed(cluster, line)) is None or shape in allowed
    )
    entries = filter(None, (first_within(line.by_shape[shape], window) for line in lines))
    return min(((rank_of(cluster, entry, now), entry) for entry in entries), default=None)


def jobs_ahead(cluster: Cluster, entry: Entry, now: float) -> int:
    """By rank alone."""

    def ranked(other: Entry) -> Rank:
        return rank_of(cluster, other, now)

    own, lines = ranked(entry), cluster.queue.lines[entry.shape.goes_first].values()
    return sum(bisect_left(line.entries, own, key=ranked) for line in lines)


class Turns:
    """Good for as long as no job joins the queue. `windows` may narrow and lose shapes."""

    def __init__(
        self, cluster: Cluster, first: bool, windows: Mapping[Shape, Window], now: float
    ) -> None:
        self._cluster = cluster
        self._lines = cluster.queue.lines[first]
        self._windows = windows
        self._now = now
        # Each line, with a rank that none of its jobs betters.
        self._bounds: list[tuple[Rank, Line]] = []
        self._falls_seen = -1
        # For a line whose first job will not do: the first that did, of each shape.
        self._firsts: dict[Line, list[tuple[Order, Entry]]] = {}

    def first(self) -> Entry | None:
        """Of the jobs that their shape's window holds, and that are under their queue's limits."""
        cluster, now = self._cluster, self._now
        if self._falls_seen != cluster.fair_share.falls and self._windows:
            self._falls_seen = cluster.fair_share.falls
            lines = self._lines.values()
            self._bounds = [(rank_of(cluster, line.entries[0], now), line) for line in lines]
            heapify(self._bounds)
            cluster.work += 2 * len(lines)
        bounds = self._bounds
        while bounds and self._windows:
            bound, line = bounds[0]
            if (entry := self._first_in(line)) is None:
                heappop(bounds)
            elif (rank := rank_of(cluster, entry, now)) > bound:
                heapreplace(bounds, (rank, line))
            else:
                return entry
        return None

    def _first_in(self, line: Line) -> Entry | None:
        windows, allowed = self._windows, shapes_allowed(self._cluster, line)

        def window_of(shape: Shape) -> Window | None:
            return windows.get(shape) if allowed is None or shape in allowed else None

        if not line.entries:
            return None
        entry = line.entries[0]
        if (window := window_of(entry.shape)) and window.holds(entry.length):
            return entry
        if (firsts := self._firsts.get(line)) is None:
            shapes = windows.keys() & (line.by_shape.keys() if allowed is None else allowed)
            found = (first_within(line.by_shape.get(shape, []), windows[shape]) for shape in shapes)
            firsts = self._firsts[line] = [(BY_ORDER(entry), entry) for entry in found if entry]
            heapify(firsts)
            self._cluster.work += 5 + len(shapes)
        while firsts:
            _, entry = firsts[0]
            window = window_of(entry.shape)
            if window and entry.tasks and window.holds(entry.length):
                return entry
            if window and (other := first_within(line.by_shape.get(entry.shape, []), window)):
                heapreplace(firsts, (other.order, other))
            else:
                heappop(firsts)
        return None
