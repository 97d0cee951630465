"""What cosched adds to a job, as ratios to the same work done without it, in one run."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cosched.client import Client
from cosched.core.spec import ArraySpec, JobId, JobSpec
from cosched.home import Home
from cosched.payload import Payload
from cosched.personal import lifecycle
from cosched.personal.layout import parse_emulation

SLOTS = 32


def median_s(action: Callable[[], object], repeats: int) -> float:
    times_s = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times_s.append(time.perf_counter() - started)
    return statistics.median(times_s)


def spawn(count: int) -> None:
    with ThreadPoolExecutor(SLOTS) as threads:
        list(threads.map(subprocess.check_call, [["true"]] * count))


def schedule(client: Client, count: int) -> None:
    spec = JobSpec(name="true", array=ArraySpec(((1, count, 1),)))
    submitted = client.submit(spec, Payload(argv=(b"true",)))
    [job] = client.wait([JobId.parse(submitted.id)])
    if job.tasks != {"completed": count}:
        sys.exit(f"the jobs did not complete: {job.tasks}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1000)
    tasks = parser.parse_args().tasks
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        lifecycle.start(home, parse_emulation(f"nodes=1,cores={SLOTS}"))
        try:
            client = Client(home.socket)
            print(f"One emulated node of {SLOTS} cores; {client.status().nodes[0].enforcement}")
            for count, repeats in ((1, 50), (tasks, 3)):
                bare_s = median_s(lambda n=count: spawn(n), repeats)
                ours_s = median_s(lambda n=count: schedule(client, n), repeats)
                print(
                    f"{count} x true, submit to end: {ours_s * 1000:.1f} ms, "
                    f"{ours_s / bare_s:.1f} times plain subprocesses"
                )
        finally:
            lifecycle.stop(home, force=True)


if __name__ == "__main__":
    main()
