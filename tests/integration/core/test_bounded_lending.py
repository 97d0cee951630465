"""Random traces in which jobs agree to be frozen: every freeze is bounded, fair and needed."""

import random
import re
from collections import Counter

import pytest

from cosched.core.operations import reconcile
from cosched.core.operations.restore import restore
from cosched.core.state.job import Job
from cosched.model.attempt import Inventory
from cosched.model.policy import Policy
from cosched.simulate.engine import Simulation
from cosched.simulate.trace import Trace, TraceJob
from support.model import hardware, request

GRACE_S = 30
ROUNDING_S = 1e-6


def some_trace(rng, walltimes_s=(None, 20, 60, 200, 200, 500, 500, 3000)):
    nodes = {
        name: hardware(
            cores=rng.choice([4, 8, 8, 12]), gpus=rng.choice([1, 2, 2, 4]), memory_mib=64
        )
        for name in "abc"[: rng.choice([1, 1, 2, 2, 3])]
    }
    jobs, now = [], 0
    for number in range(25):
        now += rng.choice([0, 1, 30, 150]) / len(nodes)
        walltime_s, gpus = rng.choice(walltimes_s), rng.choice([0, 0, 1, 1, 2])
        # CPU jobs fill the nodes first.
        gpus *= number > 2 * len(nodes)
        asks = request(
            count=rng.choice([1, 1, 1, 2]),
            own_node=rng.random() < 0.4,
            cores=rng.choice([1, 2, 2, 4] if gpus else [1, 2, 3, 4, 4, 8]),
            gpus=gpus,
            gpu_milli=rng.choice([1000, 1000, 500, 50]) if gpus == 1 else 1000,
            memory_mib=rng.choice([1, 1, 1, 16]),
        )
        if walltime_s is None:
            runtime_s = rng.uniform(1, 2000)
        else:
            if not gpus:
                walltime_s *= rng.choice([1, 4, 10])
            runtime_s = rng.choice([walltime_s, walltime_s + GRACE_S, rng.uniform(1, walltime_s)])
        fields = {"priority": rng.choice([0, 0, 0, -1, 1]), "freezable": rng.random() < 0.85}
        jobs.append(
            TraceJob(str(number), rng.choice("xyz"), now, runtime_s, walltime_s, asks, **fields)
        )
    return Trace(nodes, jobs)


class Watched(Simulation):
    """Checks the cluster after every event, and restarts the scheduler now and then."""

    def __init__(self, trace, policy, rng):
        super().__init__(trace, policy)
        self.reached = Counter()
        self._rng, self._seen = rng, set()

    def settle(self, now):
        super().settle(now)
        if self.cluster.frozen and self._rng.random() < 0.1:
            self._restart(now)
            super().settle(now)
        for alloc in self.cluster.frozen:
            if (freeze := (alloc.task.attempt, alloc.task.revision)) not in self._seen:
                self._seen.add(freeze)
                self._check_freeze(alloc)
            self._check_nothing_idles(alloc, now)

    def _check_freeze(self, alloc):
        taker = self.cluster.jobs[int(re.search(r"GPU job (\d+)", alloc.task.reason)[1])]
        assert alloc.job.spec.freezable
        assert alloc.share.borrowed
        assert taker.spec.priority >= alloc.job.spec.priority
        assert taker.spec.request.gpus >= 0.5
        self.reached["freeze"] += 1
        self.reached["second freeze"] += alloc.task.frozen_s > 0
        self.reached["multi-node taker"] += any(t.shares[1:] for t in taker.live.values())
        self.reached["taker with no walltime"] += taker.spec.walltime_s is None

    def _check_nothing_idles(self, alloc, now):
        """Free cores go to the frozen job, or else to any job that ends before a return."""
        node = self.cluster.nodes[alloc.share.node]
        frozen = [each for each in node.allocs.values() if each.frozen]
        assert frozen[1:] or node.resources.cores < len(alloc.share.cores)
        name = node.record.name
        if len(self.cluster.timeline.by_node[name]) > len(frozen):
            return  # A top job's reservation may keep them too.
        gap_s = min(each.task.resumes_by for each in frozen) - now
        ready = self.cluster.headroom.ready.get(name, 0)
        cores, memory_mib = self.cluster.headroom.for_one_gpu(node.resources)
        for entry in self.cluster.queue.entries.values():
            spec = entry.job.spec
            [group] = spec.request.groups
            assert not (
                (group.count, group.gpus) == (1, 0)
                and group.cores <= node.resources.cores - ready * cores
                and group.memory_mib <= node.resources.memory_mib - ready * memory_mib
                and (spec.walltime_s or gap_s) < gap_s
            )

    def _restart(self, now):
        old = self.cluster
        jobs = {number: Job(job.record, job.live.values()) for number, job in old.jobs.items()}
        records = [node.record for node in old.nodes.values()]
        cluster = self.cluster = restore(old.policy, old.next_number, records, jobs, (), now)
        cluster.predictor = old.predictor
        for name, node in old.nodes.items():
            inventory = Inventory(
                live=tuple((attempt, "running") for attempt in node.allocs),
                assigned=tuple((a, max(0, each.confirmed)) for a, each in node.allocs.items()),
            )
            known = reconcile.node_connected(
                cluster, name, node.record.hardware, name, "boot", inventory, now
            )
            reconcile.node_reported(cluster, known, inventory, {}, now)
        self.reached["restart"] += 1


def check_seed(seed):
    rng = random.Random(seed)
    policy = Policy(
        max_frozen_s=rng.choice([100, 240, 560, 1000, 3600]),
        cores_per_gpu=rng.choice([None, 2]),
        predict=rng.random() < 0.5,
    )
    simulation = Watched(some_trace(rng), policy, rng)
    frozen_s = Counter()
    for interval in simulation.run(lambda _: None).intervals:
        if not interval.cores:
            frozen_s[interval.job] += interval.end_s - interval.start_s
    longest_s = max(frozen_s.values(), default=0)
    assert longest_s <= policy.max_frozen_s + ROUNDING_S, f"seed {seed}"
    simulation.reached["nearly the bound"] += longest_s > 0.9 * policy.max_frozen_s
    return simulation.reached


def test_no_job_is_frozen_for_longer_than_max_frozen():
    reached = Counter()
    # In seed 1066, a GPU job wants the cores of a borrower that is in its grace period.
    # In seed 796, a start frees headroom for a job that the pass has already tried.
    for seed in [*range(200), 796, 1066]:
        reached.update(check_seed(seed))
    assert len(reached) == 6
    assert min(reached.values()) >= 3, reached


@pytest.mark.parametrize("seed", range(20))
def test_with_no_walltimes_lending_changes_no_start(seed):
    trace = some_trace(random.Random(seed), walltimes_s=[None])
    # The first job shows that GPU jobs have none.
    trace.jobs.insert(0, TraceJob("first", "x", 0, 1, None, request(gpus=1)))
    unwilling = Trace(trace.nodes, [job._replace(freezable=False) for job in trace.jobs])
    policy = Policy(cores_per_gpu=[None, 2][seed % 2])
    with_it, without = (Simulation(t, policy).run(lambda _: None) for t in (trace, unwilling))
    assert sorted(with_it.intervals) == sorted(without.intervals)
