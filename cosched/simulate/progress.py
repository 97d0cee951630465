"""Progress bars, on standard error and only if that is a terminal."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

INTERVAL_S = 0.1

# Takes a bar's label, and how many of its jobs are done.
Report = Callable[[str, int], None]


@contextmanager
def progress_bars(labels: Sequence[str], total: int) -> Iterator[Report]:
    console = Console(stderr=True)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield lambda _label, _done: None
        return
    # With no thread to refresh them, it is safe to fork while they show.
    bars = Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        "jobs",
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    tasks = {label: bars.add_task(label, total=total, start=False) for label in labels}

    def report(label: str, done: int) -> None:
        bars.start_task(tasks[label])
        bars.update(tasks[label], completed=done, refresh=True)

    with bars:
        yield report


def throttled(tell: Callable[[int], None]) -> Callable[[int], None]:
    """The engine may report every job, far more often than anyone can read."""
    due = 0.0

    def sometimes(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            tell(done)
            due = time.monotonic() + INTERVAL_S

    return sometimes
