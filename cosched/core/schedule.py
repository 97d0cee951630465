"""A scheduling pass: GPU jobs, then frozen jobs, then CPU jobs, and fillers in what is left idle.

Each of the two queues starts jobs in order until one does not fit. That one becomes its head and
gets a reservation, which the rest backfill around. CPU jobs also work around the GPU queue's
reservation. GPU jobs work around the CPU queue's only when they would otherwise starve its head.
"""

import math
from functools import partial

from cosched.core import backfill, dependencies, filling, gpu_choice, lending, parting, starting
from cosched.core.backfill import Reservation
from cosched.core.cluster import Cluster
from cosched.core.job import Job
from cosched.core.limits import over_limit
from cosched.core.preemption import preempt
from cosched.core.queue import Head, Lane, Rank, Shape
from cosched.core.views import Views

# Work, not time, bounds a pass, so that a run can be repeated exactly.
STARTS_PER_PASS = 1000
# How long a CPU head lets GPU jobs overtake it, unless it needs whole nodes.
PATIENCE_S = 3600
_REPLAN_S = 300
_SLACK = 1 / 8


def schedule(cluster: Cluster, now: float) -> None:
    """Call again soon while `cluster.queue.restless`, and now and then in any case."""
    cluster.survey()
    dependencies.propagate(cluster, now)
    cluster.release_deferred(now)
    lending.mark_overdue(cluster, now)
    parting.keep_apart(cluster, now)
    _follow_demand(cluster, now)
    work = _Pass(cluster, now)
    if cluster.fillers:
        filling.promote(cluster, work, now)
    work.serve(first=True)
    if cluster.frozen:
        lending.thaw(cluster, now)
        work.forget_plans()
    work.serve(first=False)
    parting.keep_apart(cluster, now)
    if cluster.fillers or cluster.queue.fillers:
        filling.fill(cluster, work, now)
    cluster.stranding.settle(cluster.touched, now)
    cluster.touched.clear()
    dependencies.propagate(cluster, now)


def _follow_demand(cluster: Cluster, now: float) -> None:
    targets = cluster.reserve.targets(cluster.queue.gpus_asked(), now)
    for model, count in cluster.ready_targets.items():
        # A small fall waits until the CPU jobs are being tried anyway.
        if count * (1 - _SLACK) < targets.get(model, 0) < count and not cluster.queue.awake[False]:
            targets[model] = count
        elif targets.get(model, 0) < count:
            cluster.queue.wake()
    cluster.ready_targets = targets


class _Pass:
    def __init__(self, cluster: Cluster, now: float) -> None:
        self._cluster = cluster
        self._queue = cluster.queue
        self._now = now
        self._starts_left = STARTS_PER_PASS
        self.forget_plans()

    def forget_plans(self) -> None:
        self.views = Views(self._cluster)
        self._plans: dict[bool, Reservation | None] = {}

    def serve(self, *, first: bool) -> None:
        awake = self._queue.awake[first]
        if not awake:
            return
        hopeless: set[Shape] = set()
        longest_s: dict[Shape, float] = {}
        head = None
        while self._starts_left and (head := self._start_in_order(first, hopeless)):
            options = [shape for shape in awake if self.views.might_fit(shape)]
            longest_s = dict.fromkeys(awake, 0.0) | dict.fromkeys(options, math.inf)
            if not options and not self._review_is_due(head):
                break
            if self._plan(first) is None:
                # Its nodes are out of service. It must not block the jobs whose nodes are not.
                hopeless.add(head.shape)
                self._queue.heads[first] = None
                self._queue.wake(first=first)
                self._plans.pop(first)
            elif not self._force(head):
                self._backfill(first, options, longest_s)
                break
        if self._starts_left:
            for shape in awake:
                shape.longest_s = longest_s.get(shape, math.inf) if head else math.inf
            awake.clear()

    def to_respect(self, job: Job, *, senior: bool) -> list[Reservation]:
        """For a job outside the queues' order. If `senior`, it goes before its own queue's head."""
        first = self._queue.shape_of(job).goes_first
        plans = self._to_respect(first, None)
        return self._outlasted(job, [r for r in plans if not (senior and r is self._plans[first])])

    def _start_in_order(self, first: bool, hopeless: set[Shape]) -> Head | None:
        queue = self._queue
        head = queue.heads[first]
        if head and self.standing(Lane.of(head.job), head.shape) is None:
            queue.depose(head)
        while self._starts_left:
            if (head := queue.heads[first]) is None:
                shapes = [shape for shape in queue.shapes[first] if shape not in hopeless]
                found = [(*best, s) for s in shapes if (best := queue.best(s, self.standing))]
                if not found:
                    return None
                _, job, shape = min(found)
                head = queue.heads[first] = Head(job, shape, self._now)
            elif head.shape not in queue.awake[first]:
                return head
            if not self._try(head.job, head.shape, head):
                return head
        return None

    def _review_is_due(self, head: Head) -> bool:
        """Whether a head needs the reserve, or cannot run at all, seldom changes."""
        cluster = self._cluster
        due = self._now >= min(head.promised_at, head.planned_at + _REPLAN_S)
        return due or bool(cluster.preemptible) or not cluster.endings

    def _force(self, head: Head) -> bool:
        """Take the reserve or preempt, if the head has no other way. True if it has started."""
        reservation = self._plan(head.shape.goes_first)
        assert reservation is not None
        head.planned_at = -math.inf if reservation.takes_reserve else self._now
        if reservation.takes_reserve and self._try(head.job, head.shape, head, reserve=False):
            return True
        if self._cluster.preemptible:
            respected = next(iter(self._to_respect(head.shape.goes_first, head)), None)
            preempt(self._cluster, self.views, head, respected, self._now)
            self.forget_plans()
        return False

    def _backfill(self, first: bool, shapes: list[Shape], longest_s: dict[Shape, float]) -> None:
        """A failed job rules out its shape's jobs that outlast the same reservations."""
        tops: dict[Shape, tuple[Rank, Job]] = {}
        stale = shapes
        while self._starts_left:
            for shape in stale:
                tops.pop(shape, None)
                if best := self._queue.best(shape, self.standing, longest_s[shape]):
                    tops[shape] = best
            if not tops:
                return
            shape = min(tops, key=lambda s: tops[s][0])
            _, job = tops[shape]
            if self._try(job, shape, None):
                stale = [shape for shape in tops if self.views.might_fit(shape)]
                tops.clear()
            else:
                outlasted = self._outlasted(job, self._to_respect(first, None))
                longest_s[shape] = backfill.longest_window_s(outlasted, self._now)
                stale = [shape]

    def _try(self, job: Job, shape: Shape, head: Head | None, *, reserve: bool = True) -> bool:
        """`head` if the job is starting in its turn, and not as backfill."""
        if not self.views.might_fit(shape, reserve=reserve):
            return False
        cluster, first = self._cluster, shape.goes_first
        firm = self._to_respect(first, head)
        for respected in self._courtesies(first, firm):
            outlasted = self._outlasted(job, respected)
            others = [r for r in respected if first and r is self._plans.get(False)]
            find = partial(
                starting.find_room,
                cluster,
                self.views,
                now=self._now,
                outlasted=outlasted,
                undisturbed=others,
                reserve=reserve,
                preferred=job.spec.preferred_hosts,
            )
            if parts := find(shape):
                break
        else:
            return False
        parts = gpu_choice.best_room(cluster, job, shape, self._now, find) or parts
        starting.start(cluster, job, parts, outlasted, self._now)
        self._queue.tidy(shape, job)
        self._starts_left -= 1
        if first and (overtaken := self._queue.heads[False]) and not overtaken.binds:
            # It may have put off the CPU head, which leaves more time to backfill in.
            overtaken.promised_at = math.inf
            self._queue.wake(first=False)
        self.views = Views(cluster)
        # Backfill keeps the plans that it has respected, so that it cannot creep past them.
        self._plans = {k: r for k, r in self._plans.items() if any(r is x for x in respected)}
        own = self._queue.heads[first]
        if own and own.job is job:
            self._plans.pop(first, None)
            self._queue.depose(own)
        return True

    def _to_respect(self, first: bool, head: Head | None) -> list[Reservation]:
        """Of two heads that are in each other's way, the one that has waited longer goes first."""
        other = self._queue.heads[not first]
        plans = [] if head else [self._plan(first)]
        if other and first:
            senior = head is not None and head.since <= other.since
            plans += [self._plan(False)] if not senior and self._binds(other) else []
        elif other:
            senior = head is not None and head.since < other.since and self._binds(head)
            plans += [] if senior else [self._plan(True)]
        return [plan for plan in plans if plan]

    def _courtesies(self, first: bool, firm: list[Reservation]) -> list[list[Reservation]]:
        """A GPU job that has a choice keeps off nodes that are emptying for a whole-node job."""
        other = self._queue.heads[False] if first else None
        emptying = other and not other.binds and self.views.needs_reserve(other.shape)
        plan = self._plan(False) if emptying else None
        return [[*firm, plan], firm] if plan else [firm]

    def _binds(self, head: Head) -> bool:
        """A job that could be frozen binds only once GPU jobs are what it waits for."""
        if not head.binds:
            whole_nodes = self.views.needs_reserve(head.shape)
            if whole_nodes and not head.shape.can_freeze:
                head.binds = True
            elif whole_nodes or self._now - head.since > PATIENCE_S:
                plan = self._plan(False)
                tenants = plan.in_the_way if plan else []
                last_is_gpu_job = bool(tenants) and tenants[-1].job.wants_gpus
                head.binds = last_is_gpu_job and not any(tenant.frozen for tenant in tenants)
        return head.binds

    def _outlasted(self, job: Job, reservations: list[Reservation]) -> list[Reservation]:
        return [r for r in reservations if not r.allows(job.spec.walltime_s, self._now)]

    def _plan(self, first: bool) -> Reservation | None:
        if first not in self._plans:
            self._plans[first] = None
            if head := self._queue.heads[first]:
                cluster, views = self._cluster, self.views
                found = backfill.reserve(cluster, views, head.shape, self._now, head)
                self._plans[first], head.promised_at = found, found.at if found else math.inf
        return self._plans[first]

    def standing(self, lane: Lane, shape: Shape) -> tuple[float, float] | None:
        if over_limit(self._cluster, lane, shape):
            return None
        return self._cluster.fair_share.standing(lane.user, lane.account, self._now)
