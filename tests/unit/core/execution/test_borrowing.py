"""Who may be frozen, moved or requeued, and what GPU headroom costs when nobody borrows."""

import pytest

from cosched.core.resources.gpu_headroom import DEMAND_WINDOW_S, STRANDED_GPU_S
from cosched.core.scheduling import reclaim
from cosched.core.scheduling.top_jobs import PATIENCE_S
from cosched.core.state.effects import Assign, Effects, Launch, Stop
from cosched.model.hardware import Core, Gpu, Hardware
from cosched.model.policy import QueueRules
from support.model import array, hardware, request

GPU_JOB = request(cores=2, gpus=1)


@pytest.fixture
def node(model):
    """Two of its eight cores are kept for its GPU."""
    model.use(cores_per_gpu=2, queues={"lend": QueueRules(freezable=True)})
    model.connect("n", hardware(cores=8, gpus=1, memory_mib=16_384))


def submit(model, asks=None, **fields):
    """A GPU job is short enough to freeze a borrower."""
    if asks and asks.gpus:
        fields.setdefault("walltime_s", 600)
    number = model.submit(asks, **fields)
    model.obey()
    return number


def states(model, *jobs):
    return [model.state(job) for job in jobs]


def restart(model):
    model.restart()
    model.connect("n")
    for alloc in model.cluster.nodes["n"].allocs.values():
        attempt, number = alloc.task.attempt, 2 * alloc.task.revision - alloc.frozen
        model.report("n", live=((attempt, "running"),), assigned=((attempt, number),))


@pytest.mark.parametrize(
    ("fields", "frozen"),
    [
        ({}, False),
        ({"freezable": True}, True),
        ({"queue": "lend"}, True),
        ({"queue": "lend", "no_freeze": True}, False),
        ({"filler": True}, False),
    ],
)
def test_only_a_job_that_agreed_is_frozen(model, node, fields, frozen):
    job, gpu = submit(model, request(cores=8), **fields), submit(model, GPU_JOB)
    assert states(model, job, gpu) == (["frozen", "running"] if frozen else ["running", "pending"])


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize(
    ("cores", "borrowed", "wanted", "frozen"),
    [(2, 0, 8, False), (6, 0, 3, False), (7, 1, 2, True), (7, 1, 3, False), (8, 2, 2, True)],
)
def test_only_borrowed_cores_are_taken_back(
    model, node, cores, borrowed, wanted, frozen, restarted
):
    job = submit(model, request(cores=cores), freezable=True, walltime_s=86_400)
    if restarted:
        restart(model)
    assert model.task(job).shares[0].borrowed == borrowed
    gpu = submit(model, request(cores=wanted, gpus=1))
    assert states(model, job, gpu) == (["frozen", "running"] if frozen else ["running", "pending"])


def test_a_job_that_borrowed_nothing_is_no_excuse_for_another_to_take_the_headroom(model, node):
    jobs = submit(model, request(cores=4), freezable=True), submit(model, request(cores=3))
    assert states(model, *jobs) == ["running", "pending"]


@pytest.mark.parametrize(("walltime_s", "state"), [(500, "running"), (700, "pending")])
def test_a_second_gpu_job_does_not_put_off_a_return(model, node, walltime_s, state):
    job, half = submit(model, request(cores=8), freezable=True), request(gpus=1, gpu_milli=500)
    gpus = submit(model, half), submit(model, half, walltime_s=walltime_s)
    assert states(model, job, *gpus) == ["frozen", "running", state]


@pytest.mark.parametrize("agreed", ["freezable", "preemptible"])
def test_a_gpu_job_takes_nothing_from_a_higher_priority(model, node, agreed):
    job = submit(model, request(cores=8), **{agreed: True})
    lower = submit(model, GPU_JOB, priority=-1)
    assert (states(model, job, lower), model.task(job).verdict) == (["running", "pending"], None)
    submit(model, GPU_JOB)
    assert model.state(job) == "frozen" or model.task(job).verdict == "pending"


def test_a_lower_priority_does_not_prolong_a_freeze(model, node):
    job = submit(model, request(cores=8), freezable=True)
    first, lower = submit(model, GPU_JOB), submit(model, GPU_JOB, priority=-1)
    model.finish(first)
    assert states(model, job, lower) == ["running", "pending"]


@pytest.mark.parametrize(
    ("fields", "moved"),
    [({}, False), ({"freezable": True, "priority": -1}, True), ({"freezable": True}, False)],
)
def test_only_a_borrower_of_no_higher_priority_is_moved_from_beside_the_gpu(model, fields, moved):
    cores = tuple(Core(cpu, cpu, cpu // 4) for cpu in range(8))
    gpu = Gpu(uuid="g", model="A100", near_cores=(0, 1, 2, 3))
    model.connect("n", Hardware(cores=cores, memory_mib=8192, gpus=(gpu,)))
    far, near = submit(model, request(cores=4)), submit(model, request(cores=4), **fields)
    model.finish(far)
    assert model.state(submit(model, GPU_JOB, priority=-1)) == "running"
    assert model.task(near).shares[0].cores == ((4, 5, 6, 7) if moved else (0, 1, 2, 3))


def frozen_by_an_older_release(model, job):
    """Such a job has no planned return."""
    task = model.task(job)
    if task.frozen_at is None:
        task.frozen_at, task.revision = model.now, 1
    task.resumes_by = None
    model.store.commit(Effects(tasks={task.id: task}), {})
    model._last_seen.clear()
    model._returns[task.attempt, task.revision] = None
    model.restart()
    return task.attempt


def test_a_job_frozen_without_its_consent_by_an_older_release_thaws_first_and_for_good(model, node):
    job = submit(model, request(cores=8))
    attempt = frozen_by_an_older_release(model, job)
    gpu = model.submit(GPU_JOB, walltime_s=600)
    model.connect("n")
    model.report("n", live=((attempt, "running"),), assigned=((attempt, 1),))
    assert Assign("n", attempt, 2, tuple(range(8)), "") in model.orders
    model.obey()
    assert states(model, job, gpu) == ["running", "pending"]


def test_a_job_that_an_older_release_froze_gets_a_return(model, node):
    job, gpu = submit(model, request(cores=8), freezable=True), submit(model, GPU_JOB)
    frozen_by_an_older_release(model, job)
    restart(model)
    assert model.task(job).resumes_by == model.task(gpu).started_at + 600
    assert model.state(submit(model, request(cores=2))) == "pending"
    model.finish(gpu)
    assert model.state(job) == "running"


@pytest.fixture
def filler(model, node):
    """It runs on the kept cores."""
    owner = submit(model, request(cores=6, memory_mib=4000))
    number = submit(model, request(cores=2, memory_mib=4000), filler=True)
    model.measure("n")
    model.obey()
    assert model.task(number).shares[0].filling
    return owner, number


def test_a_filler_loses_its_cores_to_no_lower_priority(model, filler):
    _, number = filler
    lower = submit(model, GPU_JOB, priority=-1)
    assert states(model, number, lower) == ["running", "pending"]
    assert states(model, submit(model, GPU_JOB), number) == ["running", "frozen"]


def test_a_lower_priority_starts_when_the_filler_in_its_way_ends(model, filler):
    lower = submit(model, request(gpus=1, memory_mib=10_000), priority=-1)
    assert (model.state(lower), model.task(filler[1]).verdict) == ("pending", None)
    model.finish(filler[1])
    assert model.state(lower) == "running"


def test_a_filler_that_has_cores_of_its_own_is_frozen_no_more(model, filler):
    owner, number = filler
    model.finish(owner)
    model.obey()
    share = model.task(number).shares[0]
    assert (share.filling, share.borrowed) == (False, 0)
    assert states(model, submit(model, request(cores=8, gpus=1)), number) == ["pending", "running"]


def test_a_filler_is_hurried_only_when_it_is_in_a_jobs_way(model, filler):
    [stop] = [order for order in model.control("requeue", filler[1]) if isinstance(order, Stop)]
    assert not stop.hurry


@pytest.mark.parametrize("verb", ["cancel", "requeue"])
def test_a_frozen_job_is_stopped_with_its_whole_grace(model, node, verb):
    job = submit(model, request(cores=8), freezable=True)
    submit(model, GPU_JOB)
    assert model.state(job) == "frozen"
    [stop] = model.control(verb, job)
    assert (type(stop), stop.hurry) == (Stop, False)


def test_a_preemptible_job_is_not_offered_to_the_guard_to_pause(model, node):
    model.submit(request(cores=8), preemptible=True)
    assert [order.yields for order in model.orders if isinstance(order, Launch)] == [False]


@pytest.mark.parametrize(("cores", "gpus"), [(2, 1), (8, 2), (64, 8)])
def test_with_no_gpu_job_in_sight_no_core_idles(model, cores, gpus):
    model.connect("n", hardware(cores=cores, gpus=gpus, memory_mib=1 << 20))
    assert len(model.running(model.submit(array=array(1, 99)))) == cores


def strand_a_gpu(model, cores, seconds):
    """A GPU job waits behind a CPU job, and then another runs."""
    model.connect("n", hardware(cores=16, gpus=1, memory_mib=1 << 20))
    hog, stranded = model.submit(request(cores=16)), model.submit(request(cores=cores, gpus=1))
    model.wait(seconds)
    model.finish(hog)
    model.finish(stranded)
    model.finish(model.submit(request(cores=cores, gpus=1)))


@pytest.mark.parametrize(("stranded_s", "kept"), [(600, 0), (2 * STRANDED_GPU_S, 4)])
def test_cores_are_kept_only_once_cpu_jobs_have_stranded_gpus(model, stranded_s, kept):
    strand_a_gpu(model, 4, stranded_s)
    assert len(model.running(model.submit(array=array(1, 99)))) == 16 - kept


def test_a_large_gpu_job_does_not_leave_the_node_idle_for_good(model):
    strand_a_gpu(model, 14, 2 * STRANDED_GPU_S)
    backlog = model.submit(array=array(1, 99))
    assert len(model.running(backlog)) == 2
    model.wait(DEMAND_WINDOW_S)
    assert len(model.running(backlog)) == 16


@pytest.mark.parametrize("cores", [3, 4])
def test_a_job_that_needs_the_reserve_starts_at_once(model, cores):
    model.use(cores_per_gpu=2)
    model.connect("n", hardware(cores=4, gpus=1))
    assert model.state(model.submit(request(cores=cores))) == "running"


@pytest.mark.parametrize("walltime_s", [None, 86_400])
def test_a_top_job_takes_the_reserve_once_it_has_waited_long(model, node, walltime_s):
    submit(model, request(cores=2), walltime_s=walltime_s)
    job = submit(model, request(cores=5))
    model.wait(PATIENCE_S - 100)
    assert model.state(job) == "pending"
    model.wait(400)
    assert model.state(job) == "running"


@pytest.mark.parametrize(("neighbour_s", "state"), [(600, "running"), (14_400, "pending")])
def test_a_long_gpu_job_plans_returns_only_where_a_walltime_ends_in_time(
    model, node, monkeypatch, neighbour_s, state
):
    planned, plan = [], reclaim.plan_returns
    monkeypatch.setattr(reclaim, "plan_returns", lambda *a: planned.append(a) or plan(*a))
    submit(model, GPU_JOB)
    model.finish(1)
    submit(model, request(cores=4), walltime_s=neighbour_s)
    borrower = submit(model, request(cores=4), walltime_s=14_400, freezable=True)
    assert model.task(borrower).shares[0].borrowed
    assert model.state(submit(model, GPU_JOB, walltime_s=14_400)) == state
    assert bool(planned) == (state == "running")
