"""Limits, the account tree, budgets and guaranteed GPUs."""

import pytest

from cosched.base.errors import BadInputError
from cosched.core.operations.alter import alter
from cosched.core.operations.restore import adopt
from cosched.core.state.limits.budgets import month_of
from cosched.model.alteration import Alteration
from cosched.model.job import Caller, User
from cosched.model.limits import Limit, Rates
from cosched.model.policy import Account, Policy, Qos, QueueRules, UserRules
from cosched.model.request import Request
from cosched.model.spec import JobId
from support.model import ADA, BOB, array, hardware, request
from support.reasons import why

CAT = Caller(User(1002, "cat"))
HOUR = 3600


@pytest.fixture(autouse=True)
def node(model):
    model.connect("n", hardware(cores=8, gpus=4))


def limits(scope, **most):
    return {"other_limits": tuple(Limit(scope, what, n) for what, n in most.items())}


def carried_by(kind, given):
    return {
        "queue": {"queues": {"default": QueueRules(**given)}},
        "QOS": {"qos": {"q": Qos(**given)}},
        "account": {"accounts": {"a": Account(("ada", "bob"), **given)}},
        "user": {"users": {"ada": UserRules(**given)}},
    }[kind]


def balance(model, name):
    account = model.cluster.policy.accounts[name]
    return model.cluster.ledger.budgets.balance(name, account, month_of(model.now))


def states(model, *jobs):
    return [model.state(job) for job in jobs]


@pytest.mark.parametrize("kind", ["queue", "QOS", "account", "user"])
@pytest.mark.parametrize(
    "most", [{"cores": 2}, {"gpus": 2}, {"nodes": 2}, {"memory_mib": 200}, {"jobs": 2}]
)
def test_every_carrier_holds_every_limit_and_blocks_nobody(model, kind, most):
    model.use(**carried_by(kind, limits("per_user", **most)))
    fields = {"asks": request(gpus=1, memory_mib=100), "qos": "q" if kind == "QOS" else None}
    job = model.submit(array=array(1, 5), **fields)
    assert model.running(job) == [1, 2]
    assert f"{kind} " in why(model, job)
    assert "at a time" in why(model, job)
    assert model.state(model.submit(caller=BOB, **fields)) == "running"
    model.finish(job, 1)
    model.use(**carried_by(kind, limits("per_user", **most)))
    assert model.running(job) == [2, 3]


@pytest.mark.parametrize(
    ("most", "asks", "words"),
    [
        ({"cores": 2}, request(cores=3), "asks for 3 cores, and account a allows a job 2 cores"),
        ({"gpus": 0}, request(gpus=1, gpu_milli=500), "asks for 0.5 GPU"),
        ({"nodes": 1}, request(count=9), "asks for 2 nodes"),
        ({"memory_mib": 1024}, Request(groups=request().groups, exclusive=True), "exclusive"),
        ({"memory_per_core_mib": 100}, request(cores=2, memory_mib=201), "of memory a core"),
    ],
)
def test_a_job_that_could_never_meet_a_limit_is_refused(model, most, asks, words):
    model.connect("m", hardware(cores=8))
    model.use(**carried_by("account", limits("per_job", **most)))
    with pytest.raises(BadInputError, match=words):
        model.submit(asks)


def test_defaults_stay_within_the_limits(model):
    model.use(users={"ada": UserRules(max_walltime_s=60, **limits("per_job", memory_mib=300))})
    gpu = request(gpus=1, memory_mib=None, default_memory=True, default_cores=True)
    for asks in (request(cores=2, memory_mib=None), gpu):
        spec = model.job(model.submit(asks)).spec
        assert (spec.walltime_s, spec.request.memory_mib) == (60, 300)


def test_submitted_counts_tasks_and_alter_cannot_dodge_it(model):
    model.use(queues={"few": QueueRules(**limits("per_user", submitted=3))})
    with pytest.raises(BadInputError, match="would make 4, since each task"):
        model.submit(queue="few", array=array(1, 4))
    job = model.submit(queue="few", array=array(1, 3))
    other = model.job(model.submit(hold=True))
    move = other, JobId(other.number), Alteration(queue="few"), ADA, {}, model.now
    with pytest.raises(BadInputError, match="3 jobs waiting or running"):
        alter(model.cluster, *move)
    model.finish(job, 1)
    alter(model.cluster, *move)
    assert other.spec.queue == "few"


def test_the_filler_queue_counts_with_the_default_queue(model):
    model.use(queues={"default": QueueRules(max_cores=3), "filler": QueueRules(filler=True)})
    model.submit()
    assert model.running(model.submit(queue="filler", array=array(1, 6))) == [1, 2]


def test_an_exclusive_job_gets_only_a_node_that_is_within_its_limit(model):
    model.connect("small", hardware(cores=2))
    blocker = model.submit(request(host="small"), BOB)
    model.use(users={"ada": UserRules(max_cores=4)})
    job = model.submit(Request(groups=request().groups, exclusive=True))
    assert "would exceed a limit: user ada is allowed 4 cores" in why(model, job)
    model.finish(passer := model.submit(request(cores=8), BOB))
    assert states(model, job, passer) == ["pending", "completed"]
    model.finish(blocker)
    assert model.task(job).shares[0].node == "small"


def test_a_job_is_not_spread_over_more_nodes_than_its_limit(model):
    model.connect("m", hardware(cores=8))
    halves = [model.submit(request(cores=4, host=name), BOB) for name in "nm"]
    model.use(users={"ada": UserRules(**limits("per_job", nodes=1))})
    job = model.submit(request(count=6))
    assert model.state(job) == "pending"
    model.finish(halves[0])
    assert [share.node for share in model.task(job).shares] == ["n"]


TREE = {
    "science": Account(max_gpus=3),
    "physics": Account(("ada",), parent="science"),
    "biology": Account(groups=("bio",), parent="science"),
}


def test_an_accounts_cap_covers_those_below_it(model):
    model.use(accounts=TREE)
    model.cluster.groups.known["bob"] = frozenset({"bio"})
    first = model.submit(request(gpus=2))
    second = model.submit(request(gpus=2), BOB)
    assert model.job(second).spec.account == "biology"
    assert "account science allows 3 GPUs at a time, with 2 GPUs running" in why(model, second)
    model.finish(first)
    assert model.state(second) == "running"


def test_an_account_is_known_and_the_users_own(model):
    model.use(accounts=TREE, require_account=True)
    for caller, account, words in (
        (ADA, "physcis", "no account 'physcis'; yours: physics; did you mean physics"),
        (ADA, "science", "not in account 'science'"),
        (CAT, "made-up", "no account 'made-up'"),
        (CAT, None, "requires an account"),
    ):
        with pytest.raises(BadInputError, match=words):
            model.submit(caller=caller, account=account)


def test_a_barred_users_jobs_wait_at_once_and_new_ones_are_refused(model):
    running, waiting = model.submit(request(cores=8)), model.submit()
    assert adopt(model.cluster, Policy(users={"ada": UserRules(barred="unpaid")}), model.now)
    with pytest.raises(BadInputError, match="ada is barred from running jobs: unpaid"):
        model.submit()
    model.finish(running)
    assert "unpaid" in why(model, waiting)
    assert adopt(model.cluster, Policy(), model.now)
    model.settle()
    assert model.state(waiting) == "running"


def test_a_budget_counts_what_running_jobs_may_use_and_survives_a_restart(model):
    accounts = {"top": Account(budget_h=10), "a": Account(("ada",), parent="top")}
    model.use(accounts=accounts)
    with pytest.raises(BadInputError, match="need a walltime"):
        model.submit()
    first, second = (model.submit(request(cores=2), walltime_s=3 * HOUR) for _ in range(2))
    assert "may cost 6 billed hours, and the budget of account top has 4" in why(model, second)
    model.use(accounts=accounts)
    assert balance(model, "top") == (0, 6, None)
    model.now = model.task(first).started_at + HOUR
    model.finish(first)
    assert model.state(second) == "running"
    model.use(accounts=accounts)
    assert balance(model, "top") == balance(model, "a") == (2, 6, None)


def test_a_budget_is_renewed_and_a_job_is_paid_from_the_period_it_began_in(model):
    model.use(accounts={"a": Account(("ada",), budget_h=100, budget_period="month")})
    model.now = 30 * 86_400
    job = model.submit(array=array(1, 2), walltime_s=60 * HOUR)
    assert (model.running(job), "is renewed at" in why(model, job)) == ([1], True)
    model.wait(86_400)
    assert model.running(job) == [1, 2]
    model.finish(job, 1)
    assert balance(model, "a") == (0, 60, 59 * 86_400)


def test_rates_go_by_queue_and_gpu_model(model):
    dear = Rates(core=2, memory_gib=0.5, gpu_models=(("h100", 50), ("a100", 20)))
    model.use(accounts={"a": Account(("ada",))}, queues={"dear": QueueRules(rates=dear)})
    job = model.submit(request(cores=2, gpus=1, gpu_milli=500, memory_mib=2048), queue="dear")
    model.now = model.task(job).started_at + 2 * HOUR
    model.finish(job)
    assert balance(model, "a").billed_h == pytest.approx(2 * (4 + 10 + 1))


@pytest.mark.parametrize(("cause", "hours"), [("exited", 2 * 16), ("node_fault", 0)])
def test_a_job_on_two_nodes_is_billed_to_its_end_unless_it_never_ran(model, cause, hours):
    model.connect("m", hardware(cores=8))
    model.use(accounts={"a": Account(("ada",))})
    job = model.submit(request(count=2, cores=8), walltime_s=5 * HOUR)
    first, second = (share.node for share in model.task(job).shares)
    began = model.task(job).started_at
    model.now = began + HOUR
    model.finish(job, on=first, cause=cause)
    model.now = began + 2 * HOUR
    model.finish(job, on=second)
    assert balance(model, "a").billed_h == pytest.approx(hours)


def test_only_preemptible_jobs_borrow_a_guarantee_and_its_owner_gets_it_back_at_once(model):
    model.use(accounts={"lab": Account(("ada",), guaranteed_gpus=3)})
    with pytest.raises(BadInputError, match="--preemptible"):
        model.submit(request(gpus=2), BOB)
    firm = model.submit(request(gpus=1), BOB, array=array(1, 2))
    assert (model.running(firm), "guaranteed to other" in why(model, firm)) == ([1], True)
    borrower = model.submit(request(gpus=1), CAT, array=array(1, 9), preemptible=True)
    assert model.running(borrower) == [1, 2, 3]
    model.wait(30 * 86_400)
    owner = model.submit(request(gpus=1), array=array(1, 5))
    for _ in range(3):
        tasks = model.job(borrower).live.values()
        [victim] = [task.id.task for task in tasks if task.verdict]
        model.finish(borrower, victim, cause="stopped")
    assert [model.running(job) for job in (owner, borrower, firm)] == [[1, 2, 3], [], [1]]


def test_an_account_beyond_its_guarantee_preempts_nobody(model):
    accounts = {name: Account((name,), guaranteed_gpus=2) for name in ("ada", "bob")}
    model.use(accounts=accounts)
    theirs = model.submit(request(gpus=2), BOB, preemptible=True)
    ours = model.submit(request(gpus=1), array=array(1, 4), preemptible=True)
    assert (model.running(ours), model.task(theirs).verdict) == ([1, 2], None)


def test_a_parents_guarantee_is_shared_by_those_below_it(model):
    model.use(
        accounts={
            "science": Account(guaranteed_gpus=4),
            "physics": Account(("ada",), parent="science", guaranteed_gpus=1),
            "biology": Account(("bob",), parent="science"),
        }
    )
    assert model.running(model.submit(request(gpus=1), BOB, array=array(1, 4))) == [1, 2, 3]
    assert model.state(model.submit(request(gpus=1))) == "running"


def test_a_top_job_gives_up_its_planned_start_once_a_later_start_puts_it_at_a_limit(model):
    model.use(users={"ada": UserRules(**limits("total", jobs=1))})
    [free] = model.cluster.free.node_resources.values()
    model.submit(request(cores=free.cores - 2), BOB, walltime_s=1000)
    top = model.submit(request(cores=free.cores), walltime_s=1000)
    long = model.submit(request(), BOB, walltime_s=5000, priority=-1)
    assert states(model, top, long) == ["pending", "pending"]
    short = model.submit(request(), walltime_s=100, priority=-1)
    model.settle()
    assert states(model, top, long, short) == ["pending", "running", "running"]
