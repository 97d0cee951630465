"""Passes that run out of work still get to the end of the queue."""

from cosched.core.operations.submit import submit
from cosched.core.scheduling import schedule
from cosched.model.reservation import AdvanceReservation
from cosched.model.spec import JobSpec
from support.model import ADA, hardware, request


def test_many_shapes_with_a_shorter_job_far_back_all_get_their_turn(model, monkeypatch):
    window = AdvanceReservation(name="r", start=5000, duration_s=60, nodes="n2", maintenance=True)
    model.use(reservations={"r": window})
    for name in ("n1", "n2"):
        model.connect(name, hardware())
        model.submit(request(cores=3), walltime_s=1000)
    cluster = model.cluster
    for walltime_s, later_s in (9000, 0), (3000, 10**6):
        for memory_mib in range(1, 100):
            asks = request(cores=2, memory_mib=memory_mib)
            spec = JobSpec(name="job", request=asks, walltime_s=walltime_s)
            submit(cluster, spec, ADA, {}, model.now + later_s)
    monkeypatch.setattr(schedule, "WORK_PER_STAGE", 300)
    for _ in range(200):
        schedule.schedule(cluster, model.now)
    assert not cluster.queue.needs_pass


def test_a_job_starts_although_reviewing_the_top_jobs_takes_all_the_work(model, monkeypatch):
    names = frozenset(f"n{number}" for number in range(8))
    for name in sorted(names):
        model.connect(name, hardware())
    model.submit(request(count=8, cores=3, own_node=True), walltime_s=1000)
    for number, name in enumerate(sorted(names)):
        asks = request(cores=4, allowed_hosts=names - {name})
        model.submit(asks, walltime_s=1000, priority=-2 * (number % 2))
    monkeypatch.setattr(schedule, "WORK_PER_STAGE", 30)
    small = []
    for priority in -3, -1:
        spec = JobSpec(name="small", request=request(), walltime_s=60, priority=priority)
        small.append(submit(model.cluster, spec, ADA, {}, model.now))
        schedule.schedule(model.cluster, model.now)
    for _ in range(50):
        schedule.schedule(model.cluster, model.now)
    assert [job.running for job in small] == [1, 1]
    assert not model.cluster.queue.needs_pass


def test_a_review_is_not_due_again_at_the_same_instant_however_its_time_rounds(model, monkeypatch):
    reviews = []
    monkeypatch.setattr(schedule, "_lending_nodes", lambda _: reviews.append(1) or [])
    instants = (2.0**20 - 60 + tenths / 10 for tenths in range(10))
    now = next(at for at in instants if at + 120 - at > 120)
    for _ in range(3):
        schedule.schedule(model.cluster, now)
    assert len(reviews) == 1
