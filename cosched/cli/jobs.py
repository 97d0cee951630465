"""cosched jobs and cosched why."""

import re
import sys
from collections.abc import Iterable
from itertools import islice

from cosched.cli.arguments import Parser
from cosched.cli.outcome import detail, outcome
from cosched.cli.output import print_json, printable, say
from cosched.cli.summary import EMULATED, particulars, sizing_lines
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
from cosched.core.spec import JobId
from cosched.core.units import format_duration
from cosched.net.views import JobView
from cosched.sizing import Sizing, right_size

_MOST_TASKS_SIZED = 2000
_ASIDE = re.compile(r"filler(, starved)?|(GPU|\d+ GPUs) idle for \w+")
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
    texts = ["NODES OR REASON", *(printable(_nodes_or_reason(job)) for job in found)]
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


def _nodes_or_reason(job: JobView) -> str:
    """A remark about a job that runs on does not hide where it runs."""
    remark, nodes = detail(job), fold_names(job.nodes)
    if job.state is State.RUNNING and _ASIDE.fullmatch(remark):
        return f"{shorten(nodes, 24)} ({remark})"
    return remark or nodes


def why(argv: list[str]) -> None:
    parser = Parser(
        "cosched why",
        "Explain why a job waits or how it ended, and compare its request with what it used.",
        "cosched why 12",
    )
    parser.add_argument("id", metavar="ID")
    parser.flag("--json", help="print an object with the job, the sentences and the sizing")
    arguments = parser.parse_args(argv)
    job_id = JobId.parse(arguments.id)
    client = Client()
    explanation = client.why(job_id)
    job = explanation.job
    lines = [f"J{outcome(job)[1:]}.", *explanation.lines, *particulars(job)]
    sizing = _sizing(client, job)
    if arguments.json:
        print_json({"job": job, "lines": lines, "sizing": sizing})
    else:
        print("\n".join([*map(printable, lines), *(sizing_lines(job, sizing) if sizing else ())]))


def _sizing(client: Client, job: JobView) -> Sizing | None:
    if not any(state.final for state in job.tasks or [job.state]):
        return None
    runs = list(islice(client.tasks(job), _MOST_TASKS_SIZED)) if job.tasks else [job]
    nodes = client.status().nodes if job.gpus else ()
    return right_size(job, runs, {g.uuid: g.memory_mib for n in nodes for g in n.gpu_devices})
