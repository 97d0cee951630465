"""MinMin: again and again, of the tasks that are ready, place the one that can end first."""

import numpy as np

from cosched.workflow.planning.builder import Builder
from cosched.workflow.planning.kernels import Ints
from cosched.workflow.planning.problem import Problem
from cosched.workflow.planning.storage import pack

_NOT_READY = np.iinfo(np.int64).max


def minmin(problem: Problem) -> Ints:
    builder = Builder(problem)
    unmet = [len(parents) for parents in problem.parents]
    free = np.zeros(problem.machines, np.int64)
    ready_at = np.zeros(problem.tasks, np.int64)
    # For the ready tasks. A step changes one machine, so only one row is worked out again.
    durations = np.zeros((problem.machines, problem.tasks), np.int64)
    ends = np.zeros_like(durations)
    earliest = np.full(problem.tasks, _NOT_READY)
    changed = [task for task in range(problem.tasks) if not unmet[task]]
    for _ in range(problem.tasks):
        for task in changed:
            ready_at[task], durations[:, task] = builder.ready_at(task), builder.durations(task)
            ends[:, task] = np.maximum(free, ready_at[task]) + durations[:, task]
            earliest[task] = ends[:, task].min()
        chosen = int(earliest.argmin())
        machine = int(ends[:, chosen].argmin())
        end = int(earliest[chosen])
        placed = builder.place(chosen, machine, end - int(durations[machine, chosen]), end)
        free[machine], earliest[chosen] = end, _NOT_READY

        stale = np.flatnonzero(ends[machine] == earliest)
        ends[machine] = np.maximum(ready_at, end) + durations[machine]
        earliest[stale] = ends[:, stale].min(axis=0)
        users = (task for file in placed for task, _ in problem.links[file])
        changed = [task for task in users if earliest[task] != _NOT_READY]
        for child in problem.children[chosen]:
            unmet[child] -= 1
            if not unmet[child]:
                changed.append(child)
    return pack(problem, builder.chromosome())
