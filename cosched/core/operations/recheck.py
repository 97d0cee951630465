"""Applies the present rules to the jobs that have yet to end, after a reload or a restart."""

import math
from collections.abc import Hashable

from msgspec.structs import replace

from cosched.base.errors import BadInputError
from cosched.core.execution import learning
from cosched.core.operations import components, consent, queues, rules, submit
from cosched.core.scheduling.feasibility import is_feasible
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.model.access import GroupsUnknownError
from cosched.model.policy import DEFAULT_QUEUE
from cosched.model.spec import JobSpec

# Deriving a job's spec takes about as long as skipping this many jobs.
_DERIVE_WORK = 20
_WORK_A_TURN = 200 * _DERIVE_WORK
_MOST_REMEMBERED = 10_000


class Recheck:
    """Goes through the jobs once, oldest first, a few each turn.

    Meanwhile no job starts that it is yet to change. A job that runs keeps its spec, and is looked
    at again once none of its tasks does.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # The last is next.
        self._left = dict.fromkeys(reversed(cluster.jobs))
        self._unchanged: set[Hashable] = set()
        self._running: set[int] = set()
        self._again = False
        cluster.is_outdated = self._is_outdated

    @property
    def done(self) -> bool:
        return not (self._left or self._again)

    def repeat(self) -> None:
        """Goes through the jobs once more after this round, as users' groups have changed."""
        self._again = True

    def advance(self, now: float) -> None:
        """Call before each pass."""
        cluster = self._cluster
        if self._again and not self._left:
            self._left, self._again = dict.fromkeys(reversed(cluster.jobs)), False
            self._unchanged.clear()
        for number in self._running.intersection(cluster.effects.jobs):
            if not ((job := cluster.jobs.get(number)) and job.running):
                self._running.remove(number)
                self._take_next(number)
        work = 0
        while self._left and work < _WORK_A_TURN:
            job = cluster.jobs.get(self._left.popitem()[0])
            self._left = self._left or {}  # An emptied dict keeps its largest size.
            work += 1
            if not job:
                continue
            if job.running:
                self._running.add(job.number)
            if (key := _likeness(job)) not in self._unchanged:
                work += _DERIVE_WORK
                if change := _change(cluster, job, now):
                    _apply(cluster, job, *change, now)
                elif key:
                    if len(self._unchanged) >= _MOST_REMEMBERED:
                        self._unchanged.clear()
                    self._unchanged.add(key)

    def _is_outdated(self, job: Job, now: float) -> bool:
        if job.number not in self._left or _likeness(job) in self._unchanged:
            return False
        self._cluster.work += _DERIVE_WORK
        if is_outdated := _change(self._cluster, job, now) is not None:
            self._take_next(job.number)
        return is_outdated

    def _take_next(self, number: int) -> None:
        self._left.pop(number, None)
        self._left[number] = None


def _likeness(job: Job) -> Hashable:
    """Returns what is equal for jobs that the rules treat and have treated alike, or None."""
    record, spec = job.record, job.spec
    if job.running or record.started_at is not None or spec.objective or spec.deadline:
        return None
    given = spec.request, spec.walltime_s, spec.priority, spec.queue, spec.qos, spec.account
    asked = record.requested, record.owner, spec.max_slowdown, job.wants_gpus and spec.name
    return asked, given, spec.licenses, spec.reservation, consent.switches_of(spec), record.refusal


def _change(cluster: Cluster, job: Job, now: float) -> tuple[JobSpec, str] | None:
    """Returns the job's spec and what keeps it from starting, unless both are as before."""
    try:
        spec, refusal = _derived(cluster, job, now), ""
    except GroupsUnknownError:
        return None  # Their arrival brings another recheck.
    except BadInputError as error:
        spec, refusal = job.spec, f"the site's rules have changed, and now {error}"
    return None if spec is job.spec and refusal == job.record.refusal else (spec, refusal)


def _apply(cluster: Cluster, job: Job, spec: JobSpec, refusal: str, now: float) -> None:
    if entry := cluster.queue.entries.get(job.number):
        # A pass may have stopped at this job, and left those behind it untried.
        cluster.queue.wake(entry.shape)
    cluster.queue.withdraw(job)
    is_new, job.record.refusal = spec is not job.spec, refusal
    job.respecify(spec)
    learning.predict(cluster, job)
    cluster.save_job(job)
    cluster.queue.offer(job)
    if is_new:
        submit.warn_of_deadline(cluster, job, now)


def _derived(cluster: Cluster, job: Job, now: float) -> JobSpec:
    """Returns the job's new spec, or the very same one if it is to keep that."""
    if not job.record.requested:
        # A job that an earlier release stored keeps what that gave it, until it is altered.
        return _on_present_nodes(cluster, job.spec)
    old, requested = job.spec, rules.requested_of(job.record, cluster.policy)
    queues.check_exists(cluster.policy, old.queue or DEFAULT_QUEUE)
    if job.record.started_at is not None:
        # It has been billed to this one.
        requested = replace(requested, account=old.account)
    new = rules.derive(cluster, old, requested, job.record.owner.name, now)
    # Nodes have acted on the spec of an array that has tasks running.
    if job.running:
        _check_still_allowed(cluster, old, new, job.record.owner.name)
        return _on_present_nodes(cluster, old)
    if not is_feasible(cluster, new.request):
        new = _on_present_nodes(cluster, replace(new, request=old.request))
    return old if replace(new, warnings=old.warnings) == old else new


def _check_still_allowed(cluster: Cluster, old: JobSpec, new: JobSpec, user: str) -> None:
    """Raises if the rules take what a job asked for, but no longer as it runs."""
    longest_s = cluster.ledger.rules_for(user, new).tightest("walltime_s") or math.inf
    differs = {
        "queue": old.queue != new.queue,
        "QOS": old.qos != new.qos,
        "account": old.account != new.account,
        "walltime": new.walltime_s and (not old.walltime_s or old.walltime_s > longest_s),
    }
    if what := next((what for what, does in differs.items() if does), None):
        raise BadInputError(
            f"the job has another {what}, which it gets once none of its tasks runs"
        )


def _on_present_nodes(cluster: Cluster, spec: JobSpec) -> JobSpec:
    """Changes only which nodes the job may use. Returns the same spec if they are as before."""
    request = components.confined(cluster.policy, spec.request, spec.queue or DEFAULT_QUEUE)
    return spec if request is spec.request else replace(spec, request=request)
