"""Keeps a reservation for the first waiting job of each class, which later jobs must not delay.

A reservation is planned only when a later job could otherwise start, and is kept from pass to pass
while it holds.
"""

from cosched.core.resources.node_index import EVERY_NODE
from cosched.core.scheduling.availability import Availability
from cosched.core.scheduling.planning import earliest_start
from cosched.core.scheduling.preemption import preempt
from cosched.core.scheduling.window_changes import is_shut_out
from cosched.core.state.cluster import Cluster
from cosched.core.state.reserved.windows import SHUT_OUT
from cosched.core.state.shape import FIRST, LAST, Line, Order, Shape, just_after
from cosched.core.state.timeline import Reservation
from cosched.core.state.top_job import TopJob
from cosched.model.prediction import MOST_SLIP_S

# After this long as a top job, a job may take GPU headroom.
PATIENCE_S = 3600
# A start that waits for a job with no walltime is only a guess, and may slip by this much.
_MOST_GUESSED_SLIP_S = 7 * 86_400
_MOST_TOP_JOBS = 64
# A plan that took more work than this is improved on at most this often.
_CHEAP_WORK, _IMPROVE_EVERY_S = 150, 60


class TopJobs:
    """Reviews the reservations in the order of the queue, once in a pass."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self._cluster, self._now = cluster, now
        # The reservations up to this place in the queue have been reviewed.
        self.reviewed_to = FIRST
        self._classes: list[object] = []
        # The shapes of the other classes and the first of them, as of this count of changes.
        self._unreviewed, self._seen_changes = 0, -1
        self._next: Shape | None = None
        self.drop_outdated()

    def drop_outdated(self) -> None:
        """Releases the reservations of jobs that have started, left or moved."""
        changed = self._cluster.ledger.changed
        for job_class, top in list(self._cluster.top_jobs.items()):
            if top.tallies and not changed.isdisjoint(top.tallies):
                top.tallies = None
            if not top.is_current or top.line.shape.job_class != job_class:
                self._release(self._cluster.top_jobs.pop(job_class).reservation)
                if job_class in self._classes:
                    self._classes.remove(job_class)
                    self._seen_changes = -1
        changed.clear()

    def start_again(self) -> None:
        """Call when a job has started ahead of reservations that were already reviewed."""
        self.reviewed_to, self._classes, self._seen_changes = FIRST, [], -1

    def last_to_review(self) -> Order:
        """The place up to which top jobs need a review even if no job waits behind them."""
        if self._cluster.preemptible:
            return LAST
        return max(
            [top.reservation.order for top in self._cluster.top_jobs.values()], default=FIRST
        )

    def review_before(self, place: Order) -> bool:
        """Reviews top jobs that are ahead of this place. Returns whether there was one.

        It stops once there may be other jobs to try, and before it plans for another class.
        """
        cluster, queue, index = self._cluster, self._cluster.queue, self._cluster.queue.index
        if self._seen_changes != index.changes:
            self._seen_changes, self._unreviewed = index.changes, index.all
            reviewed = sum([index.by_class.get(job_class, 0) for job_class in self._classes])
            self._pass_over(reviewed | index.hopeless)
        awake, has_reviewed = index.awake, False
        while (shape := self._next) and shape.order < place:
            top = cluster.top_jobs.get(shape.job_class)
            top = top if top and top.line is shape.lines[0] else None
            if has_reviewed and top is None:
                break
            self._review_first_of(shape, top)
            has_reviewed = True
            if queue.freed or index.awake != awake or self._seen_changes != index.changes:
                break
        return has_reviewed

    def _review_first_of(self, shape: Shape, top: TopJob | None) -> None:
        cluster, index = self._cluster, self._cluster.queue.index
        line = shape.lines[0]
        cluster.work += 10
        is_within = top and self._is_still_within_limits(top)
        if limit := None if is_within else cluster.over_limit(line.job, shape):
            cluster.queue.hold_back(line, limit.key)
            self.drop_outdated()
        elif is_shut_out(cluster, line, self._now):
            cluster.queue.hold_back(line, SHUT_OUT)
            self.drop_outdated()
        elif top := self._review(line):
            if top.tallies is None:
                rules = cluster.ledger.rules_for(top.job.record.owner.name, top.job.spec)
                top.tallies = frozenset(rules.running)
            self._classes.append(shape.job_class)
            self._pass_over(index.by_class[shape.job_class])
            self.reviewed_to = max(self.reviewed_to, line.order)
            if cluster.preemptible and preempt(cluster, top, self._now):
                self._replan(top)
        else:
            # It must not block the jobs whose nodes are in service.
            index.hopeless |= 1 << shape.slot
            self._pass_over(index.hopeless)

    def _is_still_within_limits(self, top: TopJob) -> bool:
        """Is quicker than `over_limit`. Any account's GPU job can change what guarantees leave."""
        cluster, shape = self._cluster, top.line.shape
        return top.tallies is not None and (
            not shape.gpu_milli
            or cluster.ledger.leaves_guarantees(top.job.spec, cluster.size_of(shape))
        )

    def _pass_over(self, shapes: int) -> None:
        self._unreviewed &= ~shapes
        has_room = len(self._classes) < _MOST_TOP_JOBS
        self._next = self._cluster.queue.index.first(self._unreviewed) if has_room else None

    def _review(self, line: Line) -> TopJob | None:
        cluster, now, job_class = self._cluster, self._now, line.shape.job_class
        top = cluster.top_jobs.get(job_class)
        if top is None or top.line is not line:
            old = top.reservation if top else Reservation(now, now, {})
            if top is None:
                cluster.timeline.reserve(old)
            top = cluster.top_jobs[job_class] = TopJob(line, line.job, now, old)
        elif not top.takes_headroom and now >= top.since + PATIENCE_S and cluster.headroom.ready:
            top.takes_headroom = True
            cluster.queue.wake(line.shape)
        elif self._still_holds(top) and not (top.may_improve and now >= top.improve_at):
            return top
        return top if self._replan(top) else None

    def _availability(self, top: TopJob) -> Availability:
        return Availability(self._cluster, top.line, self._now, headroom=not top.takes_headroom)

    def _still_holds(self, top: TopJob) -> bool:
        """Checks the reservation on the nodes that have changed, and notes any that may help."""
        cluster, reservation, shape = self._cluster, top.reservation, top.line.shape
        if reservation.start < self._now:
            reservation.end += self._now - reservation.start
            reservation.start = self._now
        free, start, timeline = cluster.free, reservation.start, cluster.timeline
        if top.nodes and top.nodes & timeline.windows.closed(
            shape.terms, top.line.length[1], start
        ):
            return False
        if shape.terms.licenses and not self._availability(top).has_licenses(start):
            return False
        availability = None
        for name in timeline.changed:
            holds = reservation.holds.get(name)
            if name not in free.node_resources:
                if holds:
                    return False
            elif holds or (not top.may_improve and free.is_among(name, shape.nodes)):
                cluster.work += 6
                then = cluster.nodes[name].free_at(reservation.start)
                top.may_improve |= bool(holds) or any(map(then.capacity, shape.request.groups))
                if holds:
                    availability = availability or self._availability(top)
                    if not availability.at(then, start).covers(holds):
                        return False
                    top.full_nodes &= ~free.bits([name])
        return True

    def _replan(self, top: TopJob) -> bool:
        """Replaces the top job's reservation. Returns False if it could never start."""
        cluster, now, old, shape = self._cluster, self._now, top.reservation, top.line.shape
        work_before, is_own = cluster.work, old.job is top.job
        # Once predictions have put it off for too long, it stays where walltimes bound its wait.
        among = cluster.free.bits(old.holds) if is_own and old.firm else EVERY_NODE
        cluster.timeline.release(old)
        new = earliest_start(self._availability(top), among)
        if new is None and (among != EVERY_NODE or not top.takes_headroom):
            top.takes_headroom = True
            new = earliest_start(self._availability(top))
        if new is None:
            del cluster.top_jobs[shape.job_class]
            self._offer_licenses(old)
            cluster.queue.freed.update(dict.fromkeys(old.holds))
            return False
        top.earliest_at = min(top.earliest_at, new.start)
        timed = all(alloc.job.spec.walltime_s for alloc in new.waits_for)
        most_slip_s = MOST_SLIP_S if timed else _MOST_GUESSED_SLIP_S
        new.job, new.firm = top.job, new.start > top.earliest_at + most_slip_s
        cluster.timeline.reserve(new)
        top.reservation, top.may_improve = new, False
        top.nodes = cluster.free.bits(new.holds) if cluster.timeline.windows.all else 0
        top.improve_at = now + _IMPROVE_EVERY_S * (cluster.work - work_before > _CHEAP_WORK)
        after = just_after(new.order)
        top.full_nodes = cluster.free.bits(
            [name for name in new.holds if cluster.timeline.spare(name, new, now, after).cores <= 0]
        )
        cluster.work += 5 * len(new.holds)
        no_looser = new.start <= old.start and new.order <= old.order and new.firm >= old.firm
        if not (no_looser and new.end >= old.end and new.licenses == old.licenses):
            self._offer_licenses(old)
        for name, holds in old.holds.items():
            # An earlier end leaves more beside a reservation that starts later.
            makes_room = new.end < old.end and len(cluster.timeline.by_node.get(name, ())) > 1
            if makes_room or not (no_looser and new.holds.get(name) == holds):
                cluster.queue.freed[name] = None
        if new.start <= now and not new.waits_for:
            cluster.queue.wake(shape)
        return True

    def _offer_licenses(self, released: Reservation) -> None:
        if released.licenses:
            self._cluster.queue.index.awake |= self._cluster.queue.index.with_licenses

    def _release(self, reservation: Reservation) -> None:
        self._offer_licenses(reservation)
        self._cluster.timeline.release(reservation)
        self._cluster.queue.freed.update(dict.fromkeys(reservation.holds))
