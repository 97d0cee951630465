"""Finds in the store what it takes to run ended jobs again, and their dependents, in steps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from cosched.base.bitset import bitset, set_bits
from cosched.base.errors import CoschedError
from cosched.base.units import format_duration
from cosched.config.settings import DaemonSettings
from cosched.core.execution import dependencies
from cosched.core.operations import rerun
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.model.job import Caller, Task
from cosched.model.spec import JobId
from cosched_daemon.rpc.quota import Quota
from cosched_daemon.store.payloads import COMPLETED_KEPT_S
from cosched_daemon.store.store import Store

TASKS_AT_ONCE = 500
# A task that waits again has a record in memory, unlike one that has never run.
MOST_TASKS = 100_000
# The work of one job, in tasks.
_JOB_WORK = 10


@dataclass(slots=True)
class Left:
    """What one call has yet to do. It is kept between turns."""

    # A job, and those of its tasks that are still to be queued.
    tasks: list[tuple[int, int]] = field(default_factory=list)
    # The jobs that wait again, and the dependents of those that have yet to be looked at.
    parents: dict[int, None] = field(default_factory=dict)
    children: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.tasks or self.parents or self.children)


class Reruns:
    """Valid for one turn."""

    def __init__(
        self,
        cluster: Cluster,
        store: Store,
        settings: DaemonSettings,
        quota: Quota,
        find: Callable[[int], Job | None],
    ) -> None:
        self._cluster = cluster
        self._store = store
        self._settings = settings
        self._quota = quota
        self._find = find

    def begin(self, left: Left, job: Job, mask: int, caller: Caller, now: float) -> int:
        """Queues the first of these ended tasks, and notes the rest. Returns the work, in tasks."""
        recorded = self._recorded(job, mask)
        first = bitset(list(islice(set_bits(recorded), TASKS_AT_ONCE)))
        tasks, parents = self.tasks(job, first), self._parents(job)
        with_quota = self.check(job)
        dropped, awaited = mask & ~recorded, self._is_awaited(job)
        rerun.rerun(self._cluster, job, tasks, dropped, caller, parents, now, awaited=awaited)
        self.reopened(left, job, with_quota=with_quota)
        if rest := recorded & ~first:
            left.tasks.append((job.number, rest))
        return _JOB_WORK + len(tasks)

    def check(self, job: Job) -> bool:
        """Raises if an ended job cannot wait again. Returns whether it then adds to a quota."""
        # One that has ended in this turn still has its script, and still counts.
        if not job.ended or job.number in self._cluster.effects.jobs:
            return False
        if self._store.payload(job.number) is None:
            kept_s = int(self._settings.requeue_window)
            if not job.failed:
                kept_s = min(kept_s, COMPLETED_KEPT_S)
            raise CoschedError(
                f"job {job.number} has ended, and its script is no longer kept (at most for "
                f"{format_duration(kept_s)}); submit it again"
            )
        self._quota.check(job.record.owner, job.spec, self._settings.max_queued_jobs)
        return True

    def reopened(self, left: Left, job: Job, *, with_quota: bool) -> None:
        if with_quota:
            self._quota.add(job.record)
        left.parents[job.number] = None

    def tasks(self, job: Job, mask: int) -> list[Task]:
        """Returns the records of these ended tasks, where they have any."""
        unstored = self._cluster.effects.tasks
        ids = map(job.task_id, set_bits(self._recorded(job, mask)))
        return [task for each in ids if (task := unstored.get(each) or self._store.task(each))]

    def advance(self, left: Left, caller: Caller, now: float, done: list[JobId]) -> int:
        """Takes one step, and adds a job that it queues again to `done`. Returns its work."""
        if left.tasks:
            number, mask = left.tasks.pop()
            job = self._find(number)
            if job and (mask := mask & (job.succeeded | job.failed)):
                return self.begin(left, job, mask, caller, now)
        elif left.children:
            return self._follow(left, left.children.pop(), caller, now, done)
        elif parent := self._find(left.parents.popitem()[0]):
            left.children = sorted(self._children(parent), reverse=True)
        return _JOB_WORK

    def _children(self, parent: Job) -> Iterable[int]:
        waiting = self._store.parents.children(parent.number) if self._store.parents else ()
        cancelled = self._store.payloads.cancelled_dependents(parent.number)
        return {*self._unstored_children(parent), *waiting, *cancelled}

    def _is_awaited(self, job: Job) -> bool:
        stored = self._store.parents.numbers() if self._store.parents else ()
        return job.number in stored or bool(self._unstored_children(job))

    def _unstored_children(self, parent: Job) -> list[int]:
        return [
            number
            for number, record in self._cluster.effects.jobs.items()
            if any(each.on.job == parent.number for each in record.spec.dependencies)
        ]

    def _follow(
        self, left: Left, number: int, caller: Caller, now: float, done: list[JobId]
    ) -> int:
        """Makes a dependent wait for its parents again, also if it was cancelled for them."""
        if not (job := self._find(number)):
            return _JOB_WORK
        parents = self._parents(job)
        mask = job.never_ready & ~dependencies.doomed(job.spec, parents, job.never_ready)
        if mask and (caller.admin or caller.user.uid == job.record.owner.uid):
            try:
                work = self.begin(left, job, mask, caller, now)
            except CoschedError as error:
                raise CoschedError(f"job {number} stays cancelled: {error}") from error
            done.append(JobId(number))
            return work
        if job.waiting_count and all(each.on.job in parents for each in job.spec.dependencies):
            dependencies.detach(self._cluster, job)
            dependencies.attach(self._cluster, job, parents, now)
            self._cluster.queue.offer(job)
        return _JOB_WORK

    def _parents(self, job: Job) -> dict[int, Job]:
        numbers = {each.on.job for each in job.spec.dependencies}
        return {number: parent for number in numbers if (parent := self._find(number))}

    def _recorded(self, job: Job, mask: int) -> int:
        recorded = mask & ~int.from_bytes(job.record.dropped, "little")
        if recorded.bit_count() > MOST_TASKS:
            raise CoschedError(
                f"job {job.number} has over {MOST_TASKS:,} tasks to run again; submit it again"
            )
        return recorded
