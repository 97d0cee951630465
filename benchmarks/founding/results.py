"""Trials summed up as Markdown tables."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median

from core_sharers import DUTY
from experiment import EXCLUSIVE, FILLERS, JOBS, NARROW, Experiment, Setup, Shares, Trial
from page import processor, table

_MOST_DISTURBANCE = 0.1


@dataclass(frozen=True)
class Results:
    experiment: Experiment
    trials: dict[Setup, list[Trial]]
    shares: list[Shares] = field(default_factory=list)


def as_markdown(results: Results) -> str:
    parts = [_setups(results), _shares(results), "\n".join(_conditions(results))]
    return "\n\n".join(filter(None, parts))


def _setups(results: Results) -> str:
    trials = results.trials

    def middle(figure: Callable[[Trial], float], form: str) -> Callable[[Setup], str]:
        return lambda setup: form.format(median(map(figure, trials[setup])))

    def alone(setup: Setup) -> Setup:
        return EXCLUSIVE if setup.wide else NARROW

    # A ratio compares trials of one repeat.
    def gain(baselines: Callable[[Setup], list[Setup]]) -> Callable[[Setup], str]:
        def cell(setup: Setup) -> str:
            repeats = zip(trials[setup], *(trials[b] for b in baselines(setup)), strict=True)
            return _spread([min(b.all_done_s for b in bs) / t.all_done_s for t, *bs in repeats])

        return lambda setup: "" if setup.exclusive else cell(setup)

    def slowdown(job: int) -> Callable[[Setup], str]:
        def cell(setup: Setup) -> str:
            repeats = zip(trials[setup], trials[alone(setup)], strict=True)
            return _spread([trial.run_s[job] / base.run_s[job] for trial, base in repeats])

        return lambda setup: "" if setup.exclusive else cell(setup)

    cells: list[tuple[str, Callable[[Setup], str]]] = [
        ("", lambda setup: setup.name),
        ("Cores of each CPU job", lambda setup: str(results.experiment.width(setup))),
        ("CPU jobs' time beside the solver", middle(lambda trial: trial.overlap, "{:.0%}")),
    ]
    for job, name in enumerate(JOBS):
        cells += [
            (f"{name}: run time", middle(lambda trial, job=job: trial.run_s[job], "{:.1f} s")),
            ("... slowdown", slowdown(job)),
        ]
    cells += [
        ("All work done after", middle(lambda trial: trial.all_done_s, "{:.1f} s")),
        ("Throughput, over the best exclusive", gain(lambda _: [EXCLUSIVE, NARROW])),
        ("... over exclusive at the same size", gain(lambda setup: [alone(setup)])),
    ]
    return table([[label, *map(cell, trials)] for label, cell in cells])


def _shares(results: Results) -> str:
    def cell(figure: str) -> str:
        return _spread([getattr(shares, figure) for shares in results.shares], ".1%")

    if not results.shares:
        return ""
    return table(
        [
            ["CPU time on one shared core", "Owner", "Filler"],
            [f"The owner is {DUTY:.0%} busy", cell("owner_light"), cell("filler_light")],
            ["The first second of it being fully busy", cell("owner_busy"), cell("filler_busy")],
        ]
    )


def _spread(values: list[float], form: str = ".2f") -> str:
    extremes = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{extremes}"


def _conditions(results: Results) -> Iterator[str]:
    experiment, repeats = results.experiment, len(results.trials[EXCLUSIVE])
    counted = f"Medians of {repeats} repeats, with their range" if repeats > 1 else "One repeat"
    yield f"{counted}. Every job's result was checked."
    kernel = os.uname().release.partition("-")[0]
    yield f"{experiment.cores} real cores ({processor()}), Linux {kernel}."
    most = max(trial.disturbance for trials in results.trials.values() for trial in trials)
    yield f"Other processes, cosched's included, took at most {most:.0%} of the cores in a trial."
    if most > _MOST_DISTURBANCE:
        yield "**The machine was not quiet**, so these figures say little."
    if experiment.gpu:
        yield f"The solver ran a CUDA kernel on {experiment.gpu}."
    else:
        yield "**No GPU was used**, as the node has none: the solver's device time is a sleep."
    if FILLERS not in results.trials:
        yield "**Fillers were not measured**: the node declines them, for want of a cpu cgroup."
    elif missing := repeats - len(results.shares):
        yield f"Left out for one shared core, since the filler was moved: {missing} of the repeats."
