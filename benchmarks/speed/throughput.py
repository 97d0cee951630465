"""Trivial jobs a second."""

import time
from pathlib import Path
from statistics import median

from row import Row
from schedulers import Scheduler, start_all

METHOD = """\
Each job is `/bin/true`. The time runs from the first submit until the scheduler says that all have
succeeded. Separate submits come one after another from one thread: `cosched.Client.submit`,
HyperQueue's `Client.submit`, and `sbatch`. The schedulers take turns. Medians of 5 rounds; Slurm,
which takes half a minute, runs in one of them. All output is discarded. HyperQueue's Python API has
no arrays, so there one is a job of as many tasks, and the time includes building it in Python."""

_JOBS, _ROUNDS = 1000, 5


def measure(folder: Path, scale: float = 1) -> list[Row]:
    count = max(1, round(_JOBS * scale))
    rows = []
    with start_all(folder) as schedulers:
        for how, as_array in (("as an array", True), ("submitted separately", False)):
            rates = {each.name: [] for each in schedulers}
            for turn in range(_ROUNDS):
                for each in schedulers:
                    if each.name != "Slurm" or turn == _ROUNDS // 2:
                        rates[each.name].append(_rate(each, count, as_array))
            ours, slurm, hyperqueue = ((n, median(each)) for n, each in rates.items())
            what = f"{count:,} trivial jobs, {how}"
            rows.append(Row(what, ours[1], "jobs/s", slurm, at_least=8))
            rows.append(
                Row(what, ours[1], "jobs/s", hyperqueue, at_least=0.75 if as_array else 0.7)
            )
    return rows


def _rate(scheduler: Scheduler, count: int, as_array: bool) -> float:
    # The last scheduler may still be tidying up.
    time.sleep(0.5)
    started = time.perf_counter()
    for _ in range(1 if as_array else count):
        scheduler.submit(["/bin/true"], tasks=count if as_array else None)
    scheduler.finish()
    return count / (time.perf_counter() - started)
