"""How long the scheduling core takes for a pass, on a full cluster with a long queue."""

import gc
import heapq
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import chain, cycle
from pathlib import Path

import msgspec
from row import Row

from cosched.base.errors import BadInputError
from cosched.base.hostlist import HostSet
from cosched.core.operations import reconcile
from cosched.core.operations.restore import restore
from cosched.core.operations.submit import submit
from cosched.core.scheduling.schedule import schedule
from cosched.core.state.cluster import Cluster
from cosched.core.state.effects import Assign, Launch
from cosched.core.state.job import Job
from cosched.model.access import Access
from cosched.model.attempt import AttemptId, Ending, Inventory
from cosched.model.hardware import Core, Gpu, Hardware
from cosched.model.job import Caller, JobRecord, Task, User
from cosched.model.limits import Limit
from cosched.model.policy import Account, Policy, QueueRules
from cosched.model.request import ChunkGroup, Request
from cosched.model.reservation import AdvanceReservation
from cosched.model.spec import MAX_ARRAY_INDEX, ArraySpec, Dependency, JobId, JobSpec
from cosched.predict.runtime import RuntimePredictor

METHOD = """Passes are timed in the scheduling core alone, in CPU time, under the default policy and
with agents that obey at once. Half of the simulated nodes have 64 cores, and half 32 cores and 4 or
8 GPUs. The jobs of 200 users have random shapes (cores, memory, whole and shared GPUs, up to 64
nodes) and walltimes, and are freezable; each step ends the next job and tops the queue up. A pass
stops after a fixed amount of work and the next goes on, so the time for all the passes of one step
is given too. The site's rules are 50 queues with limits, of which ten keep a lab's nodes; 2,000
accounts in two levels with caps, budgets and guaranteed GPUs, for 5,000 users; and 100
reservations over the next week, of nodes or parts of nodes, with a monthly maintenance window.
Those rows pool three seeds, since they vary severalfold with the jobs that happen to run."""

NODES, JOBS, SHAPES, USERS = 2000, 100_000, 1000, 200
_SITE_QUEUES, _SITE_ACCOUNTS, _SITE_DEPARTMENTS, _SITE_USERS = 50, 2000, 40, 5000
_SITE_LAB_QUEUES, _SITE_RESERVATIONS, _SITE_SEEDS = 10, 100, (1, 2, 3)
STEPS, _ARRAY_STEPS = 1000, 900
WALLTIMES_S = (900, 3600, 4 * 3600, 12 * 3600, 24 * 3600, 48 * 3600)


def machine(number: int) -> Hardware:
    cores, gpus, model = ((64, 0, ""), (32, 4, "A100"), (64, 0, ""), (32, 8, "V100"))[number % 4]
    half = cores // 2
    near = tuple(range(half)), tuple(range(half, cores))
    return Hardware(
        cores=tuple(Core(i, i, i // half) for i in range(cores)),
        memory_mib=256 * 1024,
        gpus=tuple(
            Gpu(uuid=f"GPU-{number}-{i}", model=model, near_cores=near[2 * i // gpus])
            for i in range(gpus)
        ),
    )


def some_request(rng: random.Random, nodes: int) -> Request:
    """Three in ten want GPUs, and one in six spans nodes."""
    width = min(rng.choice((2, 2, 2, 4, 4, 8, 16, 64)), max(1, nodes // 8))
    kind, mib_a_core = rng.random(), 256 * rng.randint(2, 24)
    if kind < 0.55:
        group = ChunkGroup(cores=rng.choice((1, 2, 4, 8, 16, rng.randint(1, 32))))
    elif kind < 0.63:
        group = ChunkGroup(count=16 * width * rng.randint(1, 4))
    elif kind < 0.7:
        group = ChunkGroup(count=width, cores=rng.choice((16, 32, 64)), own_node=True)
    elif kind < 0.75:
        group = ChunkGroup(cores=rng.randint(1, 4), gpus=1, gpu_milli=rng.choice((250, 500)))
    elif kind < 0.98:
        gpus, model = rng.choice((1, 1, 1, 2, 4)), rng.choice((None, None, "A100", "V100"))
        group = ChunkGroup(cores=gpus * rng.randint(1, 6), gpus=gpus, gpu_model=model)
    else:
        group = ChunkGroup(count=width, cores=16, gpus=4, own_node=True)
    memory_mib = min(240 * 1024, group.cores * mib_a_core)
    return Request(groups=(msgspec.structs.replace(group, memory_mib=memory_mib),))


class World:
    """A cluster, its users, and agents that obey at once."""

    def __init__(
        self,
        nodes: int,
        shapes: int,
        seed: int = 1,
        policy: Policy | None = None,
        users: int = USERS,
    ):
        self.rng = rng = random.Random(seed)
        self.cluster = Cluster(policy or Policy(predict=True))
        self.cluster.predictor = RuntimePredictor()
        self.now = 0.0
        self.passes_ms: list[float] = []
        self.machines = {f"n{number}": machine(number) for number in range(nodes)}
        self.connect()
        requests: dict[Request, None] = {}
        while len(requests) < shapes:
            requests[some_request(rng, nodes)] = None
        self.requests = list(requests)
        self._callers = [Caller(User(1000 + n, f"user{n}")) for n in range(users)]
        self._queues = cycle([*self.cluster.policy.queues] or [None])
        self._ends: list[tuple[float, AttemptId]] = []

    def connect(self) -> None:
        for name, hardware in self.machines.items():
            node = self.cluster.nodes.get(name)
            allocs = node.allocs.items() if node else ()
            inventory = Inventory(
                live=tuple((attempt, "running") for attempt, _ in allocs),
                assigned=tuple((a, 2 * t.task.revision - t.frozen) for a, t in allocs),
            )
            given = name, hardware, name, "boot", inventory, self.now
            node = reconcile.node_connected(self.cluster, *given)
            reconcile.node_reported(self.cluster, node, inventory, {}, self.now)

    def submit(self, parent: Job | None = None) -> None:
        rng = self.rng
        spec = JobSpec(
            name=f"job{rng.randrange(8)}",
            request=rng.choice(self.requests),
            walltime_s=rng.choice(WALLTIMES_S),
            freezable=True,
            queue=next(self._queues),
            dependencies=(Dependency("afterany", JobId(parent.number)),) if parent else (),
        )
        parents = {parent.number: parent} if parent else {}
        try:
            submit(self.cluster, spec, rng.choice(self._callers), parents, self.now)
        except BadInputError:
            # It is too large for a lab's nodes, or else for a scaled-down cluster.
            if not self.cluster.policy.queue(spec.queue).nodes:
                self.requests.remove(spec.request)

    def top_up(self, jobs: int) -> None:
        while self.cluster.task_counts.pending < jobs:
            self.submit()

    def end_next(self) -> None:
        at, attempt = heapq.heappop(self._ends)
        self.now = max(self.now, at)
        _, task = self.cluster.task_of(attempt)
        if task.frozen_at is not None:
            heapq.heappush(self._ends, (self.now + 600, attempt))
            return
        for share in task.shares:
            self._tell(share.node, Inventory(ended=((attempt, Ending("exited", 0)),)))

    def settle(self) -> float:
        """The milliseconds of all the passes that it takes."""
        first = len(self.passes_ms)
        while True:
            began = time.process_time()
            schedule(self.cluster, self.now)
            self.passes_ms.append(1000 * (time.process_time() - began))
            while orders := self.cluster.take_effects().orders:
                for order in orders:
                    if isinstance(order, Launch | Assign):
                        self._obey(order)
            if not self.cluster.queue.needs_pass:
                return sum(self.passes_ms[first:])

    def restart(self) -> float:
        """The seconds that the core takes, from the decoded records on."""
        cluster, copy = self.cluster, msgspec.msgpack
        stored = [(job.record, list(job.live.values())) for job in cluster.jobs.values()]
        records = copy.decode(copy.encode(stored), type=list[tuple[JobRecord, list[Task]]])
        nodes = [node.record for node in cluster.nodes.values()]
        began = time.process_time()
        jobs = {record.number: Job(record, tasks) for record, tasks in records}
        self.cluster = restore(cluster.policy, cluster.next_number, nodes, jobs, (), self.now)
        return time.process_time() - began

    def _obey(self, order: Launch | Assign) -> None:
        attempt = order.attempt
        if isinstance(order, Launch) and order.node == order.shares[0].node:
            runtime_s = (order.job.spec.walltime_s or 0) * self.rng.uniform(0.01, 1)
            heapq.heappush(self._ends, (self.now + runtime_s, attempt))
        assigned = ((attempt, order.number),) if isinstance(order, Assign) else ()
        self._tell(order.node, Inventory(live=((attempt, "running"),), assigned=assigned))

    def _tell(self, node: str, news: Inventory) -> None:
        reconcile.node_updated(self.cluster, self.cluster.nodes[node], news, self.now)


def p99(samples: list[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


def churn(world: World, jobs: int, steps: int) -> tuple[list[float], list[float]]:
    """The milliseconds of each pass, and of each step."""
    world.passes_ms = []
    steps_ms = []
    for _ in range(steps):
        world.end_next()
        world.top_up(jobs)
        steps_ms.append(world.settle())
    return world.passes_ms, steps_ms


def passes_after(world: World, event: Callable[[], object]) -> list[float]:
    world.passes_ms = []
    event()
    world.settle()
    return world.passes_ms


def site_rules(nodes: int) -> Policy:
    """A quarter of the GPUs are guaranteed."""
    labs = _SITE_ACCOUNTS - _SITE_DEPARTMENTS
    department = Account(
        max_cores=3 * nodes, guaranteed_gpus=3 * nodes // 4 // _SITE_DEPARTMENTS, budget_h=1e9
    )
    accounts = {f"department{n}": department for n in range(_SITE_DEPARTMENTS)}
    for n in range(labs):
        users = tuple(f"user{each}" for each in range(n, _SITE_USERS, labs))
        parent = f"department{n % _SITE_DEPARTMENTS}"
        accounts[f"lab{n}"] = Account(users, parent=parent, max_gpus=256, budget_h=1e7)
    limits = Limit("per_user", "jobs", 50), Limit("per_user", "submitted", 10_000)
    queues = {f"queue{n}": QueueRules(other_limits=limits) for n in range(_SITE_QUEUES)}
    everyone = Access(accounts=frozenset(f"department{n}" for n in range(_SITE_DEPARTMENTS)))
    size = max(1, nodes // 50)
    for n in range(_SITE_LAB_QUEUES):
        own = HostSet.parse(f"n[{n * size}-{(n + 1) * size - 1}]")
        queues[f"queue{n}"] = QueueRules(other_limits=limits, nodes=own, access=everyone)
    reservations = {each.name: each for each in _reservations(nodes)}
    return Policy(predict=True, accounts=accounts, queues=queues, reservations=reservations)


def _reservations(nodes: int) -> Iterator[AdvanceReservation]:
    """A tenth are open from the start, and a fifth repeat."""
    size, access = max(1, nodes // 250), Access(users=frozenset(["teacher"]))
    for n in range(1, _SITE_RESERVATIONS):
        first = n * nodes // _SITE_RESERVATIONS
        yield AdvanceReservation(
            name=f"course{n}",
            start=0 if n % 10 == 0 else n * 7 * 86_400 / _SITE_RESERVATIONS,
            duration_s=4 * 3600,
            repeat="weekly" if n % 5 == 0 else None,
            nodes=f"n[{first}-{min(first + size, nodes) - 1}]",
            cores=8 if n % 3 == 0 else None,
            access=access,
        )
    yield AdvanceReservation(
        name="patching",
        start=10 * 86_400,
        duration_s=4 * 3600,
        repeat="monthly",
        nodes="all",
        maintenance=True,
    )


def means_ms(policy: Policy | None, nodes: int, jobs: int, shapes: int, steps: int) -> list[float]:
    """Of a pass, and of all the passes of a step. Which jobs happen to run matters much."""
    runs = [
        churn(filled(nodes, jobs, shapes, policy, _SITE_USERS, seed)[0], jobs, steps)
        for seed in _SITE_SEEDS
    ]
    return [statistics.fmean(chain(*each)) for each in zip(*runs, strict=True)]


def filled(
    nodes: int,
    jobs: int,
    shapes: int,
    policy: Policy | None = None,
    users: int = USERS,
    seed: int = 1,
) -> tuple[World, list[float]]:
    """The jobs wait for one parent, whose end releases them all onto an empty cluster."""
    world = World(nodes, shapes, seed, policy, users)
    first = JobSpec(name="first", walltime_s=60)
    parent = submit(world.cluster, first, Caller(User(1, "first")), {}, 0)
    world.settle()
    for _ in range(jobs + 8 * nodes):
        world.submit(parent)
    return world, passes_after(world, world.end_next)


def task_cost_us(tasks: int) -> float:
    """To start and end one task of an array."""
    world = World(1, 0)
    spec = JobSpec(name="sweep", walltime_s=60, array=ArraySpec(((1, tasks, 1),)))
    submit(world.cluster, spec, Caller(User(1, "ada")), {}, 0)
    world.settle()
    began = time.process_time()
    for _ in range(_ARRAY_STEPS):
        world.end_next()
        world.settle()
    return 1e6 * (time.process_time() - began) / _ARRAY_STEPS


def measure(folder: Path, scale: float = 1) -> list[Row]:
    nodes, jobs = max(16, round(NODES * scale)), max(200, round(JOBS * scale))
    shapes, steps = (max(20, round(n * min(1, scale))) for n in (SHAPES, STEPS))
    # The daemon keeps the collector from going through its queued jobs too.
    gc.disable()
    try:
        print(f"passes: {jobs // 10:,} jobs", file=sys.stderr)
        fewer_ms, _ = churn(filled(nodes, jobs // 10, shapes)[0], jobs // 10, steps)
        gc.collect()
        print("passes: a site's rules", file=sys.stderr)
        plain_ms, ruled_ms = (
            means_ms(policy, nodes, jobs // 10, shapes, steps)
            for policy in (None, site_rules(nodes))
        )
        gc.collect()
        print(f"passes: {jobs:,} jobs", file=sys.stderr)
        world, release_ms = filled(nodes, jobs, shapes)
        passes_ms, steps_ms = churn(world, jobs, steps)
        restore_s = world.restart()
        restart_ms = passes_after(world, lambda: None) + passes_after(world, world.connect)
    finally:
        gc.enable()
    tasks = min(MAX_ARRAY_INDEX, max(1000, round(1_000_000 * scale)))
    small_us, large_us = task_cost_us(1000), task_cost_us(tasks)
    size = f"{jobs:,} pending jobs of {shapes:,} shapes on {nodes:,} nodes"
    fewer = f"{jobs // 10:,} jobs"
    return [
        Row(f"Scheduling pass, p99: {size}", p99(passes_ms), "ms", at_most=50),
        Row("The same", p99(passes_ms), "ms", against=(fewer, p99(fewer_ms)), at_most=3),
        Row("The same, the longest pass", max(passes_ms), "ms"),
        Row("All the passes after a job's end, mean", statistics.fmean(steps_ms), "ms"),
        Row(
            f"Pass, mean, under a site's rules, with {fewer}",
            ruled_ms[0],
            "ms",
            against=("no rules", plain_ms[0]),
            at_most=2,
        ),
        Row(
            "The same, all the passes after a job's end",
            ruled_ms[1],
            "ms",
            ("no rules", plain_ms[1]),
        ),
        Row("Pass, p99, as they are all released at once", p99(release_ms), "ms", at_most=50),
        Row("All the passes to release them and fill the cluster", sum(release_ms) / 1000, "s"),
        Row("The longest pass after a restart", max(restart_ms), "ms", at_most=50),
        Row("The core's part of that restart", restore_s, "s"),
        Row(
            f"The core's part of one task, in an array of {tasks:,}",
            large_us,
            "µs",
            against=("1,000", small_us),
        ),
    ]
