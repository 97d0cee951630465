"""The planner against published results. Every time is for the whole `cosched` process."""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from page import table

from cosched.workflow.planning.heft import classic


def plan(path: Path, machines: Path, *options: str, **environment: str) -> tuple[int, float]:
    """The makespan, and the seconds that it took to plan."""
    command = [sys.executable, "-m", "cosched", "workflow", "plan", path, "--machines", machines]
    began = time.monotonic()
    printed = subprocess.check_output([*command, "--json", *options], env=os.environ | environment)
    found = json.loads(printed)
    if found["cut_short"]:
        sys.exit("the clock stopped a search; measure on a quieter machine")
    return found["makespan_s"], time.monotonic() - began


def published(data: Path, seed: int) -> str:
    results = next(data.rglob("published_table_6_4.csv"))
    machines = results.with_name("cluster.vcl")
    instances = list(csv.DictReader(results.read_text().splitlines()))
    heading = ["Instance", "HEFT, published", "HEFT", "MinMin", "HEA, published", "`hea`", "Time"]
    rows, ours, theirs = [heading], [], []
    largest = results.with_name("Montage_100.xml.dag")
    with tempfile.TemporaryDirectory() as empty:
        _, first_s = plan(largest, machines, NUMBA_CACHE_DIR=empty)
    # This fills the usual cache.
    plan(results.with_name("miniworkflow.dag"), machines, "--time=60s")
    for instance in instances:
        path = results.with_name(instance["file"])
        heft, minmin, hea = (
            plan(path, machines, f"--algorithm={name}", f"--seed={seed}")
            for name in ("heft", "minmin", "hea")
        )
        minutes = [f"{makespan_s / 60:.2f}" for makespan_s, _ in (heft, minmin, hea)]
        heft_min, hea_min = instance["heft_min"], instance["hea_mean_min"]
        row = [instance["instance"], heft_min, *minutes[:2], hea_min, minutes[2]]
        rows.append([*row, f"{hea[1]:.1f} s"])
        ours.append(1 - hea[0] / 60 / float(heft_min))
        theirs.append(1 - float(hea_min) / float(heft_min))
        print(*rows[-1], file=sys.stderr)
    return (
        f"{table(rows)}\n\n"
        f"With seed {seed}, `hea` is on average {statistics.mean(ours):.2%} below the published "
        f"HEFT; the published HEA is {statistics.mean(theirs):.2%} below.\n"
        f"A first run on Montage100, which also compiles the kernels, takes {first_s:.1f} s.\n"
        f"Under HEFT's own model, its paper's ten-task example takes {_example(data):g}."
    )


def large(data: Path, seed: int) -> str:
    path, machines = (next(data.rglob(name)) for name in ("Montage_1000.xml", "cluster.vcl"))
    rows = [["Montage, 1,000 tasks", "Makespan", "Time"]]
    for options in ("--algorithm heft", "--algorithm minmin", "--time 10s", "--time 60s"):
        makespan_s, took_s = plan(path, machines, *options.split(), f"--seed={seed}")
        rows.append([f"`{options}`", f"{makespan_s} s", f"{took_s:.1f} s"])
    return table(rows)


def _example(data: Path) -> float:
    times, edges = (
        np.genfromtxt(next(data.rglob(f"canonicalgraph_task_{name}.csv")), delimiter=",")[1:, 1:]
        for name in ("exe_time", "connectivity")
    )
    inputs = [{parent: size for parent, size in enumerate(column) if size} for column in edges.T]
    return max(booking.end for booking in classic(times, inputs, 1 - np.eye(times.shape[1])))
