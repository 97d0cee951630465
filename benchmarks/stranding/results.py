"""Trials summed up as a Markdown table."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import on_cosched
import scene
from page import processor, table
from scene import Figures


@dataclass(frozen=True)
class Results:
    trials: dict[str, list[Figures]]
    # The one-minute load average after each trial.
    loads: list[float]
    slurm_version: str

    def values(self, setup: str, figure: str) -> list[float]:
        return [getattr(figures, figure) for figures in self.trials[setup]]

    def median(self, setup: str, figure: str) -> float:
        return median(self.values(setup, figure))


def as_markdown(results: Results) -> str:
    def ratio(figure: str) -> Callable[[str], str]:
        ours = results.median(on_cosched.SETUP, figure)
        return lambda setup: f"{results.median(setup, figure) / ours:.2f}"

    def middle(figure: str, form: str) -> Callable[[str], str]:
        return lambda setup: form.format(results.median(setup, figure))

    def total(figure: str) -> Callable[[str], str]:
        return lambda setup: f"{sum(results.values(setup, figure)):g}"

    def wait_range(setup: str) -> str:
        waits_s = results.values(setup, "gpu_wait_s")
        return f"{min(waits_s):.2f} to {max(waits_s):.2f} s"

    cells = {
        "": str,
        "Cores in use before the GPU job": middle("cores_in_use", f"{{:g}} of {scene.CORES}"),
        "The GPU job's wait": middle("gpu_wait_s", "{:.2f} s"),
        "... least to most": wait_range,
        "... as a ratio to cosched": ratio("gpu_wait_s"),
        "All work done after": middle("all_done_s", "{:.1f} s"),
        "... as a ratio to cosched ": ratio("all_done_s"),
        "CPU jobs paused": middle("paused", "{:g}"),
        "... for, in all": middle("paused_s", "{:.1f} s"),
        "CPU jobs restarted, in all trials": total("restarted"),
        "Wrong outputs, in all trials": total("wrong"),
    }
    rows = [[label.strip(), *map(cell, results.trials)] for label, cell in cells.items()]
    return f"{table(rows)}\n\n{_conditions(results)}"


def _conditions(results: Results) -> str:
    return (
        f"Medians of {len(results.trials[on_cosched.SETUP])} trials. "
        f"{scene.CORES} cores and {scene.GPUS} GPUs, emulated in both systems. "
        f"Slurm {results.slurm_version}.\n"
        f"Real hardware: {len(os.sched_getaffinity(0))} CPUs ({processor()}), "
        f"with a load average of {min(results.loads):.1f} to {max(results.loads):.1f}."
    )
