"""The tables of qstat and pbsnodes. Scripts split their rows at white space."""

from collections.abc import Iterable, Sequence

from cosched.cli.outcome import outcome
from cosched.cli.output import printable
from cosched.cli.table import align, column_widths, shorten, width_of
from cosched.compat.common import clock, node_count
from cosched.compat.pbs_records import exec_host, letter
from cosched.core.units import format_size
from cosched.net.site import CLUSTER_NAME
from cosched.net.views import JobView

# Each title, with its least width. A negative one aligns to the left.
Heading = Sequence[tuple[str, int]]

_WIDE: Heading = (
    *(("Job ID", -15), ("Username", -8), ("Queue", -8), ("Jobname", -10), ("SessID", 6)),
    *(("NDS", 3), ("TSK", 3), ("Memory", 6), ("Time", 5), ("S", 1), ("Time", 5)),
)


def word(text: str) -> str:
    return printable(text).replace(" ", "_")


def ruled(heading: Heading, rows: Iterable[Sequence[object]]) -> list[str]:
    """The heading, a rule and the rows. A column grows to fit, so nothing is cut."""
    cells = [[title for title, _ in heading], *([word(str(v)) for v in row] for row in rows)]
    widths = [max(abs(w), fit) for (_, w), fit in zip(heading, column_widths(cells), strict=True)]
    cells.insert(1, ["-" * width for width in widths])

    def padded(text: str, column: int) -> str:
        gap = " " * (widths[column] - width_of(text))
        return text + gap if heading[column][1] < 0 else gap + text

    return [" ".join(padded(text, n) for n, text in enumerate(row)).rstrip() for row in cells]


def short_table(jobs: Sequence[JobView]) -> list[str]:
    rows = [["Job id", "Name", "User", "Time Use", "S", "Queue"]]
    for job in jobs:
        name, used = shorten(word(job.name), 24), clock(job.elapsed_s or 0)
        rows.append([job.id, name, word(job.user), used, letter(job), word(job.queue or "")])
    rows.insert(1, ["-" * width for width in column_widths(rows)])
    return align(rows, "<<<><<")


def wide_table(jobs: Sequence[JobView], *, hosts: bool, comments: bool, joined: bool) -> list[str]:
    titles, rule, *rows = ruled(_WIDE, map(_wide_row, jobs))
    memory, limit, state, _ = (len(dashes) + 1 for dashes in rule.split()[-4:])
    above = " " * titles.index("Memory") + "Req'd".ljust(memory) + "Req'd".ljust(limit + state)
    lines = ["", f"{CLUSTER_NAME}:", above + "Elap", titles, rule]
    for job, row in zip(jobs, rows, strict=True):
        notes = [exec_host(job) or "--"] * hosts + [printable(outcome(job))] * comments
        lines += [" ".join([row, *notes])] if joined else [row, *(f"   {note}" for note in notes)]
    return lines


def _wide_row(job: JobView) -> Sequence[object]:
    memory = format_size(job.memory_mib).lower() + "b" if job.memory_mib else "--"
    limit, used = (clock(s)[:-3] if s else "--" for s in (job.walltime_s, job.elapsed_s))
    names = job.id, job.user, job.queue, shorten(word(job.name), 24)
    return *names, "--", node_count(job), job.cores, memory, limit, letter(job), used
