"""Jobs that could start, by shape, then by whose they are, then by walltime.

One failed placement rules out a whole shape, which then sleeps until there is more room. So no
pass sorts or scans the waiting jobs. A job that can no longer start drops out when it is next seen.
"""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cosched.core.job import Job, Kind
from cosched.core.policy import Policy
from cosched.core.request import WHOLE_GPU, Request
from cosched.core.spec import JobId

_Entry = tuple[int, int, Job]
_Key = tuple[Request, bool, bool, bool, Kind | None]
# Lower goes first: priority, the account's and the user's past use, and age.
Rank = tuple[int, float, float, int]


class Lane(NamedTuple):
    user: str
    account: str | None
    queue: str | None

    @classmethod
    def of(cls, job: Job) -> "Lane":
        return cls(job.record.owner.name, job.spec.account, job.spec.queue)


class Shape:
    """All that placement looks at in a job."""

    def __init__(self, job: Job, policy: Policy, kind: Kind | None = None) -> None:
        """`kind` is for a job that is to be kept apart from some others."""
        self.key, self.kind = _key(job, kind), kind
        self.may_fill = job.may_fill
        self.request = request = job.spec.request
        self.cores = request.cores
        self.gpu_milli = round(request.gpus * WHOLE_GPU)
        self.alone = request.exclusive or policy.one_job_a_node
        self.goes_first = job.wants_gpus and policy.gpus_first
        first = request.groups[0]
        can_be_one_node = len(request.groups) == 1 and (first.count == 1 or not first.own_node)
        self.can_freeze = policy.lend and job.may_freeze and can_be_one_node
        self.can_evict = policy.lend and job.spec.preemptible and not job.wants_gpus
        # Once it runs it may be a borrower, which is kept off the nodes of GPU jobs that it slows.
        may_yield = job.may_freeze or (job.spec.preemptible and not job.wants_gpus)
        self.shuns = kind if may_yield else None
        self.lanes: dict[Lane, dict[float, list[_Entry]]] = {}
        self.jobs = 0
        # While it sleeps, a job with a longer walltime than this is known not to fit.
        self.longest_s = math.inf


@dataclass(slots=True)
class Head:
    """The job that holds a queue's backfill reservation. It keeps it until it starts."""

    job: Job
    shape: Shape
    since: float
    # Whether the reservation also holds back the jobs that go first.
    binds: bool = False
    # It preempts a task only once, so that nothing can make the two go round in circles.
    preempted: frozenset[JobId] = frozenset()
    planned_at: float = -math.inf
    # The start that its latest reservation gave it.
    promised_at: float = math.inf


class Queue:
    def __init__(self, policy: Policy) -> None:
        # Each of these is a pair: for the jobs that go first, at True, and for the others.
        self.shapes: tuple[dict[Shape, None], dict[Shape, None]] = {}, {}
        # The shapes that have not been tried since they gained a job, or there was more room.
        self.awake: tuple[dict[Shape, None], dict[Shape, None]] = {}, {}
        self.heads: list[Head | None] = [None, None]
        # The shapes that may fill, each with whether every node has yet to be tried for it.
        self.fillers: dict[Shape, bool] = {}
        self._policy = policy
        self._wary: set[Kind] = set()
        self._interned: dict[_Key, Shape] = {}
        self._members: dict[int, Shape] = {}

    @property
    def restless(self) -> bool:
        """Whether a scheduling pass might start something."""
        return any(self.awake)

    def shape_of(self, job: Job) -> Shape:
        kind = job.kind if job.kind in self._wary else None
        shape = self._members.get(job.number) or self._interned.get(_key(job, kind))
        return shape or Shape(job, self._policy, kind)

    def set_wary(self, kinds: set[Kind]) -> None:
        """Jobs of these kinds get shapes of their own."""
        new, self._wary = kinds - self._wary, kinds
        lanes = (lane for shape in self._interned.values() for lane in shape.lanes.values())
        heaps = (heap for lane in lanes for heap in lane.values()) if new else ()
        jobs = [job for heap in heaps for _, _, job in heap if job.kind in new]
        self.withdraw(jobs)
        for job in jobs:
            self.offer(job)
        self.wake()

    def withdraw(self, jobs: Iterable[Job]) -> None:
        """Call before a job's spec changes, and `offer` it afterwards."""
        gone = {job.number: job for job in jobs if job.number in self._members}
        places = {
            (self._members.pop(number), Lane.of(job), job.spec.walltime_s or math.inf): None
            for number, job in gone.items()
        }
        for shape, lane, walltime_s in places:
            heap = shape.lanes[lane][walltime_s]
            kept = sorted(entry for entry in heap if entry[1] not in gone)
            shape.jobs -= len(heap) - len(kept)
            heap[:] = kept
            self._prune(shape, lane, walltime_s)
        for head in filter(None, list(self.heads)):
            if head.job.number in gone:
                self.depose(head)

    def offer(self, job: Job) -> None:
        """Call whenever a job may have become able to start, or unable."""
        head = self.heads[job.wants_gpus and self._policy.gpus_first]
        if job.next_to_start() is None:
            if head and head.job is job:
                self.depose(head)
            return
        shape = self.shape_of(job)
        self._interned[shape.key] = shape
        if shape.may_fill:
            self.fillers.setdefault(shape, True)
        self.shapes[shape.goes_first][shape] = None
        if (job.spec.walltime_s or math.inf) <= shape.longest_s:
            self.awake[shape.goes_first][shape] = None
        if head and job.spec.priority > head.job.spec.priority:
            self.depose(head)
        if job.number not in self._members:
            self._members[job.number] = shape
            shape.jobs += 1
            by_walltime = shape.lanes.setdefault(Lane.of(job), {})
            heap = by_walltime.setdefault(job.spec.walltime_s or math.inf, [])
            heapq.heappush(heap, (-job.spec.priority, job.number, job))

    def depose(self, head: Head) -> None:
        """What its reservation held back may now start."""
        self.heads[head.shape.goes_first] = None
        self.wake()

    def wake(self, *, first: bool | None = None) -> None:
        """One of the two queues, or both."""
        for which in (False, True) if first is None else (first,):
            self.awake[which].update(self.shapes[which])

    def best(
        self,
        shape: Shape,
        standing: Callable[[Lane, Shape], tuple[float, float] | None],
        longest_s: float = math.inf,
    ) -> tuple[Rank, Job] | None:
        """The shape's first job of at most this walltime. A lane at its limit has no standing."""
        best: tuple[Rank, Job] | None = None
        for lane, by_walltime in list(shape.lanes.items()):
            while tops := [heap[0] for time_s, heap in by_walltime.items() if time_s <= longest_s]:
                priority, number, job = min(tops)
                if job.next_to_start() is None:
                    self._pop(shape, job)
                    continue
                if use := standing(lane, shape):
                    rank = (priority, *use, number)
                    best = (rank, job) if best is None or rank < best[0] else best
                break
        return best

    def tidy(self, shape: Shape, job: Job) -> None:
        """After a start, so that what is queued is counted right."""
        heap = shape.lanes[Lane.of(job)][job.spec.walltime_s or math.inf]
        if heap[0][2] is job and job.next_to_start() is None:
            self._pop(shape, job)

    def gpus_asked(self) -> dict[str | None, float]:
        """By the model named. An array counts as one task."""
        asked: dict[str | None, float] = {}
        for shape in self.shapes[True]:
            model = shape.request.groups[0].gpu_model
            asked[model] = asked.get(model, 0) + shape.jobs * shape.gpu_milli / WHOLE_GPU
        return asked

    def _pop(self, shape: Shape, job: Job) -> None:
        lane, walltime_s = Lane.of(job), job.spec.walltime_s or math.inf
        heapq.heappop(shape.lanes[lane][walltime_s])
        del self._members[job.number]
        shape.jobs -= 1
        self._prune(shape, lane, walltime_s)

    def _prune(self, shape: Shape, lane: Lane, walltime_s: float) -> None:
        by_walltime = shape.lanes[lane]
        if not by_walltime[walltime_s]:
            del by_walltime[walltime_s]
        if not by_walltime:
            del shape.lanes[lane]
        if not shape.lanes:
            del self._interned[shape.key], self.shapes[shape.goes_first][shape]
            self.awake[shape.goes_first].pop(shape, None)
            self.fillers.pop(shape, None)


def _key(job: Job, kind: Kind | None) -> _Key:
    return job.spec.request, job.may_freeze, job.spec.preemptible, job.may_fill, kind
