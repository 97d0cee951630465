"""When a silent node's jobs are written off, and when they must not be."""

import pytest

from cosched.base.errors import DeniedError
from cosched.core.health import dead_nodes
from cosched.core.operations import reconcile
from cosched.core.operations.maintenance import maintain
from cosched.core.reasons import node_faults
from cosched.core.state.effects import Extend, Stop
from cosched.model.attempt import Ending, Inventory
from cosched.model.job import State
from cosched_daemon.agents import late_endings
from support.failing_nodes import GRACE_S, NODE_TIMEOUT_S, pass_time, tell
from support.model import ADA, ADMIN, array, hardware, request

WALLTIME_S = 100
# From a job's start until it may be written off.
BOUND_S = WALLTIME_S + GRACE_S + 3 + NODE_TIMEOUT_S
GIVE_UP_S = dead_nodes.GIVE_UP_AFTER * NODE_TIMEOUT_S
FENCE_S = dead_nodes.FENCE_AFTER * NODE_TIMEOUT_S
ON_A = request(host="a")
BOTH = request(count=2, own_node=True)


@pytest.fixture(autouse=True)
def two_nodes(model):
    for name in "ab":
        model.connect(name, hardware(), inventory=Inventory(obeys_permits=True))
    pass_time(model, 1)


def silence(model, *names):
    for name in names:
        model.cluster.nodes[name].heard_at = model.now
        reconcile.node_disconnected(model.cluster, model.cluster.nodes[name])


def come_back(model, name, *ended):
    inventory = Inventory(ended=ended)
    late_endings.correct(model.cluster, model.store, name, inventory)
    model.connect(name, inventory=inventory)


def settles_after(model, job, seconds, state="lost"):
    pass_time(model, seconds - 2)
    assert (model.state(job), model.task(job).attempts) == ("running", 1)
    pass_time(model, 4)
    assert model.state(job) == state


def test_a_job_is_lost_after_its_walltime_and_grace_and_billed_to_the_last_word(model):
    job = model.submit(ON_A, walltime_s=WALLTIME_S)
    pass_time(model, 40)
    last_word_at = model.now
    silence(model, "a")
    settles_after(model, job, BOUND_S - 40)
    assert model.task(job).ended_at == last_word_at


def test_a_job_that_allows_it_runs_elsewhere_and_its_first_attempt_is_killed_at_once(model):
    job = model.submit(walltime_s=WALLTIME_S, requeue=True)
    first = model.task(job).attempt
    silence(model, "a")
    settles_after(model, job, BOUND_S, "running")
    assert (model.task(job).attempts, model.task(job).shares[0].node) == (2, "b")
    [stop] = model.connect("a", inventory=Inventory(live=((first, "running"),)))
    assert (type(stop), stop.attempt, stop.at_once) == (Stop, first, True)


def test_an_extension_and_the_last_word_outlast_a_restart_and_downtime_is_no_silence(model):
    job = model.submit(ON_A, walltime_s=WALLTIME_S)
    attempt = model.task(job).attempt
    assert tell(model, "a", extensions=((attempt, 7.5, 200),)) == [Extend("a", attempt, 7.5)]
    last_word_at = model.now
    silence(model, "a")
    pass_time(model, 1)
    uptime_s, model.now = model.cluster.uptime_s, model.now + 86_400
    model.use()
    model.cluster.uptime_s = uptime_s
    settles_after(model, job, 199 + NODE_TIMEOUT_S)
    assert model.task(job).ended_at == last_word_at


def test_an_older_agents_job_gets_a_whole_walltime_of_silence(model):
    model.connect("a")
    job = model.submit(ON_A, walltime_s=WALLTIME_S)
    pass_time(model, 90, 10)
    silence(model, "a")
    settles_after(model, job, BOUND_S)


def test_a_job_with_no_walltime_waits_for_an_administrator_and_says_so(model):
    job = model.submit(requeue=True)
    silence(model, "a")
    pass_time(model, 100_000, 10_000)
    assert model.task(job).attempts == 1
    assert "cosched node down a" in next(node_faults.about_running(model.cluster, model.task(job)))
    assert "node down" in node_faults.node_reason(model.cluster, model.cluster.nodes["a"])
    with pytest.raises(DeniedError):
        maintain(model.cluster, "down", ["a"], "", ADA, model.now)
    maintain(model.cluster, "down", ["a"], "no power", ADMIN, model.now)
    model.connect("a")
    node = model.cluster.nodes["a"]
    assert (model.task(job).attempts, node.state) == (2, "drained")
    assert node.record.drain_reason == "set down by root: no power"


def test_a_cancelled_job_with_no_walltime_does_not_wait_for_ever(model):
    job = model.submit(ON_A)
    silence(model, "a")
    model.control("cancel", job)
    settles_after(model, job, GIVE_UP_S, "cancelled")


def test_a_node_that_answers_stops_its_jobs_before_they_run_elsewhere(model):
    job = model.submit(requeue=True)
    maintain(model.cluster, "down", ["a"], "", ADMIN, model.now)
    assert [type(order) for order in model.settle()] == [Stop]
    model.finish(job, cause="stopped", exit_code=143)
    assert (model.task(job).attempts, model.task(job).shares[0].node) == (2, "b")


def test_a_node_that_is_set_down_before_its_silence_shows_is_not_taken_for_off(model):
    timed, untimed = (model.submit(ON_A, walltime_s=s, requeue=True) for s in (WALLTIME_S, None))
    maintain(model.cluster, "down", ["a"], "", ADMIN, model.now)
    silence(model, "a")
    settles_after(model, timed, BOUND_S, "pending")
    pass_time(model, 100_000, 10_000)
    assert model.state(untimed) == "running"
    maintain(model.cluster, "down", ["a"], "", ADMIN, model.now)
    assert model.state(untimed) == "pending"


def test_the_surviving_nodes_of_a_job_are_freed_long_before_its_walltime(model):
    job = model.submit(BOTH, walltime_s=5000, requeue=True)
    silence(model, "a")
    pass_time(model, GIVE_UP_S - 10, 10)
    assert model.task(job).verdict is None
    pass_time(model, 30, 10)
    model.finish(job, on="b", cause="stopped", exit_code=None)
    assert (model.state(job), model.task(job).occupied) == ("running", {"a"})
    pass_time(model, 5000, 1000)
    assert model.state(job) == "pending"


def test_a_requeued_job_that_had_completed_is_not_run_again(model):
    job = model.submit(ON_A, walltime_s=WALLTIME_S, requeue=True)
    attempt = model.task(job).attempt
    silence(model, "a")
    pass_time(model, 200, 50)
    assert model.state(job) == "pending"
    come_back(model, "a", (attempt, Ending("exited", 0)))
    assert (model.state(job), model.task(job).attempts) == ("completed", 1)


@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize(("code", "state"), [(0, State.COMPLETED), (3, State.FAILED)])
def test_a_lost_job_gets_its_true_outcome_when_the_node_returns(model, tasks, code, state):
    job = model.submit(ON_A, walltime_s=WALLTIME_S, array=array(1, tasks, throttle=1))
    attempt = model.task(job, 1).attempt
    silence(model, "a")
    pass_time(model, 200, 50)
    assert model.job(job).record.tally == {State.LOST: 1}
    for _ in range(2):
        come_back(model, "a", (attempt, Ending("exited", code)))
    assert (model.job(job).record.tally, model.task(job, 1).exit_code) == ({state: 1}, code)
    assert bool(model.job(job).succeeded) == (not code)


def test_nothing_is_written_off_or_fenced_while_the_daemon_hears_no_node(model):
    model.connect("c", hardware(), inventory=Inventory(obeys_permits=True))
    jobs = [model.submit(request(host=name), walltime_s=WALLTIME_S) for name in "abc"]
    silence(model, *"abc")
    pass_time(model, 1000, 100)
    model.connect("a")
    pass_time(model, NODE_TIMEOUT_S - 2)
    assert [model.state(job) for job in jobs] == ["running"] * 3
    assert dead_nodes.to_fence(model.cluster) == []


@pytest.mark.parametrize(("silent", "fenced"), [("a", ["a"]), ("b", []), ("ab", [])])
def test_only_a_node_with_jobs_is_fenced_and_only_while_others_are_heard(model, silent, fenced):
    model.submit(ON_A)
    silence(model, *silent)
    pass_time(model, FENCE_S, 10)
    assert dead_nodes.to_fence(model.cluster) == []
    pass_time(model, 10, 10)
    assert [node.record.name for node in dead_nodes.to_fence(model.cluster)] == fenced
