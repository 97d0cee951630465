"""cosched jobs and cosched why."""

import os
import sys
import time
from collections.abc import Iterable, Iterator

from cosched.cli.arguments import Parser
from cosched.cli.outcome import detail, outcome
from cosched.cli.output import print_json, printable, say
from cosched.cli.table import (
    GAP,
    align,
    column_widths,
    fold_names,
    paint,
    screen_width,
    shorten,
    width_of,
)
from cosched.client import Client
from cosched.core.job import State
from cosched.core.request import whole_gpus
from cosched.core.spec import JobId
from cosched.core.units import format_duration, format_size, plural
from cosched.cpu_list import format_cpu_list
from cosched.net.views import JobView

EMULATED = "The nodes are emulated."
_CUT = "`cosched why ID` shows in full what ends in ~."
_COLOURS = {
    State.RUNNING: "green",
    State.FROZEN: "blue",
    State.PENDING: "yellow",
    State.HELD: "yellow",
}


def jobs(argv: list[str]) -> int:
    parser = Parser(
        "cosched jobs",
        "List the jobs that have not ended. An array is one row.",
        "cosched jobs --all --user ada\ncosched jobs 12 --tasks",
    )
    parser.add_argument("ids", nargs="*", metavar="ID", help="these jobs, even if they have ended")
    parser.flag("-a", "--all", help="also the jobs that have ended")
    parser.flag("-t", "--tasks", help="a row for each task of an array")
    parser.add_argument("-u", "--user", help="only this user's jobs")
    parser.flag("--json", help="print a list of objects")
    arguments = parser.parse_intermixed_args(argv)
    ids = [JobId.parse(text) for text in arguments.ids]
    found, problems = select(
        ids, ended_too=arguments.all, user=arguments.user, tasks=arguments.tasks
    )
    if arguments.json and (found or not problems):
        print_json(found)
    elif found:
        print("\n".join(job_table(found)))
    elif not problems:
        say("no jobs" if arguments.all else "no jobs are queued or running; --all shows past ones")
    for problem in problems:
        say(problem)
    return 1 if problems else 0


def select(
    ids: list[JobId], *, ended_too: bool, user: str | None, tasks: bool
) -> tuple[list[JobView], list[str]]:
    """Also returns why any of `ids` cannot be shown."""
    client = Client()
    named, problems = client.show_known(ids)
    found: Iterable[JobView] = named if ids else client.jobs(ended_too=ended_too)
    found = (job for job in found if user in (None, job.user))
    if tasks:
        found = (row for job in found for row in (client.tasks(job) if job.tasks else [job]))
    return list(found), problems


def job_table(found: list[JobView]) -> list[str]:
    """Long text is cut only on a terminal; `why` has all of it."""
    on_screen = sys.stdout.isatty()
    rows = [["ID", "NAME", "USER", "STATE", "CORES", "GPUS", "TIME"]]
    for job in found:
        colour = _COLOURS.get(job.state, "" if job.state is State.COMPLETED else "red")
        rows.append(
            [
                job.id,
                shorten(printable(job.name), max(16, screen_width() // 5) if on_screen else 64),
                printable(job.user),
                paint(job.state, colour),
                str(job.cores),
                f"{job.gpus:g}",
                "-" if job.elapsed_s is None else format_duration(job.elapsed_s),
            ]
        )
    texts = ["NODES OR REASON", *(printable(detail(j) or fold_names(j.nodes)) for j in found)]
    longest = room = max(map(width_of, texts))
    if on_screen:
        widths = column_widths(rows)
        spare = screen_width() - sum(width + len(GAP) for width in widths)
        # Long names give way to reasons.
        name_width = min(widths[1], max(10, widths[1] + spare - longest))
        room = max(16, spare + widths[1] - name_width)
        for row in rows:
            row[1] = shorten(row[1], name_width)
    for row, text in zip(rows, texts, strict=True):
        row.append(shorten(text, room))
    notes = [_CUT] * (longest > room) + [EMULATED] * found[0].emulated
    return align(rows, "<<<<>>><") + notes


def why(argv: list[str]) -> None:
    parser = Parser("cosched why", "Explain why a job waits, or how it ended.", "cosched why 12")
    parser.add_argument("id", metavar="ID")
    job_id = JobId.parse(parser.parse_args(argv).id)
    explanation = Client().why(job_id)
    job = explanation.job
    lines = [f"J{outcome(job)[1:]}.", *explanation.lines, *_particulars(job)]
    print("\n".join(map(printable, lines)))


def _particulars(job: JobView) -> Iterator[str]:
    if job.elapsed_s is not None:
        limit = f", of at most {format_duration(job.walltime_s)}" if job.walltime_s else ""
        limit = "" if job.tasks else limit
        attempt = f", in attempt {job.attempts}" if (job.attempts or 0) > 1 else ""
        verb = "ran" if job.state.final else "has run"
        yield f"It {verb} for {format_duration(job.elapsed_s)}{limit}{attempt}."
    if job.frozen_s:
        yield f"Of that, it was frozen for {format_duration(job.frozen_s)}."
    for at, seconds in job.freezes:
        clock = time.strftime("%F %T", time.localtime(at))
        yield f"  From {clock}, for {format_duration(seconds)}."
    if job.stranded_gpu_hours >= 0.01:
        yield f"It left GPUs with no core or memory for {job.stranded_gpu_hours:.2f} GPU-hours."
    for share in () if job.state is State.FROZEN else job.allocation:
        gpus = whole_gpus(sum(share.gpu_milli.values()))
        cores = f"core{'s' * (len(share.cores) > 1)} {format_cpu_list(share.cores)}"
        parts = [cores, format_size(share.memory_mib), *([plural(gpus, "GPU")] if gpus else [])]
        yield f"On {share.node}: {', '.join(parts + [device.id for device in share.devices])}."
    if job.cpu_s is not None and job.peak_memory_mib is not None:
        peak = format_size(job.peak_memory_mib)
        yield f"It used {job.cpu_s:.1f} s of CPU, and {peak} of memory at its peak."
    if job.tasks:
        yield f"`cosched jobs {job.id} --tasks` lists its tasks."
    if job.stdout and job.started_at:
        yield f"Output: {os.fsdecode(job.stdout)}"
    if job.stderr and job.started_at and job.stderr != job.stdout:
        yield f"Errors: {os.fsdecode(job.stderr)}"
    for warning in job.warnings:
        yield f"Warning: {warning}"
    if job.emulated:
        yield EMULATED
