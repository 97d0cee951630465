"""Drives the pure core as the daemon does, over a real store, and checks it after every step."""

import copy
import re
from collections import Counter

from msgspec.structs import replace

from cosched.core.operations import measurements, reconcile
from cosched.core.operations.control import control
from cosched.core.operations.restore import restore
from cosched.core.operations.submit import submit
from cosched.core.scheduling.schedule import WORK_PER_STAGE, schedule
from cosched.core.state.effects import Assign, Launch
from cosched.core.state.timeline import FOREVER_S
from cosched.model.attempt import Ending, Inventory
from cosched.model.findings import Harm, IdleGpu, NodeFindings
from cosched.model.hardware import Core, Gpu, Hardware
from cosched.model.job import Caller, State, User
from cosched.model.policy import Policy
from cosched.model.request import ChunkGroup, Request
from cosched.model.spec import ArraySpec, Dependency, JobId, JobSpec
from cosched.predict.runtime import RuntimePredictor
from cosched_daemon.queries.node_views import ClusterViewBuilder
from cosched_daemon.store.store import NewJob, Store

ADA = Caller(User(1000, "ada"))
BOB = Caller(User(1001, "bob"))
ADMIN = Caller(User(0, "root"), admin=True)


def hardware(cores=4, gpus=0, memory_mib=8192, model="A100", gpu_memory_mib=40_960, **more):
    return Hardware(
        cores=tuple(Core(i, i) for i in range(cores)),
        memory_mib=memory_mib,
        gpus=tuple(
            Gpu(uuid=f"gpu{i}", model=model, memory_mib=gpu_memory_mib) for i in range(gpus)
        ),
        **more,
    )


def request(**group):
    return Request(groups=(ChunkGroup(**{"memory_mib": 1} | group),))


def array(first, last, throttle=None):
    return ArraySpec(((first, last, 1),), throttle)


def after(kind, job, task=None):
    return (Dependency(kind, JobId(job, task)),)


def cluster_view(cluster, sessions):
    builder, nodes = ClusterViewBuilder(cluster), []
    while not builder.done:
        nodes += builder.next_nodes(cluster, sessions, {})
    return replace(builder.view(cluster, None), nodes=tuple(nodes))


def some_findings(node, rng):
    """Whatever an agent might say of a node, true or not."""
    allocs = list(node.allocs.values())
    idle = [t for t in allocs if rng.random() < 0.7]
    gpus = {}
    for gpu in node.record.hardware.gpus:
        on_it = [t for t in allocs if gpu.uuid in t.share.gpu_milli and not t.share.filling]
        if on_it and rng.random() < 0.7:
            gpus[gpu.uuid] = IdleGpu(tuple(t.task.attempt for t in on_it), 60, 30_000)
    harms = ()
    if len(allocs) > 1 and rng.random() < 0.3:
        owner, neighbour = (t.task for t in rng.sample(allocs, 2))
        harms = (Harm(owner.attempt, neighbour.attempt, 2 * neighbour.revision, 0.2),)
    return {
        "idle_cores": tuple((t.task.attempt, t.share.cores[rng.randint(0, 1) :]) for t in idle),
        "starved": tuple((t.task.attempt, 2 * t.task.revision) for t in idle[:1]),
        "idle_gpus": gpus,
        "foreign_gpu_mib": {
            g.uuid: 12_000 for g in node.record.hardware.gpus if rng.random() < 0.1
        },
        "harms": harms,
    }


class Model:
    def __init__(self, path, policy=None):
        self.policy = policy or Policy()
        self.store = Store(path)
        self.store._db.execute("PRAGMA synchronous = OFF")
        self.now = 0.0
        self.orders = []
        self._new_jobs = {}
        self._last_seen = {}
        self._returns, self._cores, self._upset = {}, {}, set()
        self.restart()

    def restart(self):
        store = self.store
        stored = store.next_job_number(), store.nodes(), store.open_jobs(), store.usage()
        self.cluster = restore(self.policy, *stored, self.now)
        if self.policy.predict:
            self.cluster.predictor = RuntimePredictor()
            for record, task in store.recently_ended(100):
                self.cluster.predictor.learn(record, task)

    def use(self, **policy):
        """Restart with other settings."""
        connected = [name for name, node in self.cluster.nodes.items() if node.connected]
        self.policy = Policy(**policy)
        self.restart()
        for name in connected:
            self.connect(name)

    def obey(self):
        """Every agent confirms what it has been told, until there is nothing more to tell."""
        while orders := [o for o in self.orders if isinstance(o, Launch | Assign)]:
            self.orders = []
            for order in orders:
                assigned = ((order.attempt, getattr(order, "number", 0)),)
                news = Inventory(live=((order.attempt, "running"),), assigned=assigned)
                reconcile.node_updated(self.cluster, self.cluster.nodes[order.node], news, self.now)
            self.settle()

    def wait(self, seconds):
        self.now += seconds - 1
        self.settle()
        self.obey()

    def settle(self):
        """Returns the orders that this step gave."""
        self.now += 1
        while self._pass_was_cut_short():
            pass
        effects = self.cluster.take_effects()
        self.store.commit(effects, self._new_jobs)
        self._new_jobs = {}
        self.orders += effects.orders
        self.check()
        return effects.orders

    def _pass_was_cut_short(self):
        cluster, before = self.cluster, self.cluster.work
        schedule(cluster, self.now)
        return cluster.queue.releasing or (
            cluster.queue.needs_pass and cluster.work - before >= WORK_PER_STAGE
        )

    def connect(self, name, offered=None, incarnation="first", inventory=None):
        inventory = inventory or Inventory(obeys_adjustments=True)
        offered = offered or self.cluster.nodes[name].record.hardware
        node = reconcile.node_connected(
            self.cluster, name, offered, name, incarnation, inventory, self.now
        )
        reconcile.node_reported(self.cluster, node, inventory, {}, self.now)
        return self.settle()

    def report(self, name, gpu_faults=None, **inventory):
        node = self.cluster.nodes[name]
        whole = Inventory(**inventory, obeys_adjustments=True)
        reconcile.node_reported(self.cluster, node, whole, gpu_faults or {}, 0)
        return self.settle()

    def measure(self, name, **found):
        """An agent's findings, from a node that takes fillers."""
        findings = NodeFindings(**{"takes_fillers": True} | found)
        measurements.findings_reported(self.cluster, self.cluster.nodes[name], findings, self.now)
        return self.settle()

    def submit(self, asks=None, caller=ADA, name="job", **fields):
        spec = JobSpec(name=name, request=asks or request(), **fields)
        parents = {d.on.job: job for d in spec.dependencies if (job := self.job(d.on.job))}
        number = submit(self.cluster, spec, caller, parents, self.now).number
        self._new_jobs[0, str(number)] = NewJob(number, b"")
        self.settle()
        return number

    def control(self, verb, number, task=None, caller=ADA):
        control(self.cluster, verb, self.job(number), JobId(number, task), caller, self.now)
        return self.settle()

    def finish(self, number, task=None, *, on=None, cause="exited", exit_code=0, age_s=0):
        running = self.task(number, task)
        for name in [on] if on else [share.node for share in running.shares]:
            news = Inventory(
                ended=((running.attempt, Ending(cause, exit_code, "why", age_s=age_s)),)
            )
            reconcile.node_updated(self.cluster, self.cluster.nodes[name], news, self.now)
        return self.settle()

    def job(self, number):
        return self.cluster.jobs.get(number) or self.store.job(number)

    def task(self, number, task=None):
        return self.store.task(JobId(number, task))

    def state(self, number, task=None):
        if self.job(number).waiting >> (task or 0) & 1:
            return State.PENDING
        record = self.task(number, task)
        if record and record.frozen_at is not None:
            return State.FROZEN
        return record.state if record else State.CANCELLED

    def running(self, number):
        live = self.job(number).live.values()
        return sorted(task.id.task for task in live if task.state is State.RUNNING)

    def check(self):
        """Nothing is promised twice, and the indexes agree with the jobs."""
        cluster = self.cluster
        expected = {name: {} for name in cluster.nodes}
        for job in cluster.jobs.values():
            running = [task for task in job.live.values() if task.state is State.RUNNING]
            sets = [job.waiting, job.succeeded, job.failed, sum(task.bit for task in running)]
            assert sum(sets) == job.indices
            assert sum(bits.bit_count() for bits in sets) == job.indices.bit_count()
            assert sum(job.record.tally.values()) == (job.succeeded | job.failed).bit_count()
            assert (
                job.running == len(running) <= ((job.spec.array and job.spec.array.throttle) or 1e9)
            )
            for task in running:
                for share in task.shares:
                    if share.node in task.occupied:
                        expected[share.node][task.attempt] = share
        for name, node in cluster.nodes.items():
            allocs = node.allocs.values()
            assert {attempt: t.share for attempt, t in node.allocs.items()} == expected[name]
            owners = [t for t in allocs if not t.share.filling]
            fillers = [t for t in allocs if t.share.filling and t.task.verdict is None]
            for group in (owners, fillers):
                cores = [core for t in group if not t.frozen for core in t.share.cores]
                assert len(cores) == len(set(cores))
            for owner in (t for t in owners if not t.frozen):
                spec = owner.job.spec
                for filler in fillers:
                    shared = not filler.frozen and set(filler.share.cores) & set(owner.share.cores)
                    assert not (shared and (spec.no_fillers or spec.request.exclusive))
                    lent = spec.lend_gpus or self.policy.lend_idle_gpus
                    assert lent or not filler.share.gpu_milli.keys() & owner.share.gpu_milli.keys()
            assert sum(t.share.memory_mib for t in allocs) <= node.record.hardware.memory_mib
            if (tmp_mib := node.record.hardware.tmp_mib) is not None:
                assert sum(t.share.tmp_mib for t in allocs) <= tmp_mib
            gpu_milli = sum((Counter(t.share.gpu_milli) for t in owners), Counter())
            assert max(gpu_milli.values(), default=0) <= 1000
            for alloc in (t for t in allocs if t.frozen):
                assert len(alloc.task.shares) == 1
                assert not alloc.job.spec.no_freeze
                assert alloc.share.filling or not alloc.job.spec.request.gpus
            counted = copy.copy(node)
            counted.recount()
            assert (node.resources, node.free_cores) == (counted.resources, counted.free_cores)
            assert cluster.free.node_resources.get(name) == (
                node.resources if node.state == "up" else None
            )
        everyone = [alloc for node in cluster.nodes.values() for alloc in node.allocs.values()]
        assert [each[0] for each in cluster.timeline.endings] == sorted(
            t.expected_at for t in everyone
        )
        self._check_queue()
        self._check_consent(everyone)
        self._check_returns()
        assert set(cluster.frozen) == {alloc for alloc in everyone if alloc.frozen}
        assert cluster.free.cores == sum(
            resources.cores for resources in cluster.free.node_resources.values()
        )

    def _check_consent(self, allocs):
        """No job is frozen, moved or requeued unless it agreed, nor for one of lower priority."""
        before, self._last_seen = self._last_seen, {}
        for alloc in allocs:
            task, spec, share = alloc.task, alloc.job.spec, alloc.share
            self._last_seen[task.attempt, share.node] = share, alloc.frozen, task.verdict
            assert spec.freezable or not share.borrowed
            assert spec.filler or not share.filling
            # One that is new may have given way already, in the pass that started it.
            old, was_frozen, verdict = before.get((task.attempt, share.node), (share, None, None))
            frozen = alloc.frozen and was_frozen is False
            if frozen or (share.cores != old.cores and not was_frozen):
                assert old.filling or old.borrowed
            evicted = task.reason.startswith(("preempted", "requeued: ")) and not verdict
            if evicted:
                assert old.filling or spec.preemptible
            if (frozen or evicted) and (named := re.search(r"job (\d+)", task.reason)):
                taker = self.job(int(named[1]))
                # A job that thaws takes back its own cores, whatever fills them.
                thaws = old.filling and any(other.revision for other in taker.live.values())
                assert thaws or taker.spec.priority >= spec.priority

    def _check_returns(self):
        """A frozen borrower has a return within `max_frozen`, and by walltimes its cores then."""
        before, self._returns = self._returns, {}
        for name, node in self.cluster.nodes.items():
            allocs = [t for t in node.allocs.values() if t.task.verdict is None]
            planned = [t for t in allocs if t.frozen and t.task.resumes_by is not None]
            # No plan survives a job that outlasts its walltime, or the loss of cores.
            late = any(t.ends_at < self.now for t in allocs if t.held_cores)
            late |= any(t.task.resumes_by < self.now for t in planned)
            if not planned:
                self._upset.discard(name)
            elif late or len(node.cores) < self._cores.get(name, 0):
                self._upset.add(name)
            self._cores[name] = len(node.cores)
            for alloc in (t for t in allocs if t.frozen and t.share.borrowed):
                task = alloc.task
                if (freeze := (task.attempt, task.revision)) not in before:
                    assert task.frozen_for(task.resumes_by) <= self.cluster.policy.max_frozen_s
                elif before[freeze] is not None and task.resumes_by is not None:
                    assert task.resumes_by <= before[freeze]
                self._returns[freeze] = task.resumes_by
            for at in () if name in self._upset else (t.task.resumes_by for t in planned):
                holders = [t for t in allocs if t.held_cores]
                holders += [t for t in planned if t.task.resumes_by <= at]
                held = sum(len(t.share.cores) for t in holders if t.ends_at > at + 1e-3)
                assert held <= len(node.cores) or at > FOREVER_S / 2

    def _check_queue(self):
        queue, task_counts, jobs = (
            self.cluster.queue,
            self.cluster.task_counts,
            self.cluster.jobs.values(),
        )
        able = {job.number for job in jobs if job.next_to_start()}
        assert (
            able == queue.entries.keys() == {e.job.number for x in queue.lines() for e in x.entries}
        )
        held = sum((j.waiting if j.record.held_by else j.held).bit_count() for j in jobs)
        pending = sum(job.waiting.bit_count() for job in jobs) - held
        running = sum(job.running for job in jobs)
        assert (task_counts.pending, task_counts.held, task_counts.running) == (
            pending,
            held,
            running,
        )
