"""The workflow planner's CUDA kernel."""

import pytest

from cosched.workflow.planning.budget import Budget
from cosched.workflow.planning.gpu import CudaEvaluator
from cosched.workflow.planning.planner import Method, make_plan
from support.evaluators import assert_agrees
from support.workflows import random_problem

pytestmark = pytest.mark.gpu


def test_the_kernel_agrees_with_the_reference():
    assert_agrees(CudaEvaluator, range(6), 100)


@pytest.mark.parametrize("annealing", [True, False])
def test_a_seed_gives_the_same_plan_as_on_the_cpu(annealing):
    problem, plans = random_problem(1, "tight", tasks=60), []
    for cuda in (False, True):
        budget = Budget(3600)
        budget.steps = 200_000_000
        method = Method(cuda=cuda, annealing=annealing)
        plans.append(make_plan(problem.workflow, problem.platform, method, budget).plan)
    assert plans[0] == plans[1]
