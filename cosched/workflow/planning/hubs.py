"""Starting points that HEFT and MinMin miss.

Both leave a file where it is written, and then its readers crowd there. Moving it pays only if
they all move too, which no local search finds. So try other stores for the *hubs*, the files that
many tasks read, and let HEFT place the tasks around them. Which hub is written first matters too.
"""

from collections.abc import Callable

from cosched.workflow.planning.heft import place_in_turn, ranking
from cosched.workflow.planning.kernels import NEVER, Ints
from cosched.workflow.planning.problem import Problem
from cosched.workflow.planning.storage import repair

_STORES_TRIED, _MOST_ORDERS = 4, 4
# Of the busiest hub's traffic.
_LEAST_TRAFFIC = 0.02
_WHERE_WRITTEN = -1


def around_hubs(
    problem: Problem, makespan_of: Callable[[Ints], int], tries: int, stopped: Callable[[], bool]
) -> list[Ints]:
    if not (hubs := _hubs(problem)):
        return []
    slowness = problem.runtimes_s.sum(axis=0, where=problem.able).argsort(kind="stable")
    fastest = list(dict.fromkeys(problem.tables.store_of[slowness].tolist()))[:_STORES_TRIED]
    choices = [*fastest, _WHERE_WRITTEN]

    def descend(order: list[int], tries: int) -> list[Ints]:
        """First with all hubs in one store, then with one moved at a time."""
        found: dict[tuple[int, ...], tuple[int, Ints]] = {}

        def attempt(stores: tuple[int, ...]) -> None:
            if stores not in found and len(found) < tries and not stopped():
                chosen = zip(hubs.values(), stores, strict=True)
                settled = {file: at for hub, at in chosen for file in hub if at != _WHERE_WRITTEN}
                chromosome = place_in_turn(problem, order, settled)
                repair(problem, chromosome)
                found[stores] = makespan_of(chromosome), chromosome

        for store in choices:
            attempt((store,) * len(hubs))
        for number in range(min(len(hubs), tries) if found else 0):
            best = min(found, key=lambda stores: found[stores][0])
            for store in choices:
                attempt((*best[:number], store, *best[number + 1 :]))
        return [chromosome for makespan, chromosome in found.values() if makespan < NEVER]

    orders = [ranking(problem)]
    if len(hubs) <= min(_MOST_ORDERS, tries // len(choices)):
        others = (_with_first(problem, orders[0], writer) for writer in hubs)
        orders = [list(order) for order in dict.fromkeys(map(tuple, [*orders, *others]))]
    return [chromosome for order in orders for chromosome in descend(order, tries // len(orders))]


def _hubs(problem: Problem) -> dict[int, list[int]]:
    """The files of one writer move as one hub. Those that make most traffic come first."""
    by_writer: dict[int, list[int]] = {}
    for file in range(problem.tasks, problem.genes):
        if len(links := problem.links[file]) > 2:
            by_writer.setdefault(links[0][0], []).append(file)
    size = problem.tables.size.tolist()
    traffic = {
        writer: sum(size[file] * len(problem.links[file]) for file in files)
        for writer, files in by_writer.items()
    }
    least = _LEAST_TRAFFIC * max(traffic.values(), default=0)
    busiest = sorted(traffic, key=lambda writer: -traffic[writer])
    return {writer: by_writer[writer] for writer in busiest if traffic[writer] > least}


def _with_first(problem: Problem, order: list[int], task: int) -> list[int]:
    """The task and its ancestors go ahead of the rest."""
    ahead = {task}
    for other in reversed(order):
        if other in ahead:
            ahead.update(problem.parents[other])
    return sorted(order, key=lambda other: other not in ahead)
