"""Holds the whole scheduling state, which the core's other modules change.

A driver (the daemon or the simulator) calls `operations` with the time, then `schedule`, and then
carries out `take_effects()`. An operation that raises has changed nothing.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from cosched.core.resources.fragmentation import RequestMix
from cosched.core.resources.free_resources import FreeResources
from cosched.core.resources.gpu_headroom import GpuHeadroom
from cosched.core.resources.network import Network
from cosched.core.resources.node_index import NodeIndex
from cosched.core.resources.node_types import NodeTypes
from cosched.core.state.dependents import Dependents
from cosched.core.state.effects import Effects
from cosched.core.state.eligibility import EligibleNodes, labels_of
from cosched.core.state.fairshare import FairShare, Usage, charged_cores
from cosched.core.state.job import Job, Predictor
from cosched.core.state.jobs_by_name import JobsByName
from cosched.core.state.limits.ledger import Ledger, Reached
from cosched.core.state.limits.sizes import Size, least_size
from cosched.core.state.node import Interference, Node, NodeAllocation
from cosched.core.state.priority_order import PriorityOrder
from cosched.core.state.queue import Queue
from cosched.core.state.shape import Shape
from cosched.core.state.start_faults import StartFaults
from cosched.core.state.stranding import Stranding
from cosched.core.state.task_counts import TaskCounts
from cosched.core.state.timeline import Reservation, Timeline
from cosched.core.state.top_job import TopJob
from cosched.model.access import UserGroups
from cosched.model.attempt import AttemptId
from cosched.model.hardware import Hardware
from cosched.model.job import JobKind, Task
from cosched.model.objective import Forecast, Offer
from cosched.model.policy import Policy
from cosched.model.request import WHOLE_GPU, ChunkGroup, Request

# Bounds `feasible` and `gpu_offers`.
MAX_REMEMBERED_SHAPES = 10_000
_MEMORY_PER_CORE_MIB = 2048
# A job is a GPU job in full if its share of a node's GPUs is half of its share of the cores and
# memory, and each rank has a quarter of a GPU. At these lower bounds it is a CPU job.
_GPU_RATIOS, _GPU_MILLIS = (0.25, 0.5), (50, 250)
# A CPU job is large if it takes more than this share of an average node.
_LARGE_SHARE = 0.7


class Cluster:
    def __init__(self, policy: Policy, next_number: int = 1, usage: Iterable[Usage] = ()) -> None:
        self.policy = policy
        self.next_number = next_number
        # Only the jobs that have not ended.
        self.jobs: dict[int, Job] = {}
        self.nodes: dict[str, Node] = {}
        self.jobs_by_name = JobsByName(self.jobs)
        self.fair_share = FairShare(policy, usage)
        self.ledger = Ledger(policy, self.fair_share)
        self.task_counts = TaskCounts(self.ledger)
        self.headroom = GpuHeadroom(policy)
        self.stranding = Stranding()
        self.mix = RequestMix()
        # What is free now on the nodes that take jobs, and every node as if it were empty.
        self.free = NodeIndex(self.mix)
        self.installed = NodeIndex(self.mix)
        self.start_faults = StartFaults(self.installed.node_resources)
        self.eligible = EligibleNodes(self.nodes, self.free)
        self.order = PriorityOrder(policy, self.fair_share)
        self.queue = Queue(
            policy, self.order, self.task_counts, self.start_faults.request_of, self.describe
        )
        self.timeline = Timeline(self.nodes, self.free)
        # None unless switches are declared, or a node is in an NVLink domain.
        self.network: Network | None = None
        # With a network: the nodes that have GPUs, and when each shape stops waiting for switches.
        self.gpu_nodes = 0
        self.switch_waits: dict[Shape, float] = {}
        # By `Shape.job_class`.
        self.top_jobs: dict[object, TopJob] = {}
        # By class, the room that preemption is clearing for the jobs behind the top job.
        self.cleared: dict[object, Reservation] = {}
        # When each class last looked for jobs to preempt, while there are many.
        self.preempted_at: dict[object, float] = {}
        # The scripts that have only just started, with the time at which their nodes said so.
        self.starting_up: dict[NodeAllocation, float] = {}
        # The driver supplies these: see `permits` and `dead_nodes`. `listened_until` is the last
        # time at which an earlier daemon is known to have been running.
        self.uptime_s = self.listened_until = 0.0
        self.grace_s, self.node_timeout_s = 30, 30.0
        # The installed nodes by their hardware, and those of them that take jobs.
        self.node_types = NodeTypes()
        self.node_types_up = NodeTypes()
        # A cache of the requests that fit `installed`.
        self.feasible: set[Request] = set()
        # For `gpu_choice`. The driver supplies the forecast.
        self.gpu_offers: dict[Request, Offer] = {}
        self.gpu_forecast: Forecast | None = None
        # The allocations that may be frozen to give cores back, and those that are frozen.
        self.borrowers: dict[NodeAllocation, None] = {}
        self.frozen: dict[NodeAllocation, None] = {}
        # One allocation of each task that is shown as frozen: those, and the suspended ones.
        self.stopped: dict[NodeAllocation, None] = {}
        # The allocations that may be requeued for another job, which includes every filler.
        self.preemptible: dict[NodeAllocation, None] = {}
        self.fillers: dict[NodeAllocation, None] = {}
        # The nodes that have changed or reported since the last pass.
        self.touched: dict[Node, None] = {}
        # Which kinds of job slow which, by (slowed job, neighbour).
        self.clashes: dict[tuple[JobKind, JobKind], Interference] = {}
        # A heap of the times at which jobs may begin, with their numbers.
        self.deferred: list[tuple[float, int]] = []
        # When a pass last looked for what time alone has changed.
        self.reviewed_at = -math.inf
        # The jobs that depend on each job, and the jobs whose tasks have started or ended lately.
        self.dependents: defaultdict[int, Dependents] = defaultdict(Dependents)
        self.progressed: dict[int, Job] = {}
        # Those of the latter whose dependents have not all been checked again yet.
        self.reviews: dict[int, Job] = {}
        # For a multi-node attempt, the nodes that must be ready before its script starts.
        self.unready: dict[AttemptId, set[str]] = {}
        # The default for a job that names no memory.
        self.memory_per_core_mib = 0
        # The scheduling effort so far. A unit is about 1 µs of Python, but is counted, not timed.
        self.work = self.work_at_pass = 0
        # The driver supplies it. Without one, no new job has a prediction.
        self.predictor: Predictor | None = None
        # The driver supplies these too. Without them, nobody is in any group.
        self.groups = UserGroups()
        # Whether new rules change a job, and have yet to be applied to it. `Recheck` supplies it.
        self.is_outdated: Callable[[Job, float], bool] = lambda job, now: False
        self.effects = Effects()
        # The cores and MiB that come with a thousandth of a GPU, over the nodes that have GPUs.
        self._beside_gpu = 1.0, 1.0
        self._surveyed = False

    def take_effects(self) -> Effects:
        effects, self.effects = self.effects, Effects()
        effects.jobs.update(self.queue.unsaved)
        self.queue.unsaved.clear()
        return effects

    def save_job(self, job: Job) -> None:
        self.effects.jobs[job.number] = job.record

    def save_task(self, task: Task) -> None:
        self.effects.tasks[task.id] = task

    def save_node(self, node: Node) -> None:
        self.effects.nodes[node.record.name] = node.record

    def task_of(self, attempt: AttemptId) -> tuple[Job, Task]:
        job = self.jobs[attempt.task.job]
        return job, job.live[attempt.task]

    def note(self, task: Task, sentence: str, at: float) -> None:
        """Adds a sentence to the task's events, which `why` shows."""
        if task.note(at, sentence):
            self.save_task(task)

    def defer(self, job: Job, now: float) -> None:
        """Applies the job's `begin_at`. Call when that is set, before `queue.offer`."""
        begin_at = job.spec.begin_at or now
        job.early = begin_at > now
        if job.early:
            heapq.heappush(self.deferred, (begin_at, job.number))

    def release_deferred(self, now: float, most: int) -> bool:
        """Queues up to `most` jobs whose begin time has come. Returns whether more were due."""
        while self.deferred and self.deferred[0][0] <= now:
            if (most := most - 1) < 0:
                return True
            job = self.jobs.get(heapq.heappop(self.deferred)[1])
            if job and (job.spec.begin_at or now) <= now:
                job.early = False
                self.queue.offer(job)
        return False

    def admit(self, alloc: NodeAllocation, now: float) -> None:
        """Puts an allocation on its node and in every index."""
        task, job, node = alloc.task, alloc.job, self.nodes[alloc.share.node]
        alloc.freezable = (
            alloc.share.borrowed > 0
            and task.verdict is None
            and not task.suspended
            and task.frozen_s < self.policy.max_frozen_s
            and node.cores.issuperset(alloc.share.cores)
        )
        node.allocs[task.attempt] = alloc
        self.timeline.add(alloc, now)
        if alloc.freezable:
            self.borrowers[alloc] = None
        if alloc.frozen:
            self.frozen[alloc] = None
        if task.frozen_at is not None and alloc.share.node == task.shares[0].node:
            self.stopped[alloc] = None
        if job.spec.preemptible or alloc.share.filling:
            self.preemptible[alloc] = None
        if alloc.share.filling:
            self.fillers[alloc] = None
        self._count_in(alloc, 1, now)

    def dismiss(self, alloc: NodeAllocation, now: float) -> None:
        """Takes an allocation off its node and out of every index."""
        del self.nodes[alloc.share.node].allocs[alloc.task.attempt]
        self.timeline.remove(alloc)
        self.borrowers.pop(alloc, None)
        self.frozen.pop(alloc, None)
        self.stopped.pop(alloc, None)
        self.preemptible.pop(alloc, None)
        self.fillers.pop(alloc, None)
        self._count_in(alloc, -1, now)

    def mark_ending(self, alloc: NodeAllocation, now: float) -> None:
        """Re-indexes an allocation whose task is being stopped."""
        if alloc.freezable:
            self.dismiss(alloc, now)
            self.admit(alloc, now)
        else:
            self.timeline.remove(alloc)
            self.timeline.add(alloc, now)
        self.queue.freed[alloc.share.node] = None

    @contextmanager
    def changing(self, allocs: list[NodeAllocation], now: float) -> Iterator[None]:
        """Keeps every index true while these allocations, or their tasks, change."""
        for alloc in allocs:
            self.dismiss(alloc, now)
        yield
        for alloc in allocs:
            self.admit(alloc, now)

    def refresh(self, node: Node) -> None:
        """Recounts a node. Call when its state, hardware or faults change."""
        node.recount()
        self._publish(node)
        # Otherwise the first pass after a restart would have to index every node.
        self.free.keep_up()
        if node.state == "up":
            self.node_types_up.put(node.record.name, node.record.hardware, node.labels)
            self.queue.index.hopeless = 0
        else:
            self.node_types_up.remove(node.record.name)
        self.queue.freed[node.record.name] = None

    def drain(self, node: Node, reason: str) -> None:
        """Drains the node. If it is already drained, the earlier reason stands."""
        if node.record.drain_reason is None:
            node.record.drain_reason = reason
            self.save_node(node)
            self.refresh(node)

    def install(self, node: Node) -> None:
        """Registers a node's hardware. Call when the node is new or its hardware changes."""
        name = node.record.name
        self.nodes[name] = node
        if (labels := labels_of(self.policy, name, node.record.hardware)) != node.labels:
            node.labels = labels
            node.recount()
        self.installed.put(FreeResources.empty(name, node.record.hardware, labels))
        self.node_types.put(name, node.record.hardware, labels)
        self.free.enrol(name)
        self._surveyed = False

    def relabel(self) -> None:
        """Gives each node the features and the queues that the policy now says."""
        for name, node in self.nodes.items():
            if labels_of(self.policy, name, node.record.hardware) != node.labels:
                self.install(node)
                self.refresh(node)

    def uninstall(self, name: str) -> None:
        self.touched.pop(self.nodes.pop(name), None)
        self.installed.remove(name)
        self.free.remove(name)
        self.node_types.remove(name)
        self.node_types_up.remove(name)
        self.timeline.changed.add(name)
        self.effects.nodes[name] = None
        self._surveyed = False

    def survey(self, *, anew: bool = False) -> None:
        """Updates what follows from the installed hardware. Cheap if nothing has changed."""
        if self._surveyed and not anew:
            return
        self._surveyed = True
        self.feasible.clear()
        self.start_faults.forget_layouts()
        self.gpu_offers.clear()
        self.preempted_at.clear()
        machines = [resources.hardware for resources in self.node_types.samples()]
        models: Counter[str] = Counter()
        memory_mib = gpu_node_cores = gpu_node_mib = 0
        for resources, nodes in self.node_types.counted():
            memory_mib += resources.memory_mib * nodes
            if resources.gpu_milli:
                gpu_node_cores += resources.cores * nodes
                gpu_node_mib += resources.memory_mib * nodes
            for gpu in resources.hardware.gpus:
                models[gpu.model] += nodes
        cores, gpu_milli = self.installed.cores, models.total() * WHOLE_GPU
        self.fair_share.totals = max(1, cores), max(1, gpu_milli), max(1, memory_mib)
        # A frozen job keeps its memory, so beside GPUs the CPU jobs' default leaves half free.
        shares = [each.memory_mib // (len(each.cores) << bool(each.gpus)) for each in machines]
        fitting_mib = max(1, min([_MEMORY_PER_CORE_MIB, *shares]))
        self.memory_per_core_mib = self.policy.memory_per_core_mib or fitting_mib
        self.headroom.survey(models, self.memory_per_core_mib)
        self._beside_gpu = gpu_node_cores / max(1, gpu_milli), gpu_node_mib / max(1, gpu_milli)
        self.ledger.gpu_models = tuple(models)
        self.queue.eased.update(self.queue.limited)
        self.timeline.windows.survey(self.policy)
        self.timeline.licenses.totals = self.policy.licenses
        self.order.nodes = len(self.nodes)
        self.eligible.survey()
        self._survey_network(machines)
        self.queue.describe_shapes()
        for top in self.top_jobs.values():
            top.full_nodes, top.may_improve, top.tallies = 0, True, None

    def _survey_network(self, samples: list[Hardware]) -> None:
        self.network = None
        if self.policy.switches or any(hardware.nvlink_domain for hardware in samples):
            machines = {name: node.record.hardware for name, node in self.nodes.items()}
            self.network = Network(self.policy.switches, machines, self.free)
            self.gpu_nodes = self.free.bits(name for name, each in machines.items() if each.gpus)

    def describe(self, shape: Shape) -> None:
        """Sets what a shape knows of the installed nodes."""
        request, gpu_milli = shape.request, shape.gpu_milli
        memory_mib = request.memory_mib or 1
        shape.size = None
        cores = self.size_of(shape).cores if request.exclusive else shape.cores
        totals = self.fair_share.totals
        shape.share = max(cores / totals[0], gpu_milli / totals[1], memory_mib / totals[2])
        if gpu_milli and self.policy.gpus_first:
            ratio = gpu_milli * min(self._beside_gpu[0] / cores, self._beside_gpu[1] / memory_mib)
            most_milli = max(group.gpus * group.gpu_milli for group in request.groups)
            shape.gpu_weight = _between(ratio, *_GPU_RATIOS) * _between(most_milli, *_GPU_MILLIS)
        node_share = shape.share * len(self.nodes) / (request.nodes or 1)
        shape.large = not gpu_milli and node_share > _LARGE_SHARE
        nodes = self.eligible.of(request)
        licenses, reservation = shape.terms.licenses, shape.terms.reservation
        if reservation and (window := self.timeline.windows.by_name.get(reservation)):
            nodes &= window.nodes if window.reservation and window.reservation.nodes else nodes
        shape.job_class = (nodes, shape.gpu_weight > 0) if self.policy.gpus_first else None
        if licenses or reservation:
            shape.job_class = shape.job_class, reservation, *(name for name, _ in licenses)
        excluded = frozenset.intersection(*(group.excluded_hosts for group in request.groups))
        shape.nodes = nodes & ~self.free.bits(excluded) if excluded else nodes

    def size_of(self, shape: Shape) -> Size:
        if shape.size is None:
            shape.size = least_size(shape.request, self.sample_nodes(shape.request.groups))
        return shape.size

    def over_limit(self, job: Job, shape: Shape) -> Reached | None:
        """Returns the limit, budget or guarantee that one more task of the job would exceed."""
        if not self.ledger.active:
            return None
        return self.ledger.reached(job.record.owner.name, job.spec, self.size_of(shape))

    def sample_nodes(self, groups: Iterable[ChunkGroup]) -> Iterable[FreeResources]:
        """Returns an empty node of each type, or every node if the groups name any."""
        named = any(group.names_hosts for group in groups)
        return self.installed.node_resources.values() if named else self.node_types.samples()

    def _count_in(self, alloc: NodeAllocation, sign: int, now: float) -> None:
        share, record = alloc.share, alloc.job.record
        node = self.nodes[share.node]
        node.count_in(alloc, sign)
        self._publish(node)
        cores, gpu_milli = sign * len(share.cores), sign * sum(share.gpu_milli.values())
        if self.ledger.active:
            self._count_limits(alloc, sign)
        if sign > 0:
            totals = self.fair_share.totals
            part = max(cores / totals[0], gpu_milli / totals[1], share.memory_mib / totals[2])
            alloc.work_s = part * alloc.job.expected_s
        self.order.count_in(alloc.job, sign * alloc.work_s, sign)
        held = (
            0 if alloc.frozen or alloc.task.suspended else sign * charged_cores(share),
            0 if share.filling else gpu_milli,
            sign * share.memory_mib,
        )
        for usage in self.fair_share.charge(record.owner.name, record.spec.account, held, now):
            self.effects.usage[usage.name] = usage

    def _count_limits(self, alloc: NodeAllocation, sign: int) -> None:
        if sign > 0:
            self.ledger.admit(alloc, self.nodes[alloc.share.node].record.hardware)
        else:
            self.queue.eased.update(self.queue.limited.keys() & self.ledger.dismiss(alloc))

    def _publish(self, node: Node) -> None:
        self.touched[node] = None
        self.timeline.changed.add(node.record.name)
        if node.record.name in self.timeline.windows.partial:
            self.timeline.windows.changed.add(node.record.name)
        node.agreed = None
        if node.state == "up":
            self.free.put(node.resources)
        else:
            self.free.remove(node.record.name)


def _between(value: float, low: float, high: float) -> float:
    """Returns 0 at `low` or below, 1 at `high` or above, and a straight line between them."""
    return min(1, max(0, (value - low) / (high - low)))
