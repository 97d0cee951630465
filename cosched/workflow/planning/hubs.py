"""Starting points that HEFT and MinMin miss.

Both leave a file where it is written, and then its readers crowd there. Moving it pays only if
they all move too, which no local search finds. So try other stores for the files that many tasks
read, and let HEFT place the tasks around them.
"""

from collections.abc import Callable

from cosched.core.errors import BadInputError
from cosched.workflow.planning.heft import place_in_turn, ranking
from cosched.workflow.planning.kernels import Ints
from cosched.workflow.planning.problem import Problem

_STORES_TRIED = 4


def around_hubs(
    problem: Problem, makespan_of: Callable[[Ints], int], tries: int, stopped: Callable[[], bool]
) -> list[Ints]:
    """First with all such files in one store, then with one task's files moved at a time."""
    hubs, order = _hubs(problem), ranking(problem)
    found: dict[tuple[int, ...], tuple[int, Ints]] = {}

    def attempt(stores: tuple[int, ...]) -> None:
        if stores in found or len(found) >= tries or stopped():
            return
        settled = {file: store for hub, store in zip(hubs, stores, strict=True) for file in hub}
        try:
            chromosome = place_in_turn(problem, order, settled)
        except BadInputError:
            return
        found[stores] = makespan_of(chromosome), chromosome

    speeds = (1 / (problem.runtimes_s.sum(axis=0, where=problem.able) + 1)).argsort(kind="stable")
    fastest = list(dict.fromkeys(problem.tables.store_of[speeds[::-1]].tolist()))[:_STORES_TRIED]
    for store in fastest if hubs else ():
        attempt((store,) * len(hubs))
    for number in range(min(len(hubs), tries) if found else 0):
        best = min(found, key=lambda stores: found[stores][0])
        for store in fastest:
            attempt((*best[:number], store, *best[number + 1 :]))
    return [chromosome for _, chromosome in found.values()]


def _hubs(problem: Problem) -> list[list[int]]:
    """Files with several readers, grouped by writer. Those that make most traffic come first."""
    by_writer: dict[int, list[int]] = {}
    for file in range(problem.tasks, problem.genes):
        if len(links := problem.links[file]) > 2:
            by_writer.setdefault(links[0][0], []).append(file)
    size = problem.tables.size.tolist()
    return sorted(
        by_writer.values(), key=lambda hub: -sum(size[f] * len(problem.links[f]) for f in hub)
    )
