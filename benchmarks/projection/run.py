"""Scores `cosched project` on runs that it did not see, and writes the table of docs/sizing.md."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

import numpy as np
from scipy.optimize import nnls

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import page

from cosched import Client
from cosched.predict.runs import Run
from cosched.predict.scaling import project

PAGE = page.PAGE.with_name("sizing.md")
GRID = 639
FULL_RUNS = 3


def bell(folder: Path) -> Iterator[list[Run]]:
    for path in sorted(folder.glob("bell/*.csv")):
        rows = csv.DictReader(path.read_text().splitlines())
        yield [Run(int(row["Nodes"]), 1, float(row["Runtime"]) / 1000) for row in rows]


def c3o(folder: Path) -> Iterator[list[Run]]:
    """A job is one program, machine type, input and set of parameters."""
    for path in sorted(folder.glob("c3o/*.tsv")):
        jobs = defaultdict(list)
        for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
            run = Run(int(row.pop("instance_count")), 1, float(row.pop("gross_runtime")))
            jobs[tuple(v for k, v in row.items() if k not in ("slots", "memory"))].append(run)
        yield from jobs.values()


def ernest_s(runs: list[Run], nodes: int) -> float:
    def terms(count: int) -> list[float]:
        return [1, 1 / count, count, np.log(count)]

    weights, _ = nnls([terms(run.nodes) for run in runs], [run.runtime_s for run in runs])
    return float(weights @ terms(nodes))


def score(name: str, jobs: Iterator[list[Run]], most_seen: int, wanted: int) -> list[str]:
    ours, theirs, covered, widths = [], [], [], []
    for runs in jobs:
        seen = [run for run in runs if run.nodes <= most_seen]
        true_s = [run.runtime_s for run in runs if run.nodes == wanted]
        if true_s and len({run.nodes for run in seen}) > 1:
            found = project(seen, wanted, 1)
            ours.append(abs(found.runtime_s / median(true_s) - 1))
            theirs.append(abs(ernest_s(seen, wanted) / median(true_s) - 1))
            covered += [found.low_s <= each <= found.high_s for each in true_s]
            widths.append(found.high_s / found.low_s)
    shares = (f"{share:.1%}" for share in (median(ours), median(theirs), fmean(covered)))
    return [name, str(len(ours)), *shares, f"{median(widths):.2f}"]


def solver(folder: Path) -> str:
    """On this machine's own cores: samples through `cosched advise`, then the whole problem."""
    programs = Path(sys.executable).parent
    os.environ["COSCHED_HOME"] = str(folder / "home")
    os.environ["PATH"] = f"{programs}:{os.environ['PATH']}"
    script = folder / "solve.sh"
    script.write_text(
        f"#!/bin/sh\nmpirun python -m cosched.demo.solver --seconds 0 --grid {GRID}\n"
    )
    subprocess.run(["cosched", "up"], check=True)
    try:
        options = "--deadline", "1h", "--smallest", "0.015625", "--repeats", "2", "--json"
        advice = subprocess.check_output(["cosched", "advise", script, *options], cwd=folder)
        client, rows = Client(), [["Ranks", "Projected", "90% interval", "Measured", "Error"]]
        for size in json.loads(advice)["sizes"]:
            job = {"script": script, "ranks": size["count"], "output": os.devnull}
            jobs = [client.wait(client.submit(**job))[0] for _ in range(FULL_RUNS)]
            if not all(job.ok for job in jobs):
                sys.exit("the solver failed")
            true_s = median(job.elapsed_s for job in jobs)
            interval = f"{size['low_s']:.1f} to {size['high_s']:.1f} s"
            times = f"{size['runtime_s']:.1f} s", interval, f"{true_s:.1f} s"
            rows.append([str(size["count"]), *times, f"{size['runtime_s'] / true_s - 1:+.1%}"])
    finally:
        subprocess.run(["cosched", "down", "--force"], check=True)
    return (
        f"{page.table(rows)}\n\nOn {len(os.sched_getaffinity(0))} cores of an {page.processor()}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with bell/ and c3o/")
    parser.add_argument("--no-solver", action="store_true")
    arguments = parser.parse_args()
    if arguments.data:
        if not (any(bell(arguments.data)) and any(c3o(arguments.data))):
            sys.exit(f"{arguments.data} lacks bell/*.csv or c3o/*.tsv")
        rows = [["Split", "Jobs", "cosched", "Ernest's form", "Covered", "High / low"]]
        rows.append(score("Bell, 4-16 nodes to 32", bell(arguments.data), 16, 32))
        rows.append(score("C3O, 2-8 nodes to 12", c3o(arguments.data), 8, 12))
        print(text := page.table(rows))
        page.replace_block("public runs", text, PAGE)
    else:
        print("The public runs are skipped: --data names no folder.")
    if not arguments.no_solver:
        with tempfile.TemporaryDirectory() as folder:
            print(text := solver(Path(folder)))
        page.replace_block("solver", text, PAGE)


if __name__ == "__main__":
    main()
