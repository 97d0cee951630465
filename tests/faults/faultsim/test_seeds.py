"""The first few hundred seeds. `make test-faults` runs 10,000."""

import os
import subprocess
import sys
from collections import Counter
from unittest.mock import patch

import pytest

from faults.faultsim.faults import BLOWS, ODDS
from faults.faultsim.head import AFTER_COMMIT, BEFORE_COMMIT, WHILE_SENDING
from faults.faultsim.world import simulation
from support.paths import TESTS

STATES = (
    "adjustment",
    "adoption",
    "attempt given up",
    "cancel done",
    "fence",
    "fence fails",
    "filler evicted",
    "filler gets cores of its own",
    "freeze",
    "freeze with no fault to excuse it",
    "halted job goes on",
    "heartbeat",
    "job ends lost",
    "job ends out_of_memory",
    "job ends timeout",
    "permit asked for",
    "permit runs out",
    "preemption",
    "rare heartbeats",
    "requeue done",
    "rerun",
    "roster",
    "start of a GPU filler",
    "start of a dependent job",
    "start of a multi-node job",
    "start of an array's task",
    "start under a budget",
    "start with a license",
    "stranger refused",
    "submit retried though stored",
    "suspension",
    "sweep kills remains",
    "thaw",
)
ONCE_FAILED = {
    1035: "a job becomes top job after a filler's review",
    2194: "a wait for a license, beside an unwilling holder",
    2730: "an order for a supervisor whose agent died before the plan",
    3634: "another wait for a license",
    3642: "a node is set down just after it hangs",
    4712: "another top job after a filler's review",
    16700: "a node's hellos are dropped until a permit has run out",
    20226: "one task's walltime is shortened under a budget",
    30978: "an agent dies just as its node is set down",
    33334: "a requeue would close a circle of dependencies",
    42385: "a node returns with a success after the job has restarted",
    60187: "the same, but the launch of that restart was lost",
    68091: "a job is cancelled after its dependency has failed",
    87124: "a job in a borrower's way ignores SIGTERM on two nodes",
}


def test_the_guarantees_hold_under_every_kind_of_fault():
    reached = Counter()
    with simulation() as run:
        for seed in range(300):
            world = run(seed)
            assert not world.violation, world.report()
            reached += world.timeline.reached
    assert [what for what in (*ODDS, *BLOWS, *STATES) if not reached[what]] == []


@pytest.mark.parametrize("seed", ONCE_FAILED, ids=ONCE_FAILED.values())
def test_a_seed_that_once_failed_passes(seed):
    with simulation() as run:
        world = run(seed)
    assert not world.violation, world.report()


@pytest.mark.parametrize("fault", [BEFORE_COMMIT, AFTER_COMMIT, WHILE_SENDING])
def test_the_daemon_is_killed_at_each_commit_of_a_run_in_turn(fault):
    with simulation() as run:
        commits, seed = min((run(seed).head.commits, seed) for seed in range(4))
        assert commits > 5
        for commit in range(1, commits + 1):
            world = run(seed, {commit: fault})
            assert not world.violation, world.report()
            assert world.timeline.reached[fault]


def test_a_late_hello_from_before_a_reboot_ends_no_job():
    def script(world):
        timeline, node = world.timeline, world.nodes[0]
        held_back = []
        with patch.object(node.cable, "carry", lambda *carried: held_back.append(carried)):
            node.service._say_hello()
        node.reboot(0.1)
        timeline.run_for(10)
        while not node.processes:
            world.users.submit()
            timeline.run_for(0.1)
        node.crash(1)
        timeline.run_for(0.02)
        assert node.processes
        node.cable.carry(*held_back[0])

    with simulation() as run:
        world = run(0, script=script)
    assert not world.violation, world.report()
    assert not world.timeline.reached["job ends lost"]


def test_a_seed_gives_the_same_run_whatever_the_hash_seed():
    def digest(hash_seed):
        variables = {"PYTHONPATH": str(TESTS), "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-m", "faults.faultsim", "--seeds", "15"]
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
        *same, _cpu_time = output.splitlines()
        assert same[-1].startswith("digest of every message")
        return same

    assert digest("1") == digest("2")


def test_a_run_does_not_depend_on_those_before_it():
    with simulation() as run:
        first, other, again = (run(seed).timeline.digest for seed in (5, 6, 5))
    assert first == again != other


def test_a_run_leaves_no_descriptor_open():
    with simulation() as run:
        before = len(os.listdir("/proc/self/fd"))
        assert run(2730).timeline.reached["daemon killed between turns"]
        assert len(os.listdir("/proc/self/fd")) <= before
