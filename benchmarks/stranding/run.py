"""A GPU job arrives at a node full of CPU jobs: real Slurm, set up three ways, and cosched."""

import argparse
import importlib.util
import os
import signal
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import on_cosched
import on_slurm
import private_slurm
from page import PAGE, replace_block
from results import Results, as_markdown
from sandbox import TrialError
from scene import Figures


def check_machine(write: bool) -> None:
    private_slurm.check_machine()
    if not on_cosched.COMMAND.exists():
        sys.exit(f"cosched is not installed for {sys.executable}")
    if write and not importlib.util.find_spec("matplotlib"):
        sys.exit("--write needs matplotlib: pip install --editable '.[bench]'")


def trial(setup: str, delay_s: float) -> Figures:
    with tempfile.TemporaryDirectory(prefix="stranding") as folder:
        if setup == on_cosched.SETUP:
            return on_cosched.trial(Path(folder), delay_s)
        return on_slurm.trial(setup, Path(folder), delay_s)


def measure(repeats: int) -> Results:
    setups = (*on_slurm.SETUPS, on_cosched.SETUP)
    results = Results({setup: [] for setup in setups}, [], private_slurm.version())
    # The set-ups take turns, so that a change in the machine's load falls on all of them.
    for repeat in range(repeats):
        # Slurm starts batch jobs on a one-second tick, so arrivals are spread evenly across it.
        delay_s = 1 + (repeat + 0.5) / repeats
        for setup in setups:
            figures = trial(setup, delay_s)
            results.trials[setup].append(figures)
            results.loads.append(os.getloadavg()[0])
            progress = f"{repeat + 1}/{repeats} {setup}: waited {figures.gpu_wait_s:.2f} s"
            print(progress, file=sys.stderr)
    return results


def write_page(results: Results) -> None:
    import chart

    chart.draw(results, PAGE.with_suffix(".svg"))
    replace_block("results", as_markdown(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="each takes about 75 s (default 3)")
    parser.add_argument(
        "--write", action="store_true", help="refresh the table and chart of docs/comparison.md"
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    check_machine(arguments.write)
    # These must unwind like Ctrl-C, or the cluster would outlive the benchmark.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        results = measure(arguments.repeats)
    except TrialError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    print(as_markdown(results))
    if arguments.write:
        write_page(results)


if __name__ == "__main__":
    main()
