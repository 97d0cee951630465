"""The queue's groups of jobs: by what placement sees of them, and then by who they belong to."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from cosched.core.resources.node_index import EVERY_NODE
from cosched.core.state.job import Job, Length
from cosched.core.state.limits.ledger import Reached
from cosched.core.state.limits.sizes import Size
from cosched.model.job import JobKind
from cosched.model.policy import Policy
from cosched.model.request import WHOLE_GPU, Request
from cosched.model.spec import JobSpec, Licenses


class Terms(NamedTuple):
    """What licences and advance reservations see of a job."""

    licenses: Licenses
    reservation: str | None
    has_walltime: bool
    requeueable: bool

    @classmethod
    def of(cls, spec: JobSpec) -> "Terms":
        requeueable = spec.requeue or spec.preemptible
        return cls(spec.licenses, spec.reservation, spec.walltime_s is not None, requeueable)


ShapeKey = tuple[Terms, Request, int, bool, bool, bool, JobKind | None]
# A place in the queue: the job's due time, and its number. Lower goes first.
Order = tuple[float, int]
FIRST: Order = (-math.inf, 0)
LAST: Order = (math.inf, 0)
BY_ORDER = attrgetter("order")


class Association(NamedTuple):
    """Who a job is charged to and limited by, as in Slurm."""

    user: str
    account: str | None
    queue: str | None

    @classmethod
    def of(cls, job: Job) -> "Association":
        return cls(job.record.owner.name, job.spec.account, job.spec.queue)


class BackfillWindow(NamedTuple):
    """The longest job that ends in time, by its expected length or by its walltime."""

    expected_s: float
    walltime_s: float

    def holds(self, line: "Line") -> bool:
        return line.length[0] <= self.expected_s or line.length[1] <= self.walltime_s


@dataclass(slots=True, eq=False)
class Entry:
    """A job in the queue. In a line, its order lacks the runtime's part, which the line adds."""

    job: Job
    shape: "Shape"
    order: Order
    length: Length
    # How many of its tasks are ready, and how many of those its throttle lets start.
    tasks: int = 0
    at_once: int = 0
    # What each of those adds to its owner's backlog.
    work_s: float = 0


LineKey = tuple[Association, str | None, int | None, float | None]


@dataclass(slots=True, eq=False)
class Line:
    """One association's jobs of one shape, QOS, walltime and deadline. Only the first starts."""

    shape: "Shape"
    key: LineKey
    # Sorted `BY_ORDER`.
    entries: list[Entry] = field(default_factory=list)
    # The first job's, as they are now.
    order: Order = LAST
    length: Length = (math.inf, math.inf)
    # Summed over its entries.
    tasks: int = 0
    at_once: int = 0
    # The limit that it waits at. It is then not among its shape's lines.
    limit: object = None
    # What its job would have exceeded on the nodes that were free, when it was last tried.
    misplaced: Reached | None = None

    @property
    def job(self) -> Job:
        return self.entries[0].job


class Shape:
    """A class of jobs that placement cannot tell apart: the same request, priority and consents."""

    def __init__(
        self, job: Job, policy: Policy, kind: JobKind | None = None, request: Request | None = None
    ) -> None:
        """`kind` is given if the job must avoid certain jobs, and `request` if certain nodes."""
        self.request = request = request or job.spec.request
        self.key, self.kind = key_of(job, kind, request), kind
        self.terms = self.key[0]
        self.may_fill = job.may_fill
        # It takes nothing from a borrower or a filler of a higher priority.
        self.priority = job.spec.priority
        self.cores = request.cores
        self.gpu_milli = round(request.gpus * WHOLE_GPU)
        self.alone = request.exclusive or policy.one_job_a_node
        first = request.groups[0]
        self.one_chunk = len(request.groups) == 1 and first.count == 1
        can_be_one_node = self.one_chunk or (len(request.groups) == 1 and not first.own_node)
        self.can_freeze = policy.lend and job.may_freeze and can_be_one_node
        self.can_evict = policy.lend and job.spec.preemptible and not job.wants_gpus
        # Once it runs it may be a borrower, which is kept off the nodes of GPU jobs that it slows.
        may_yield = job.may_freeze or (job.spec.preemptible and not job.wants_gpus)
        self.borrower_kind = kind if may_yield else None

        # `Cluster.describe` sets these from the installed nodes. The nodes that it is eligible for:
        self.nodes = EVERY_NODE
        # Shapes that compete for the same nodes have the same class. Each class has one top job.
        self.job_class: object = None
        # The largest share that it takes of the cluster's cores, GPUs or memory.
        self.share = 0.0
        # From 0 for a CPU job, to 1 for a job whose cores and memory are in proportion to its GPUs.
        self.gpu_weight = 0.0
        # It is a CPU job that needs most of a node, or more.
        self.large = False
        # See `Cluster.size_of`.
        self.size: Size | None = None

        self.by_key: dict[LineKey, Line] = {}
        # Those that are not at a limit, sorted `BY_ORDER`, with the first's order and their tasks.
        self.lines: list[Line] = []
        self.order = LAST
        self.at_once = 0
        # While it has such lines: its position in `ShapeIndex`, and a bound on their shortest.
        self.slot = -1
        self.shortest_s = math.inf

    def lines_within(self, windows: Iterable[BackfillWindow]) -> Iterator[Line]:
        lines = iter(self.lines)
        for window in windows:
            lines = filter(window.holds, lines)
        return lines


def just_after(order: Order) -> Order:
    return order[0], order[1] + 1


def key_of(job: Job, kind: JobKind | None, request: Request) -> ShapeKey:
    spec = job.spec
    return (
        Terms.of(spec),
        request,
        spec.priority,
        job.may_freeze,
        spec.preemptible,
        job.may_fill,
        kind,
    )
