"""A soak that passes means something only if its judge can fail."""

from types import SimpleNamespace

import pytest

from cosched.model.request import ChunkGroup
from cosched.model.spec import JobId
from faults.soak import verdict
from faults.soak.workload import STEPS, Order, orders

RUN = "start j/ {0} ada\nend j/ {0}\n"


@pytest.mark.parametrize(
    ("kind", "diary", "right"),
    [
        ("short", RUN.format(1), True),
        ("short", "", False),
        ("short", "start j/ 1 ada\n", False),
        ("short", "start j/ 1 root\nend j/ 1\n", False),
        ("short", RUN.format(1) * 2, False),
        ("short", RUN.format(1) + RUN.format(2), False),
        ("short", RUN.format(1) + "start stranger/ 1 ada\n", False),
        ("short", "start j/ 1 ada\nshared j/ 1 /tmp/mark\nend j/ 1\n", False),
        ("budgeted", "start j/ 1 ada\noverspent j/ 1\nend j/ 1\n", False),
        ("filler", "start j/ 1 ada\n" + RUN.format(2), True),
        ("filler", "start j/ 1 ada\nstart j/ 2 ada\nshared j/ 2 /tmp/mark\nend j/ 2\n", False),
        ("filler", "start j/ 1 ada\n" + RUN.format(1), False),
        ("filler", "start j/ 1 ada\nstart j/ 2 ada\noverlap j/ 2\nend j/ 2\n", False),
        ("filler", "start j/ 1 ada\nstart j/ 2 ada\nend j/ 1\nend j/ 2\n", False),
        ("wide", "start j/ 1 ada\nstep j/ 1 n1\nstep j/ 1 n2\nend j/ 1\n", True),
        ("wide", "start j/ 1 ada\nstep j/ 1 n1\nstep j/ 1 n1\nend j/ 1\n", False),
    ],
)
def test_a_lost_repeated_or_overlapping_run_is_noticed(kind, diary, right):
    owners = {Order("j", kind, ChunkGroup(count=2)): "ada"}
    assert (list(verdict.wrongs_in_diary(diary, owners)) == []) is right


@pytest.mark.parametrize(
    ("steps", "right"),
    [(STEPS, True), (STEPS[:1], False), ([STEPS[0], (1, "bad", "running", 0)], False)],
)
def test_a_lost_step_or_ending_is_noticed(steps, right):
    fields = ("number", "name", "state", "exit_code")
    records = [(None, SimpleNamespace(**dict(zip(fields, step, strict=True)))) for step in steps]
    jobs = [SimpleNamespace(id="1", name="stepping1")]
    assert (list(verdict.wrongs_in_steps(jobs, {JobId(1): records})) == []) is right


@pytest.mark.parametrize(
    ("billed_h", "running_h", "right"), [(2, 0, True), (0, 0, False), (4, 0, False), (2, 1, False)]
)
def test_a_lost_or_repeated_bill_is_noticed(billed_h, running_h, right):
    jobs = [SimpleNamespace(account="lab", cores=2, elapsed_s=3660, frozen_s=60)]
    account = SimpleNamespace(billed_h=billed_h, budget=SimpleNamespace(running_h=running_h))
    assert (list(verdict.wrongs_in_bill(jobs, account)) == []) is right


@pytest.mark.parametrize(
    ("name", "node", "started_at", "copies", "right"),
    [
        ("short1", "n1", 9, 1, True),
        ("short1", "n2", 11, 1, True),
        ("short1", "n1", 11, 1, False),
        ("short1", "n1", 9, 0, False),
        ("reserved1", "n3", 9, 1, True),
        ("reserved1", "n2", 9, 1, False),
    ],
)
def test_a_lost_or_ignored_reservation_is_noticed(name, node, started_at, copies, right):
    jobs = [SimpleNamespace(id="1", name=name, nodes=(node,), started_at=started_at, tasks=None)]
    stored = [SimpleNamespace(name="window", nodes="n1", end=13)] * copies
    assert (list(verdict.wrongs_in_reservations(jobs, {"window": 10}, stored)) == []) is right


def test_a_workload_has_as_many_jobs_as_were_asked_for():
    assert sum(len(order.tasks) for order in orders(1, 1000)) == 1000
