"""Starts the jobs that fit, in the order of the queue.

A job starts if it fits beside the reservations of the top jobs that are ahead of it. So starting in
order and backfill are the same step.

Only the shapes that may have become able to start are tried: those that are awake, and those that
might fit a node which has more to offer than at the last pass.
"""

import heapq

from cosched.core.execution import learning
from cosched.core.resources.node_index import EVERY_NODE
from cosched.core.scheduling import starting
from cosched.core.scheduling.availability import Availability
from cosched.core.scheduling.freed_nodes import FreedNodes
from cosched.core.scheduling.top_jobs import TopJobs
from cosched.core.scheduling.window_changes import is_shut_out
from cosched.core.state.cluster import Cluster
from cosched.core.state.reserved.windows import SHUT_OUT
from cosched.core.state.shape import (
    FIRST,
    LAST,
    BackfillWindow,
    Entry,
    Line,
    Order,
    Shape,
    just_after,
)

# One for each line of a shape that has failed. Only a line that is within them all can do better.
_Windows = tuple[BackfillWindow, ...]


class SchedulingPass:
    def __init__(self, cluster: Cluster, now: float) -> None:
        self._cluster, self._now = cluster, now
        self._queue, self._index = cluster.queue, cluster.queue.index
        self._top_jobs = TopJobs(cluster, now)
        self._freed = FreedNodes(cluster, now)
        # The shapes that have been tried, and those of which a job has found no room.
        self._tried = self._failed = 0
        # The next line to try of each shape that has one.
        self._next_lines: list[tuple[Order, Line, _Windows, bool]] = []
        # The shapes that are left for the next pass.
        self._skipped = 0
        # The place of the last job that only GPU headroom may have stopped.
        self._kept_waiting = FIRST
        self._has_started = False
        self.update_headroom()

    def run(self, work: int) -> None:
        """Starts jobs until no more fit, or until it has done this much of `Cluster.work`."""
        index = self._index
        if not self._start_jobs(work):
            postponed = self._put_off()
            # The front of the queue took all the work in vain. Go on where the last pass stopped.
            if not self._has_started and (left := postponed & index.left_over):
                self._skipped = postponed & ~left
                self._start_jobs(work, by_shape=True)
                index.left_over = self._put_off()
                postponed = self._skipped | index.left_over
            while self._review_next():
                pass
            index.left_over = index.left_over & postponed or postponed
        self._freed.finish(self._tried)
        self._cluster.timeline.changed.clear()

    def _start_jobs(self, work: int, *, by_shape: bool = False) -> bool:
        """Returns whether it has tried every job that might fit.

        `by_shape` finishes each shape before the next. One that is left half tried begins again in
        the next pass, so enough of those would keep every pass from getting further. So would the
        reviews that come before the first try, so it does not count their work.
        """
        cluster = self._cluster
        work_limit = cluster.work + work
        while cluster.work < work_limit or (by_shape and self._is_half_tried()):
            work_before = cluster.work
            order, shape = self._first_untried()
            if self._next_order() < (LAST if by_shape else order):
                order, shape = self._next_order(), None
            if order == LAST:
                if not self._review_next():
                    return True
            elif self._top_jobs.review_before(order):
                work_limit += cluster.work - work_before if by_shape else 0
            elif shape:
                self._try(shape.lines[0], (), bool(self._index.awake >> shape.slot & 1))
            else:
                _, line, windows, anywhere = heapq.heappop(self._next_lines)
                if anywhere or self._fits_freed(line.shape, FIRST if by_shape else order):
                    self._try(line, windows, anywhere)
        return False

    def _is_half_tried(self) -> bool:
        """Whether a shape has failed so far, and has a line left to try."""
        return not self._has_started and self._next_order() != LAST

    def _put_off(self) -> int:
        """Returns the shapes that are yet to be tried, and forgets how far each had got."""
        while self._next_lines:
            _, line, _, anywhere = self._next_lines.pop()
            if anywhere:
                self._queue.wake(line.shape)
            elif line.shape.lines:
                self._tried &= ~(1 << line.shape.slot)
        return self._untried()

    def reserve_for_all(self) -> None:
        """Gives every top job its reservation, for a step that is to start jobs out of order."""
        while self._top_jobs.review_before(LAST):
            pass

    def update_headroom(self) -> None:
        for name, may_be_less in self._cluster.headroom.update(self._cluster.free, self._now):
            self._cluster.timeline.changed.add(name)
            if may_be_less:
                self._queue.freed[name] = None

    def _turn(self, line: Line) -> Order:
        """Returns the place at which a line is tried, and which reservations bind it."""
        due, number = line.order
        return (
            (due - self._cluster.order.large_job_lead_s, number) if line.shape.large else line.order
        )

    def _first_untried(self) -> tuple[Order, Shape | None]:
        index = self._index
        while untried := self._untried():
            shape = index.first(untried & ~index.large)
            turn = shape.order if shape else LAST
            large = index.first(untried & index.large)
            if large and self._turn(large.lines[0]) < turn:
                turn, shape = self._turn(large.lines[0]), large
            assert shape
            if index.awake >> shape.slot & 1 or self._fits_freed(shape, turn):
                return turn, shape
        return LAST, None

    def _fits_freed(self, shape: Shape, turn: Order) -> bool:
        # A reservation that is yet to be reviewed may be about to move.
        place = min(turn, just_after(self._top_jobs.reviewed_to))
        return self._freed.might_fit(shape, place, self._skipped)

    def _next_order(self) -> Order:
        lines = self._next_lines
        while lines and not (lines[0][1].entries and lines[0][1].limit is None):
            _, line, windows, anywhere = heapq.heappop(lines)
            self._go_on(line.shape, windows, anywhere)
        return lines[0][0] if lines else LAST

    def _review_next(self) -> bool:
        """Reviews the top jobs that no later job has made due. That may free nodes."""
        up_to = max(self._top_jobs.last_to_review(), self._kept_waiting)
        return up_to != FIRST and self._top_jobs.review_before(just_after(up_to))

    def _untried(self) -> int:
        if self._queue.freed:
            self._freed.collect()
        index = self._index
        return (index.awake | self._freed.shapes & index.all & ~self._tried) & ~self._skipped

    def _try(self, line: Line, windows: _Windows, anywhere: bool) -> None:
        """Tries to start the line's first job, and notes which line of its shape to try next."""
        cluster, queue, shape, now = self._cluster, self._queue, line.shape, self._now
        bit = 1 << shape.slot
        self._tried |= bit
        # A shape that was asleep fits on none of the other nodes.
        among = EVERY_NODE if anywhere or not shape.one_chunk else self._freed.nodes
        if among == EVERY_NODE and not starting.might_fit(cluster, shape, self._open_to(shape)):
            cluster.work += 5
            self._failed |= bit
            self._index.awake &= ~bit
            return
        # A try takes some dozens of operations on bitsets of nodes.
        cluster.work += 30 + len(cluster.nodes) // 400
        if limit := cluster.over_limit(line.job, shape):
            queue.hold_back(line, limit.key)
            self._top_jobs.drop_outdated()
        elif is_shut_out(cluster, line, now):
            queue.hold_back(line, SHUT_OUT)
            self._top_jobs.drop_outdated()
        else:
            job, top = line.job, cluster.top_jobs.get(shape.job_class)
            headroom = not (top and top.line is line and top.takes_headroom)
            candidate = Entry(job, shape, self._turn(line), line.length)
            availability = Availability(cluster, candidate, now, headroom=headroom)
            if starting.try_start(availability, job, among):
                if candidate.order < self._top_jobs.reviewed_to:
                    self._top_jobs.start_again()
                self._after_start(line)
            elif line.limit:
                self._top_jobs.drop_outdated()
            else:
                self._failed |= bit
                windows += (availability.backfill_window(),)
                if cluster.headroom.ready and starting.might_fit(cluster, shape):
                    self._kept_waiting = max(self._kept_waiting, line.order)
        self._index.awake &= ~bit
        self._go_on(shape, windows, anywhere)

    def _open_to(self, shape: Shape) -> int:
        """Returns the nodes that reservations leave open to the shape's shortest job."""
        windows = self._cluster.timeline.windows
        if not windows.by_name or shape.terms.reservation:
            return EVERY_NODE
        closed = windows.closed(shape.terms, shape.shortest_s, self._now)
        return ~(closed if shape.gpu_milli else closed | windows.fully_kept())

    def _after_start(self, line: Line) -> None:
        self._has_started = True
        if line.shape.gpu_milli:
            self.update_headroom()
        self._freed.retry_later(self._failed)
        self._top_jobs.drop_outdated()
        if line.entries:
            learning.revise(self._cluster, line.job)

    def _go_on(self, shape: Shape, windows: _Windows, anywhere: bool) -> None:
        if not shape.lines or (windows and shape.shortest_s > max(windows[-1])):
            return
        if line := next(shape.lines_within(windows), None):
            heapq.heappush(self._next_lines, (self._turn(line), line, windows, anywhere))
        else:
            self._index.set_shortest(shape, min([each.length[0] for each in shape.lines]))
            self._cluster.work += len(shape.lines) // 4
