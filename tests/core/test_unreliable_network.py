"""The core and the agents' ledgers, wired through a network that drops, repeats and reorders."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from cosched.core import reconcile
from cosched.core.attempt import Ending
from cosched.core.effects import Launch, Stop
from cosched.core.errors import CoschedError
from cosched_agent.ledger import Ledger, Terminate
from support.model import after, array, hardware, request

KINDS = ["after", "afterok", "afterany", "afternotok", "aftercorr"]


class World:
    def __init__(self, model, seed):
        self.model = model
        self.rng = random.Random(seed)
        self.ledgers = {name: Ledger() for name in "abc"}
        self.in_flight = []
        # What really runs: for each (node, attempt), its share and whether it is the head.
        self.processes = {}
        self.told_to_stop = set()
        self.starts = Counter()
        self.jobs = []
        for name in self.ledgers:
            model.connect(name, hardware(cores=4, gpus=2))

    def submit(self):
        rng = self.rng
        asks = request(count=rng.randint(1, 3), cores=rng.randint(1, 4), gpus=rng.randint(0, 1))
        fields = {"requeue": rng.random() < 0.5}
        if rng.random() < 0.3:
            fields["array"] = array(1, 4, rng.choice([None, 2]))
        if self.jobs and rng.random() < 0.4:
            fields["dependencies"] = after(rng.choice(KINDS), rng.choice(self.jobs[-4:]))
        with suppress(CoschedError):
            self.jobs.append(self.model.submit(asks, **fields))

    def meddle(self):
        if self.jobs:
            number = self.rng.choice(self.jobs[-6:])
            task = self.rng.choice([None, 1, 3]) if self.model.job(number).spec.array else None
            with suppress(CoschedError):
                self.model.control(self.rng.choice(["cancel", "hold", "requeue"]), number, task)

    def report(self):
        name = self.rng.choice(list(self.ledgers))
        self.in_flight.append((name, self.ledgers[name].inventory(0)))

    def end_a_process(self):
        able = [
            key for key, (_, head) in self.processes.items() if head or key in self.told_to_stop
        ]
        if able:
            node, attempt = key = self.rng.choice(able)
            del self.processes[key]
            cause = self.rng.choice(["exited"] * 8 + ["lost"])
            ending = Ending(
                "stopped" if key in self.told_to_stop else cause, self.rng.randint(0, 1)
            )
            self.ledgers[node].ended(attempt, ending, 0)
            self.in_flight.append((node, self.ledgers[node].inventory(0)))

    def deliver(self, *, reliably=False):
        self.in_flight += [(order.node, order) for order in self.model.orders]
        self.model.orders.clear()
        if not self.in_flight:
            return
        position = 0 if reliably else self.rng.randrange(len(self.in_flight))
        fate = "once" if reliably else self.rng.choice(["lost", "repeated", "once", "once", "once"])
        node, message = self.in_flight[position]
        if fate != "repeated":
            del self.in_flight[position]
        if fate != "lost":
            self._receive(node, message)

    def _receive(self, node, message):
        ledger, cluster = self.ledgers[node], self.model.cluster
        if isinstance(message, Launch):
            if ledger.launch_ordered(message.attempt):
                self._start(node, message)
        elif isinstance(message, Stop):
            if ledger.stop_ordered(message.attempt, "", 0) == [Terminate(message.attempt, "")]:
                self.told_to_stop.add((node, message.attempt))
        elif hasattr(message, "attempt"):
            ledger.forget_ordered(message.attempt)
        elif cluster.nodes[node].connected:
            reconcile.node_reported(cluster, cluster.nodes[node], message, {}, self.model.now)
            self.model.settle()
        else:
            self.model.connect(node, inventory=message)

    def _start(self, node, launch):
        [share] = [share for share in launch.shares if share.node == node]
        for (other_node, other), (other_share, _) in self.processes.items():
            assert other.task != launch.attempt.task or other == launch.attempt, "attempts overlap"
            assert other_node != node or not set(share.cores) & set(other_share.cores)
        self.starts[node, launch.attempt] += 1
        self.processes[node, launch.attempt] = share, share is launch.shares[0]
        self.ledgers[node].phase_reached(launch.attempt, "running")


@pytest.mark.parametrize("seed", range(60))
def test_every_job_ends_and_no_attempt_starts_twice(model, seed):
    world = World(model, seed)
    steps = [world.submit, world.meddle, world.report, world.end_a_process, world.deliver]
    for step in world.rng.choices([*steps, model.restart], [4, 3, 12, 8, 60, 1], k=900):
        step()
    for _ in range(5000):
        if not model.cluster.jobs:
            break
        for number in list(model.cluster.jobs):
            if model.job(number).record.held_by or model.job(number).held:
                model.control("release", number)
        world.report()
        world.end_a_process()
        while world.in_flight or model.orders:
            world.deliver(reliably=True)
    assert not model.cluster.jobs
    assert not world.processes
    assert set(world.starts.values()) == {1}
    for job in map(model.store.job, world.jobs):
        assert sum(job.record.tally.values()) == job.indices.bit_count()
