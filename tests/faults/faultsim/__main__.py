"""Runs the real daemon and agents under seeded faults, and checks the six guarantees."""

import argparse
import gc
import sys
import time
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

from faults.faultsim.world import simulation

_REPORTS_SHOWN = 3
_BATCH = 500


class Outcome(NamedTuple):
    reached: Counter
    digest: int
    # Empty if the seed passed.
    report: str
    verdict: str
    cpu_s: float


def main():
    parser = argparse.ArgumentParser(prog="faults.faultsim", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many (%(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (%(default)s)")
    parser.add_argument("--processes", type=int, default=1, help="how many at once (%(default)s)")
    parser.add_argument("--seed", type=int, help="replay this one, and print every step")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.processes) < 1:
        parser.error("--seeds and --processes must be at least 1")
    if arguments.seed is None:
        seeds = range(arguments.first, arguments.first + arguments.seeds)
        return survey(seeds, arguments.processes)
    with simulation() as run:
        world = run(arguments.seed)
    print(world.report(steps=len(world.timeline.steps)))
    return int(world.violation is not None)


def survey(seeds, processes):
    """Goes on past a seed that fails, and lists all of those at the end."""
    times, runs, failed, digest, cpu_s = Counter(), Counter(), [], 0, 0
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    gc.freeze()
    with ProcessPoolExecutor(processes, get_context("fork")) as pool:
        results = (pool.map if processes > 1 else map)(outcomes, batches)
        for batch, found in zip(batches, results, strict=True):
            for seed, outcome in zip(batch, found, strict=True):
                times.update(outcome.reached)
                runs.update(outcome.reached.keys())
                digest, cpu_s = (
                    zlib.crc32(outcome.digest.to_bytes(4), digest),
                    cpu_s + outcome.cpu_s,
                )
                if outcome.report:
                    failed.append(seed)
                    print(outcome.report if len(failed) <= _REPORTS_SHOWN else outcome.verdict)
            print(f"up to seed {batch[-1]}: {len(failed)} failed", flush=True)
    print(f"{'reached':45}{'times':>9}{'seeds':>9}")
    for what in sorted(times):
        print(f"{what:45}{times[what]:9}{runs[what]:9}")
    print(f"digest of every message: {digest:08x}")
    if failed:
        print("failed:", *failed)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} seeds passed, in {cpu_s:.0f} s of CPU")
    return int(bool(failed))


def outcomes(seeds):
    found = []
    with simulation() as run:
        for seed in seeds:
            began = time.process_time()
            world = run(seed)
            reports = (world.report(steps) if world.violation else "" for steps in (40, 0))
            timeline, cpu_s = world.timeline, time.process_time() - began
            found.append(Outcome(timeline.reached, timeline.digest, *reports, cpu_s))
    return found


sys.exit(main())
