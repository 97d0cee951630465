"""Decides why a job is pending: the REASON of `squeue`, and the first sentence of `why`."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from cosched.base.units import format_duration, plural
from cosched.core.execution import interference, lending
from cosched.core.reasons import reserved
from cosched.core.reasons.shortage import describe, first_few, never_fits, short_now
from cosched.core.resources.placement import in_order, place
from cosched.core.scheduling import starting, switches
from cosched.core.scheduling.availability import Availability
from cosched.core.scheduling.feasibility import is_feasible
from cosched.core.scheduling.planning import earliest_start
from cosched.core.state.cluster import Cluster
from cosched.core.state.job import Job
from cosched.core.state.shape import BY_ORDER, FIRST, LAST, Entry, Shape
from cosched.core.state.timeline import Reservation
from cosched.model.advice import WORDS
from cosched.model.limits import Limit
from cosched.model.reason import Reason
from cosched.model.spec import JobId

# A job list may hold thousands of shapes. Past this much work, the rest get a rougher answer.
_THOROUGH_WORK = 20_000


class Blocker(NamedTuple):
    """What keeps a job from starting."""

    reason: Reason
    # A few words, for a job list.
    text: str
    # For `why`.
    sentence: str
    limit: Limit | None = None


_KEPT_FOR_GPUS = Blocker(
    Reason.KEPT_FOR_GPUS, "kept for GPUs", "the free cores or memory are kept for GPU jobs"
)


class PendingReasons:
    """Valid for one state of the cluster. Jobs of one shape share an answer."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self._cluster = cluster
        self._now = now
        self._by_shape: dict[Shape, Blocker | None] = {}
        self._work_left = _THOROUGH_WORK

    def blocked_by(self, job: Job, target: JobId) -> Blocker:
        """Returns the first thing that stops `target`: a pending job, array or task."""
        cluster = self._cluster
        if is_held(job, target):
            return _hold(job, target)
        if barred := cluster.ledger.rules_for(job.record.owner.name, job.spec).barred:
            return Blocker(barred.reason, barred.text, barred.sentence)
        if job.record.refusal:
            name = job.spec.reservation
            deleted = name is not None and name not in cluster.policy.reservations
            reason = Reason.RESERVATION_ENDED if deleted else Reason.QUEUE_LIMIT
            return Blocker(reason, "rules changed", job.record.refusal)
        if job.early:
            wait = format_duration((job.spec.begin_at or 0) - self._now)
            sentence = f"its requested start time is {wait} from now"
            return Blocker(Reason.BEGIN_TIME, "start time", sentence)
        if job.unmet and _has_unmet_dependency(job, target):
            unmet = [dependency for on_one in job.unmet.values() for dependency in on_one]
            named = first_few([f"{dependency.kind}:{dependency.on}" for dependency in unmet])
            sentence = f"it waits for its dependencies: {named}"
            return Blocker(Reason.DEPENDENCY, f"waiting for job {unmet[0].on}", sentence)
        if job.backing_off:
            wait = format_duration(max(1, cluster.start_faults.retries[job.number] - self._now))
            sentence = f"its launch failed, and will be retried in {wait}"
            return Blocker(Reason.LAUNCH_FAILED, "launch failed", sentence)
        if job.throttled:
            sentence = f"the array runs at most {plural(job.running, 'task')} at a time"
            return Blocker(Reason.ARRAY_THROTTLE, "array throttle", sentence)
        shape = cluster.queue.shape_of(job)
        if limit := cluster.over_limit(job, shape):
            return Blocker(limit.reason, limit.text, limit.sentence, limit.limit)
        if (line := cluster.queue.line_of(job)) and (limit := line.misplaced):
            sentence = f"on the nodes that are free it would exceed a limit: {limit.sentence}"
            return Blocker(limit.reason, limit.text, sentence, limit.limit)
        entry = cluster.queue.entry_of(job) or Entry(job, shape, LAST, job.length)
        if words := reserved.on_every_node(cluster, entry, self._now):
            return Blocker(*words)
        before = cluster.work
        if shape not in self._by_shape or shape.request.max_switches:
            thorough = self._work_left > 0
            self._by_shape[shape] = (
                self._resources(job, shape) if thorough else self._roughly(shape)
            )
        blocker = self._by_shape[shape] or self._reservation(entry)
        is_short = blocker.reason in (Reason.RESOURCES, Reason.ABOUT_TO_START)
        if shape.terms.reservation and is_short and (words := reserved.inside(cluster, entry)):
            blocker = Blocker(*words)
        self._work_left -= cluster.work - before
        return blocker

    def _resources(self, job: Job, shape: Shape) -> Blocker | None:
        """Tries to place the shape, and says why that fails. Returns None if it fits."""
        cluster, request = self._cluster, shape.request
        if not is_feasible(cluster, request):
            sentence = f"the nodes have changed, and now {never_fits(cluster.installed, request)}"
            return Blocker(Reason.NO_LONGER_FITS, "no longer fits", sentence)
        if starting.find_placement(self._if_first(job, shape)):
            return None
        unkept = self._if_first(job, shape, headroom=False)
        if starting.find_placement(unkept):
            return _KEPT_FOR_GPUS
        if unkept.too_scattered:
            return _scattered(unkept)
        free = cluster.free.node_resources.values()
        cluster.work += 10 * len(free)
        if blocker := _other_job(cluster, shape) or self._nodes_down(job, shape):
            return blocker
        resource, sentence = short_now([unkept.usable(resources) for resources in free], request)
        return Blocker(Reason.RESOURCES, f"waiting for {resource}", sentence)

    def _nodes_down(self, job: Job, shape: Shape) -> Blocker | None:
        """Returns None if the nodes and GPUs in service can run the shape once their jobs end."""
        cluster = self._cluster
        withheld = sum(len(node.withheld) for node in cluster.nodes.values())
        all_in_service = len(cluster.free.node_resources) >= len(cluster.nodes) and not withheld
        if all_in_service or earliest_start(self._if_first(job, shape, headroom=False)):
            return None
        states = Counter(node.state for node in cluster.nodes.values() if node.state != "up")
        if states["starting"]:
            sentence = f"it waits for {plural(states['starting'], 'node')} to start"
            return Blocker(Reason.NODES_STARTING, "nodes starting", sentence)
        out = [f"{plural(count, 'node')} {state}" for state, count in states.items()]
        if faulty := sum(len(node.gpu_faults) for node in cluster.nodes.values()):
            out.append(f"{plural(faulty, 'GPU')} faulty")
        if taken := withheld - faulty:
            out.append(f"{plural(taken, 'GPU')} in use outside any job")
        return _out_of_service(f"it needs resources that are out of service: {', '.join(out)}")

    def _roughly(self, shape: Shape) -> Blocker | None:
        """Answers from the indexes alone, without a placement. Returns None if it may fit."""
        cluster, request = self._cluster, shape.request
        if not cluster.node_types_up.might_hold(request):
            return _out_of_service("it does not fit the nodes that are up")
        if starting.might_fit(cluster, shape):
            return None
        if shape.alone:
            sentence = "it asks for exclusive use of its nodes"
            return Blocker(Reason.RESOURCES, "waiting for an empty node", sentence)
        groups, able = request.groups, cluster.free.able
        resource = "memory"
        if not all(able(replace(group, cores=1, memory_mib=1)) for group in groups if group.gpus):
            resource = "GPUs"
        elif not all(able(replace(group, memory_mib=1)) for group in groups):
            resource = "cores"
        sentence = f"the nodes do not have {describe(request)} free"
        return Blocker(Reason.RESOURCES, f"waiting for {resource}", sentence)

    def _if_first(self, job: Job, shape: Shape, *, headroom: bool = True) -> Availability:
        """The view of a job that no reservation binds."""
        unbound = Entry(job, shape, FIRST, job.length)
        return Availability(self._cluster, unbound, self._now, headroom=headroom)

    def _reservation(self, entry: Entry) -> Blocker:
        """For a job that fits now, names the first reservation that it would delay."""
        cluster, now, shape = self._cluster, self._now, entry.shape
        in_the_way: Iterable[Reservation]
        if self._work_left > 0:
            availability = Availability(cluster, entry, now)
            in_the_way = () if starting.find_placement(availability) else availability.in_the_way
            if availability.too_scattered:
                return _scattered(availability)
        else:
            plans = (top.reservation for top in cluster.top_jobs.values())
            in_the_way = [each for each in plans if each.binds(entry, now)]
        first = min((each for each in in_the_way if each.job), key=BY_ORDER, default=None)
        if first and first.job and first.order == FIRST:
            sentence = f"the free cores are kept for job {first.job.number}, which is frozen"
            return Blocker(Reason.PRIORITY, "behind frozen jobs", sentence)
        if first and first.job:
            sentence = f"it fits, but would delay job {first.job.number}, which has a reservation"
            return Blocker(Reason.PRIORITY, f"behind job {first.job.number}", sentence)
        if (in_the_way or self._work_left <= 0) and (
            words := reserved.overlap(cluster, entry, now)
        ):
            return Blocker(*words)
        if self._work_left <= 0 and cluster.headroom.ready and shape.gpu_weight < 1:
            return _KEPT_FOR_GPUS
        sentence = "it fits, and starts in the next scheduling pass"
        return Blocker(Reason.ABOUT_TO_START, "about to start", sentence)


def is_held(job: Job, target: JobId) -> bool:
    """Whether every waiting task of `target` is held."""
    if job.record.held_by or not job.held_count:
        return bool(job.record.held_by)
    if target.task is None:
        return job.held_count == job.waiting_count
    return target in job.live and job.live[target].held_by is not None


def _hold(job: Job, target: JobId) -> Blocker:
    tasks = [job.live[target]] if target in job.live else job.live.values()
    holder = job.record.held_by or next(task.held_by for task in tasks if task.held_by)
    # An array that is held whole is released whole.
    released = job.number if job.record.held_by else target
    command = f"`{WORDS[job.spec.dialect].release.format(id=released)}`"
    if holder == "owner":
        sentence = f"it is held by its owner; {command} lets it start"
        return Blocker(Reason.HELD_BY_OWNER, "held by its owner", sentence)
    sentence = f"it is held by an administrator; only an administrator's {command} lets it start"
    return Blocker(Reason.HELD_BY_ADMIN, "held by an administrator", sentence)


def _has_unmet_dependency(job: Job, target: JobId) -> bool:
    """Whether every waiting task of `target` has one. Some dependencies stop only certain tasks."""
    if len(job.unmet) > len(job.gated):
        return True
    tasks = job.waiting & job.mask(target)
    for gated in job.gated.values():
        tasks &= ~gated
    return not tasks


def _other_job(cluster: Cluster, shape: Shape) -> Blocker | None:
    """Names the running or frozen job that keeps the shape off free resources, if there is one."""
    request, free = shape.request, cluster.free.node_resources
    for name, resources in free.items():
        node, wants_gpus = cluster.nodes[name], shape.gpu_milli > 0
        filler = lending.filler_in_the_way(node, shape.priority, wants_gpus=wants_gpus)
        if filler and place(request, in_order([resources])):
            sentence = f"job {filler.task.id}, a filler of higher priority, uses the free resources"
            return Blocker(Reason.PRIORITY, f"behind job {filler.task.id}", sentence)
    if shape.borrower_kind:
        avoided = interference.gpu_jobs_slowed_by(cluster, shape.borrower_kind)
        for name, (slowed, clash) in avoided.items():
            if name in free and place(request, in_order([free[name]])):
                other = f"job {slowed.task.id}"
                sentence = (
                    f"it fits on {name}, but {other} runs there. A job with this job's name and "
                    f"user has slowed a job like that one by {clash.slowdown:.0%}"
                )
                return Blocker(Reason.INTERFERENCE, f"kept apart from {other}", sentence)
    return None


def _scattered(availability: Availability) -> Blocker:
    now, job = availability.now, availability.candidate.job
    sentence = "it fits the free nodes, but no switch joins them"
    if most := switches.most_leaves(availability, now):
        wait = format_duration(max(1, switches.wait_ends(job, now) - now))
        sentence = (
            f"it fits the free nodes, but not under {most} leaf switch{'es' * (most > 1)}; in "
            f"{wait} it accepts more"
        )
    return Blocker(Reason.SWITCHES, "waiting for nearer nodes", sentence)


def _out_of_service(sentence: str) -> Blocker:
    return Blocker(Reason.NODES_OUT_OF_SERVICE, "nodes out of service", sentence)
