"""Running ended jobs again, and repairing the chains that their failure broke."""

import time

import pytest

from cosched.base.errors import CoschedError
from cosched.model.alteration import Alteration
from cosched.model.attempt import Ending, Inventory
from cosched.model.payload import Payload
from cosched.model.spec import JobId
from cosched.protocol import calls, link
from cosched_daemon.rpc import reruns
from cosched_daemon.store.retention import Retention
from support.model import ADMIN, BOB, after, array, request

DAY = 86_400


def requeue(bench, *ids, verb="requeue"):
    return bench.control(verb, ids, ended_too=True)


def failed(bench, **fields):
    bench.finish(job := bench.add(**fields), 3)
    return job


def test_a_failed_job_runs_again_after_a_restart_and_keeps_its_history(bench, caplog):
    job = failed(bench)
    bench.restart()
    bench.connect("n1")
    bench.sent(link.LaunchOrder)
    assert "already ended" in bench.control("requeue", [job])[0]
    with bench.acting_as(BOB):
        assert "belongs to ada" in requeue(bench, job)[0]
    assert not requeue(bench, job)
    [launch] = bench.sent(link.LaunchOrder)
    assert (launch.attempt.number, launch.restarts, b"true" in bytes(launch.payload)) == (
        2,
        1,
        True,
    )
    assert [each.id for each in bench.briefs(ended_too=True)] == ["1"]
    bench.finish(job)
    assert (bench.job(job).state, bench.job(job).exit_code) == ("completed", 0)
    assert [each.exit_code for each in bench.store.task(job).trail.attempts] == [3]
    assert "action=requeue result=ok user=ada uid=1000 via=local job=1" in caplog.text
    assert bench.server._quota._by_uid[1000] == 0


def test_requeueing_a_failed_parent_brings_back_its_whole_chain(bench, caplog):
    first, other = bench.add(), bench.add()
    left, right = (bench.add(dependencies=after("afterok", first.job)) for _ in range(2))
    last = bench.add(dependencies=after("afterok", left.job) + after("afterok", right.job))
    both = bench.add(dependencies=after("afterok", first.job) + after("afterok", other.job))
    unwanted = bench.add(dependencies=after("afterok", first.job))
    bench.control("cancel", [unwanted])
    for job in (first, other):
        bench.finish(job, 1)
    bench.restart()
    bench.connect("n1")
    assert "could never start" in requeue(bench, left)[0]
    assert not requeue(bench, first)
    assert bench.states(left, right, last, both, unwanted) == ["pending"] * 3 + ["cancelled"] * 2
    assert "job=1,3,4,5" in caplog.text
    assert not requeue(bench, other)
    for job in (first, other, left, right, last, both):
        bench.finish(job)
    assert bench.states(last, both, unwanted) == ["completed", "completed", "cancelled"]


def test_a_dependent_that_is_cancelled_after_its_parent_failed_does_not_come_back(bench):
    first = bench.add()
    needs = after("afterok", first.job)
    unwanted, some = bench.add(dependencies=needs), bench.add(dependencies=needs, array=array(1, 2))
    behind = bench.add(dependencies=after("afterok", unwanted.job))
    bench.finish(first, 1)
    tasks = [JobId(some.job, index) for index in (1, 2)]
    assert not bench.control("cancel", [unwanted, tasks[0]])
    bench.restart()
    bench.connect("n1")
    assert not requeue(bench, first)
    assert bench.states(unwanted, behind, *tasks) == ["cancelled"] * 3 + ["pending"]


def test_a_requeue_that_would_close_a_circle_of_dependencies_is_refused(bench):
    first = bench.add(hold=True)
    second = bench.add(dependencies=after("afterany", first.job))
    bench.control("cancel", [second])
    bench.alter(first, Alteration(dependencies=after("afterany", second.job)))
    assert "job 1 already waits for job 2" in requeue(bench, second)[0]
    assert bench.states(second) == ["cancelled"]


def test_a_job_does_not_come_back_with_its_parent_if_that_would_close_a_circle(bench):
    first, held = bench.add(), bench.add(hold=True)
    both = bench.add(dependencies=(*after("afterok", first.job), *after("afterany", held.job)))
    bench.finish(first, 1)
    bench.alter(held, Alteration(dependencies=after("afterany", both.job)))
    [problem] = requeue(bench, first)
    assert "job 3 stays cancelled: job 2 already waits for job 3" in problem
    bench.control("release", [held])
    for job in (first, held):
        bench.finish(job)
    assert bench.states(first, held, both) == ["completed", "completed", "cancelled"]


def test_another_dependency_brings_back_a_cancelled_job_and_those_behind_it(bench):
    first = bench.add()
    second = bench.add(dependencies=after("afterok", first.job), array=array(1, 3))
    third = bench.add(dependencies=after("afterok", second.job))
    bench.finish(first, 1)
    with pytest.raises(CoschedError, match="could never start"):
        bench.alter(second, Alteration(dependencies=after("afterok", first.job)))
    with pytest.raises(CoschedError, match="already ended"):
        bench.alter(first, Alteration(dependencies=()))
    assert bench.states(second, third) == ["cancelled"] * 2
    bench.alter(second, Alteration(dependencies=()))
    assert (bench.job(second).tasks, bench.job(third).state) == ({"running": 3}, "pending")


def test_a_waiting_job_waits_again_for_a_parent_that_is_requeued(bench):
    first, second = bench.add(), bench.add()
    child = bench.add(dependencies=after("afterok", first.job) + after("afterok", second.job))
    bench.finish(first)
    requeue(bench, first)
    bench.finish(second)
    assert bench.states(first, child) == ["running", "pending"]


def test_an_array_runs_again_only_where_it_failed_and_so_does_its_partner(bench, monkeypatch):
    monkeypatch.setattr(reruns, "TASKS_AT_ONCE", 1)
    first = bench.add(array=array(1, 3))
    second = bench.add(array=array(1, 3), dependencies=after("aftercorr", first.job))
    for index, exit_code in ((1, 0), (2, 1), (3, 1)):
        bench.finish(JobId(1, index), exit_code)
    assert not requeue(bench, first)
    assert bench.job(first).tasks == {"running": 2, "completed": 1}
    assert bench.job(second).tasks == {"pending": 2, "running": 1}
    assert not requeue(bench, JobId(1, 1), verb="requeuehold")
    bench.finish(JobId(1, 2))
    assert bench.job(first).tasks == {"held": 1, "running": 1, "completed": 1}
    assert bench.states(JobId(2, 2), JobId(2, 3)) == ["running", "pending"]


@pytest.mark.parametrize("index", [None, 2])
def test_requeuehold_holds_a_job_that_ran(bench, index):
    job = JobId(bench.add(array=index and array(1, 2)).job, index)
    assert not requeue(bench, job, verb="requeuehold")
    bench.finish(job, 143, "stopped")
    assert bench.states(job) == ["held"]
    bench.control("release", [job])
    assert bench.states(job) == ["running"]


def test_a_job_that_ends_and_is_requeued_in_one_turn_counts_once(bench):
    first = bench.add(hold=True)
    child = bench.add(dependencies=after("afterok", first.job))
    bench.post(calls.Control("cancel", (first,)))
    assert not requeue(bench, first)
    assert bench.states(first, child) == ["running", "pending"]
    assert bench.server._quota._by_uid[1000] == 2


def test_a_rerun_dodges_no_rule_and_passes_nobody(start):
    bench = start('[[users]]\nname = "ada"\nper_user = { submitted = 3 }')
    whole = request(cores=8)
    job, cancelled = failed(bench, request=whole), bench.add(hold=True)
    with bench.acting_as(ADMIN):
        bench.control("cancel", [cancelled])
    assert "an administrator cancelled" in requeue(bench, cancelled)[0]
    blocker, waiting, third = (bench.add(request=whole) for _ in range(3))
    assert "this would make 4" in requeue(bench, job)[0]
    bench.control("cancel", [third])
    with bench.acting_as(ADMIN):
        bench.call(calls.ChangeRule("set", "user", "ada", ("barred=see us",)), type(None))
        assert "see us" in requeue(bench, job)[0]
        bench.call(calls.ChangeRule("unset", "user", "ada"), type(None))
    assert not requeue(bench, job)
    bench.finish(blocker)
    assert bench.states(job, waiting) == ["pending", "running"]


def test_a_job_that_was_given_up_unseen_waits_for_its_node(bench):
    job = bench.add()
    attempt = bench.store.task(job).attempt
    bench.hear("n1", link.News(Inventory(ended=((attempt, Ending("lost")),))))
    bench.restart()
    assert "may still be running on n1" in requeue(bench, job)[0]
    bench.connect("n1")
    assert not requeue(bench, job)


def test_scripts_are_deleted_when_their_jobs_can_no_longer_be_requeued(bench):
    retention, now = Retention(bench.store), time.time()
    retention.expire_payloads(DAY, now)
    done, bad, again = bench.add(), failed(bench), failed(bench)
    child = bench.add(dependencies=after("afterok", done.job) + after("afternotok", done.job))
    bench.finish(done)
    requeue(bench, again)

    def kept(later_s):
        retention.expire_payloads(DAY, now + later_s)
        return [job for job in (done, bad, again, child) if bench.store.payload(job.job)]

    assert kept(200) == [done, bad, again, child]
    assert kept(400) == [bad, again, child]
    assert kept(DAY + 100) == [again]
    assert "no longer kept (at most for 1d" in requeue(bench, bad)[0]
    assert not bench.store.payloads.cancelled_dependents(done.job)


def test_a_restart_does_not_make_a_completed_jobs_script_stay_longer(bench):
    done, bad = bench.add(), failed(bench)
    bench.finish(done)
    bench.restart()
    Retention(bench.store).expire_payloads(DAY, time.time() + 400)
    assert [job for job in (done, bad) if bench.store.payload(job.job)] == [bad]


def test_kept_scripts_take_only_a_part_of_a_users_quota(start):
    bench = start('max_queued_size = "1M"')
    jobs = [failed(bench, payload=Payload(script=b"%d" % n * 40_000)) for n in range(9)]
    assert [bool(bench.store.payload(job.job)) for job in jobs] == [True] * 2 + [False] * 7


def test_an_administrators_hold_of_a_task_outlasts_its_owners_cancel(bench):
    task = JobId(bench.add(array=array(1, 2), request=request(cores=8)).job, 2)
    with bench.acting_as(ADMIN):
        bench.control("hold", [task])
    bench.control("cancel", [task])
    assert bench.states(task) == ["cancelled"]
    bench.restart()
    assert not requeue(bench, task)
    assert bench.states(task) == ["held"]
    assert "an administrator holds" in bench.control("release", [task])[0]
