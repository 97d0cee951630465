"""Licences, advance reservations and maintenance windows, on the pure core."""

import random
import time
from collections import Counter
from datetime import datetime
from itertools import islice

import pytest

from cosched.base.errors import BadInputError
from cosched.core.scheduling.forecast import Forecast
from cosched.model.access import Access
from cosched.model.job import State
from cosched.model.request import Request
from cosched.model.reservation import AdvanceReservation
from support.model import BOB, hardware, request
from support.reasons import blocked_by, why

RUNNING, PENDING = State.RUNNING, State.PENDING
DAY_S = 86_400


def site(model, *reservations, nodes=2, gpus=0, **policy):
    named = {each["name"]: AdvanceReservation(**each) for each in reservations}
    model.use(reservations=named, **policy)
    for number in range(1, nodes + 1):
        model.connect(f"n{number}", hardware(cores=4, gpus=gpus))


def window(name="r", start=1000, duration_s=1000, nodes="n1", **more):
    return {"name": name, "start": start, "duration_s": duration_s, "nodes": nodes} | more


def matlab(count):
    return (("matlab", count),)


def states(model, *jobs):
    return [model.state(job) for job in jobs]


def planned(model, job):
    return Forecast(model.cluster, model.now).reservation(model.job(job)).start


def test_a_license_is_held_until_the_last_node_reports_and_across_a_restart(model):
    site(model, licenses={"matlab": 2})
    wide = model.submit(request(count=2, own_node=True), licenses=matlab(2))
    second = model.submit(licenses=matlab(1))
    assert "0 of the cluster's 2 are free (held by 1)" in why(model, second)
    model.use(licenses={"matlab": 2})
    model.finish(wide, on="n1")
    assert model.state(second) is PENDING
    model.finish(wide, on="n2")
    assert model.state(second) is RUNNING


def test_later_jobs_do_not_take_the_licenses_that_a_top_job_waits_for(model):
    site(model, licenses={"matlab": 2})
    first = model.submit(licenses=matlab(1), walltime_s=1000)
    both = model.submit(licenses=matlab(2), walltime_s=1000)
    long = model.submit(licenses=matlab(1), walltime_s=5000)
    plain = model.submit(walltime_s=5000)
    assert blocked_by(model, long).text == f"behind job {both}"
    short = model.submit(licenses=matlab(1), walltime_s=100)
    assert states(model, both, long, plain, short) == [PENDING, PENDING, RUNNING, RUNNING]
    assert planned(model, both) == model.task(first).started_at + 1000
    model.finish(short)
    model.finish(first)
    assert states(model, both, long) == [RUNNING, PENDING]


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"licenses": (("matlb", 1),)}, r"no license 'matlb' \(there are: matlab, did you mean"),
        ({"licenses": matlab(3)}, "the cluster has matlab:2"),
        ({"reservation": "x"}, r"no reservation 'x' \(there are: r\)"),
        ({"reservation": "old"}, "reservation old ended"),
        ({"reservation": "r", "caller": BOB}, "only for user ada"),
        ({"reservation": "r", "walltime_s": 1001}, "would outlast"),
        ({"reservation": "r", "asks": request(count=5)}, "does not fit reservation r"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, asked, said):
    mine = window(access=Access(users=frozenset({"ada"})))
    site(model, mine, window("old", 0, 1), licenses={"matlab": 2})
    with pytest.raises(BadInputError, match=said):
        model.submit(**asked)


def test_maintenance_keeps_out_only_the_jobs_that_would_overlap_it(model):
    site(model, window(nodes="all", maintenance=True))
    long, endless = model.submit(walltime_s=2000), model.submit()
    short = model.submit(walltime_s=900)
    assert states(model, long, endless, short) == [PENDING, PENDING, RUNNING]
    assert planned(model, long) == 2000
    assert "when maintenance window r begins" in why(model, long)
    assert f"alter {long} --time" in why(model, long)
    assert "it has no walltime" in why(model, endless)
    model.wait(1000)
    assert states(model, long, endless) == [PENDING, PENDING]
    model.wait(1000)
    assert states(model, long, endless) == [RUNNING, RUNNING]


def test_a_job_that_waits_for_the_window_does_not_leave_the_next_one_unprotected(model):
    site(model, window(start=10_000, nodes="all", maintenance=True), nodes=1)
    model.submit(request(cores=2), walltime_s=1000)
    model.submit(walltime_s=20_000)
    wide = model.submit(request(cores=4), walltime_s=1000)
    late = model.submit(walltime_s=5000)
    assert blocked_by(model, late).text == f"behind job {wide}"


def test_a_wide_job_is_planned_for_when_the_reserved_node_opens(model):
    site(model, window())
    wide = model.submit(request(cores=4, count=2), walltime_s=2000)
    assert blocked_by(model, wide).text == "reservation r"
    delays, in_time = model.submit(walltime_s=3000), model.submit(walltime_s=1500)
    assert states(model, wide, delays, in_time) == [PENDING, PENDING, RUNNING]
    assert model.task(in_time).shares[0].node == "n2"
    assert planned(model, wide) == 2000


def test_its_jobs_run_only_inside_a_reservation(model):
    site(model, window(), walltime_s=5000)
    timed = model.submit(request(cores=3), reservation="r", walltime_s=500)
    endless = model.submit(reservation="r")
    second = model.submit(request(cores=3), reservation="r", walltime_s=500)
    assert states(model, timed, endless) == [PENDING, PENDING]
    assert planned(model, timed) == 1000
    model.wait(1000)
    assert states(model, timed, endless, second) == [RUNNING, RUNNING, PENDING]
    assert blocked_by(model, second).text == "waiting in reservation r"
    model.wait(600)
    model.finish(timed)
    assert "that reservation r has left" in why(model, second)
    model.wait(400)
    assert model.task(endless).verdict is State.TIMEOUT
    assert blocked_by(model, second).text == "reservation ended"


def test_amounts_are_kept_from_others_and_bound_their_own_jobs(model):
    kept = window(start=0, duration_s=9000, gpus=1, licenses=matlab(1))
    site(model, kept, nodes=1, gpus=2, licenses={"matlab": 2})
    outside = [model.submit(request(gpus=1), walltime_s=100) for _ in range(2)]
    assert states(model, *outside) == [RUNNING, PENDING]
    inside = [model.submit(request(gpus=1), walltime_s=100, reservation="r") for _ in range(2)]
    assert states(model, *inside) == [RUNNING, PENDING]
    model.finish(outside[0])
    assert states(model, outside[1], inside[1]) == [RUNNING, PENDING]
    both = model.submit(licenses=matlab(2), walltime_s=100)
    assert "reservation r keeps the others" in why(model, both)


def test_a_job_that_a_repeating_window_would_always_stop_is_refused(model):
    site(model, window(repeat="daily"))
    assert model.task(model.submit()).shares[0].node == "n2"
    with pytest.raises(BadInputError, match="no walltime would always run into reservation r"):
        model.submit(request(count=8))
    model.submit(request(count=8), walltime_s=DAY_S - 1000)


@pytest.mark.parametrize(("start", "state"), [(1000, RUNNING), (9000, State.FROZEN)])
def test_a_freeze_does_not_push_a_borrower_into_a_window(model, start, state):
    site(model, window(start=start), nodes=1, gpus=1, ready="all", cores_per_gpu=2)
    borrower = model.submit(request(cores=4), walltime_s=800, freezable=True)
    model.obey()
    model.submit(request(cores=2, gpus=1), walltime_s=500)
    assert model.state(borrower) is state


def test_a_filler_is_requeued_when_a_window_opens(model):
    site(model, window(), nodes=1)
    host = model.task(model.submit(request(cores=4), walltime_s=900))
    model.obey()
    model.measure("n1", idle_cores=((host.attempt, host.shares[0].cores),))
    too_long, filler = (model.submit(walltime_s=each, filler=True) for each in (2000, 500))
    assert states(model, too_long, filler) == [PENDING, RUNNING]
    model.wait(1000)
    assert model.task(filler).verdict is PENDING


def test_a_node_takes_no_job_that_outlasts_it(model):
    site(model)
    model.cluster.timeline.windows.set_node_ends({"n1": 1000, "n2": 3000}, model.policy)
    too_long = model.submit(walltime_s=4000, requeue=True)
    assert blocked_by(model, too_long).text == "walltime exceeds the time left"
    assert model.task(model.submit(walltime_s=2000)).shares[0].node == "n2"


@pytest.mark.parametrize("seed", range(4))
def test_no_job_overlaps_a_window_and_no_license_is_promised_twice(model, seed):
    rng = random.Random(seed)
    whole, part = window(start=900, duration_s=700), window("p", 400, 1500, "n[2-3]", cores=2)
    closed = window("m", 2500, 300, "all", maintenance=True)
    site(model, whole, part, closed, nodes=3, licenses={"matlab": 3})
    waiting = []
    while model.now < 3000 or any(job in model.cluster.jobs for job in waiting):
        assert model.now < 30_000
        inside = rng.choice([None, None, None, "r", "p"]) if model.now < 1000 else None
        if model.now < 3000:
            asks = request(count=rng.randint(1, 4 if inside else 9))
            licenses = matlab(rng.randint(1, 3)) if rng.random() < 0.4 else ()
            walltime_s = rng.choice([100, 200, 500])
            job = model.submit(asks, walltime_s=walltime_s, licenses=licenses, reservation=inside)
            waiting += [] if inside else [job]
        held, in_part = 0, Counter()
        for job in [job for job in model.cluster.jobs.values() if job.running]:
            [task] = job.live.values()
            start, end = task.started_at, task.started_at + job.spec.walltime_s
            nodes, name = {share.node for share in task.shares}, job.spec.reservation
            assert end <= 2500 or start >= 2800
            if name == "r":
                assert (nodes, start >= 900, end <= 1600) == ({"n1"}, True, True)
            else:
                assert "n1" not in nodes or end <= 900 or start >= 1600
            if end <= model.now:
                model.finish(job.number)
        for job in [job for job in model.cluster.jobs.values() if job.running]:
            [task] = job.live.values()
            held += sum(count for _, count in job.spec.licenses)
            if task.started_at < 1900 and task.started_at + job.spec.walltime_s > model.now >= 400:
                for share in task.shares if model.now < 1900 else ():
                    in_part[share.node, job.spec.reservation] += len(share.cores)
        assert held <= 3
        assert all(cores <= 2 for (node, _), cores in in_part.items() if node != "n1")
        model.wait(rng.randint(50, 200))


@pytest.fixture
def berlin(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("repeat", "first", "days"),
    [
        ("daily", "03-29", ["03-29", "03-30", "03-31", "04-01"]),
        ("weekdays", "03-29", ["03-29", "04-01", "04-02", "04-03"]),
        ("weekly", "10-20", ["10-20", "10-27", "11-03", "11-10"]),
        ("monthly", "01-31", ["01-31", "02-28", "03-31", "04-30"]),
        ("first tuesday", "01-02", ["02-05", "03-05", "04-02", "05-07"]),
        ("last friday", "01-01", ["01-25", "02-22", "03-29", "04-26"]),
    ],
)
def test_a_repeat_keeps_its_time_of_day_when_the_clocks_change(berlin, repeat, first, days):
    start = datetime.fromisoformat(f"2030-{first}T08:00").timestamp()
    spans = islice(AdvanceReservation(**window(start=start, repeat=repeat)).spans(0), 4)
    starts = [f"{datetime.fromtimestamp(start):%m-%d %R}" for start, _ in spans]
    assert starts == [f"{day} 08:00" for day in days]


def test_an_exclusive_job_stays_off_a_node_that_is_partly_planned_for_a_top_job(model):
    site(model)
    model.submit(request(cores=2), walltime_s=300)
    top = model.submit(request(count=2, cores=3, own_node=True), walltime_s=300)
    whole = Request(groups=request().groups, exclusive=True)
    long, short = (model.submit(whole, walltime_s=s, priority=-1) for s in (36_000, 60))
    assert states(model, top, long, short) == [PENDING, PENDING, RUNNING]


def test_no_job_is_in_the_way_of_one_that_waits_for_maintenance(model):
    site(model, window(maintenance=True), nodes=1)
    model.submit(request(cores=4), walltime_s=300)
    assert "In its way" not in why(model, model.submit(walltime_s=5000))


def test_only_its_holders_are_in_the_way_of_a_job_that_waits_for_a_license(model):
    site(model, licenses={"matlab": 1}, nodes=1)
    model.submit(walltime_s=100)
    holder = model.submit(licenses=matlab(1), walltime_s=300)
    waiting = model.submit(licenses=matlab(1), walltime_s=300)
    assert f"In its way: 1 job ({holder})" in why(model, waiting)
