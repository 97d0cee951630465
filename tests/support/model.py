"""Drives the pure core as the daemon does, over a real store, and checks it after every step."""

from collections import Counter

from cosched.core import reconcile
from cosched.core.attempt import Ending, Inventory
from cosched.core.cluster import Defaults
from cosched.core.control import control
from cosched.core.hardware import Core, Gpu, Hardware
from cosched.core.job import Caller, State, User
from cosched.core.request import Group, Request
from cosched.core.restore import restore
from cosched.core.schedule import schedule
from cosched.core.spec import ArraySpec, Dependency, JobId, JobSpec
from cosched.core.submit import submit
from cosched_daemon.store import NewJob, Store

ADA = Caller(User(1000, "ada"))
BOB = Caller(User(1001, "bob"))
ADMIN = Caller(User(0, "root"), admin=True)


def hardware(cores=4, gpus=0, memory_mib=8192, model="A100", **more):
    return Hardware(
        cores=tuple(Core(i, i) for i in range(cores)),
        memory_mib=memory_mib,
        gpus=tuple(Gpu(uuid=f"gpu{i}", model=model) for i in range(gpus)),
        **more,
    )


def request(**group):
    return Request(groups=(Group(**{"memory_mib": 1} | group),))


def array(first, last, throttle=None):
    return ArraySpec(((first, last, 1),), throttle)


def after(kind, job, task=None):
    return (Dependency(kind, JobId(job, task)),)


class Model:
    def __init__(self, path):
        self.store = Store(path)
        self.store._db.execute("PRAGMA synchronous = OFF")
        self.now = 0.0
        self.orders = []
        self._new_jobs = {}
        self.restart()

    def restart(self):
        store = self.store
        self.cluster = restore(
            Defaults(), store.next_job_number(), store.nodes(), store.open_jobs(), self.now
        )

    def settle(self):
        """Returns the orders that this step gave."""
        self.now += 1
        schedule(self.cluster, self.now)
        effects = self.cluster.take_effects()
        self.store.commit(effects, self._new_jobs)
        self._new_jobs = {}
        self.orders += effects.orders
        self.check()
        return effects.orders

    def connect(self, name, offered=None, incarnation="first", inventory=None):
        inventory = inventory or Inventory()
        offered = offered or self.cluster.nodes[name].record.hardware
        node = reconcile.node_connected(
            self.cluster, name, offered, name, incarnation, inventory, self.now
        )
        reconcile.node_reported(self.cluster, node, inventory, {}, self.now)
        return self.settle()

    def report(self, name, gpu_faults=None, **inventory):
        node = self.cluster.nodes[name]
        reconcile.node_reported(self.cluster, node, Inventory(**inventory), gpu_faults or {}, 0)
        return self.settle()

    def submit(self, asks=None, caller=ADA, **fields):
        spec = JobSpec(name="job", request=asks or request(), **fields)
        parents = {d.on.job: job for d in spec.dependencies if (job := self.job(d.on.job))}
        number = submit(self.cluster, spec, caller, parents, self.now).number
        self._new_jobs[0, str(number)] = NewJob(number, b"")
        self.settle()
        return number

    def control(self, verb, number, task=None, caller=ADA):
        control(self.cluster, verb, self.job(number), JobId(number, task), caller, self.now)
        return self.settle()

    def finish(self, number, task=None, *, on=None, cause="exited", exit_code=0):
        running = self.task(number, task)
        for name in [on] if on else [share.node for share in running.shares]:
            news = Inventory(ended=((running.attempt, Ending(cause, exit_code, "why")),))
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
            assert node.shares == expected[name]
            shares = node.shares.values()
            cores = [core for share in shares for core in share.cores]
            assert len(cores) == len(set(cores))
            assert sum(share.memory_mib for share in shares) <= node.record.hardware.memory_mib
            assert (
                max(sum((Counter(s.gpu_milli) for s in shares), Counter()).values() or [0]) <= 1000
            )
            assert cluster.free.rooms.get(name) == (node.room() if node.state == "up" else None)
