"""Passes try only some jobs, so check after every event that trying them all starts no more."""

import random

import pytest
from msgspec.structs import replace

from cosched.core.scheduling import schedule
from cosched.model.access import Access
from cosched.model.policy import Policy
from cosched.model.reservation import AdvanceReservation
from cosched.simulate.engine import Simulation
from cosched.simulate.trace import Trace, TraceJob
from support.model import hardware, request


def some_trace(rng):
    nodes = {f"n{n}": hardware(cores=8, memory_mib=64, gpus=2 * (n % 2)) for n in range(6)}
    jobs, now = [], 0
    for number in range(120):
        now += rng.expovariate(1 / 15)
        gpus, count = rng.choice([0, 0, 1]), rng.choice([1, 1, 1, 2, 3])
        cores = rng.choice([1, 2, 3, 6])
        if not gpus and rng.random() < 0.3:
            count, cores = rng.choice([4, 9, 20]), 1
        asks = request(count=count, cores=cores, gpus=gpus, memory_mib=rng.choice([1, 4, 12]))
        asks = replace(asks, exclusive=number % 40 == 39)
        walltime_s = rng.choice([60, 300, 1200])
        runtime_s = rng.uniform(1, walltime_s)
        jobs.append(TraceJob(str(number), rng.choice("xyz"), now, runtime_s, walltime_s, asks))
    return Trace(nodes, jobs)


def some_reservations(rng):
    return {
        name: AdvanceReservation(
            name=name,
            start=rng.randrange(1500),
            duration_s=rng.choice([200, 900]),
            nodes=rng.choice(["n0", "n[1-2]", "n[2-5]"]),
            cores=rng.choice([None, 2, 3]),
            access=Access(users=frozenset(["teacher"])),
        )
        for name in "abc"[: rng.randint(0, 3)]
    }


class Checked(Simulation):
    def settle(self, now):
        super().settle(now)
        waiting = set(self.cluster.queue.entries)
        self.cluster.queue.wake()
        super().settle(now)
        assert set(self.cluster.queue.entries) == waiting, now


@pytest.mark.parametrize("work", [schedule.WORK_PER_STAGE, 100])
@pytest.mark.parametrize("seed", [0, 1, 50, 81, 113])
def test_no_job_that_could_start_is_left_waiting(seed, work, monkeypatch):
    """In seed 50 two reservations keep parts of a node, and in 81 a planned start moves up.

    In 113 a job would end just as a planned one starts.
    """
    monkeypatch.setattr(schedule, "WORK_PER_STAGE", work)
    rng = random.Random(seed)
    policy = Policy(cores_per_gpu=rng.choice([None, 2]), reservations=some_reservations(rng))
    assert len(Checked(some_trace(rng), policy).run(lambda _: None).intervals) >= 120
