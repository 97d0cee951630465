"""What a job's GPUs are chosen for, and the choice among predicted ways to run it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta

Objective = Literal["performance", "energy", "balanced"]
OBJECTIVES: tuple[Objective, ...] = get_args(Objective)
MAX_SLOWDOWN = 10
# Times the run on the fastest model at full power.
Slowdown = Annotated[float, Meta(ge=1, le=MAX_SLOWDOWN)]
# For a job that states neither a slowdown nor a deadline.
DEFAULT_SLOWDOWN = 1.2

# The GPU models that can hold a job, each with its lowest and its full limit where one may be set.
Offer = tuple[tuple[str, tuple[int, int] | None], ...]


class Workload(NamedTuple):
    """Runs of one workload are taken to do about the same work."""

    user: str
    name: str
    gpus: int


class Option(NamedTuple):
    """One way to run a job, as predicted."""

    model: str
    # None is full power.
    power_limit_w: int | None
    # Expected, as multiples of those on the fastest model at full power.
    time: float
    energy: float
    # As `time`, but unlikely to be exceeded.
    slowdown: float
    # A runtime that is unlikely to be exceeded. None until the workload has run.
    longest_s: float | None = None
    # How many times as long the limit alone is likely to make it take, at most.
    stretch: float = 1


# A model about which nothing can be said has no option.
Forecast = Callable[[Workload, Offer], Sequence[Option]]


def ranked(
    options: Iterable[Option],
    objective: Objective,
    max_slowdown: float | None,
    *,
    walltime_s: float | None = None,
    deadline_in_s: float | None = None,
) -> list[Option]:
    """Best first. Those that break a bound come last, the fastest first, and at full power.

    A deadline alone is the only bound. Until a runtime is known, it is met by being quick.
    """
    bound = max_slowdown or (DEFAULT_SLOWDOWN if deadline_in_s is None else MAX_SLOWDOWN)
    times_s = [time_s for time_s in (walltime_s, deadline_in_s) if time_s is not None]

    def allowed(option: Option) -> bool:
        if objective == "performance" or option.slowdown > bound:
            return False
        if option.longest_s is None:
            return deadline_in_s is None
        return all(option.longest_s <= time_s for time_s in times_s)

    def cost(option: Option) -> tuple[float, float]:
        cost = option.energy * (option.time if objective == "balanced" else 1)
        # A saving too small to predict is not worth a lower limit.
        return round(cost, 2), -(option.power_limit_w or float("inf"))

    within: list[Option] = []
    rest: list[Option] = []
    for option in options:
        if allowed(option):
            within.append(option)
        elif option.power_limit_w is None:
            rest.append(option)
    return sorted(within, key=cost) + sorted(rest, key=lambda option: option.time)
