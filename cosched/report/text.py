"""Formats a report for a terminal of 80 columns."""

import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import fmean

from cosched.base.output import printable
from cosched.display.table import GAP, align, column_widths, paint, shorten
from cosched.report import formatting
from cosched.report.figures import Report
from cosched.report.formatting import Table
from cosched.report.timeline import Step
from cosched.simulate.summary import WIDTH, wrapped

ROWS_SHOWN = 10
_CHART_COLUMNS = 60


def lines(report: Report) -> Iterator[str]:
    yield paint(formatting.title(report), "bold")
    yield from wrapped([formatting.subtitle(report)])
    yield ""
    facts = formatting.facts(report)
    widths = column_widths(facts)
    for name, value, remark in facts:
        yield f"{name:{widths[0]}}{GAP}{value:>{widths[1]}}{GAP}{remark}"
    if report.jobs:
        yield ""
        yield from _charts(report)
    if report.replays:
        recorded = not report.compared()[0].simulated
        simulated = "simulated beside what was recorded" if recorded else "all simulated"
        yield from ("", f"The same jobs under other policies, {simulated}:")
        yield from _table(formatting.policies(report))
    tables = [
        (formatting.sums(noun, totals, report, ROWS_SHOWN), noun.lower())
        for noun, totals in formatting.groups(report)
    ]
    tables.append((formatting.leaks(report), "job"))
    for table, by in tables:
        if table.rows:
            yield ""
            yield from _table(table)
        if len(table.rows) > ROWS_SHOWN:
            yield f"These are the largest; --csv --by {by} lists all."
    legend = formatting.legend([table for table, _ in tables])
    if remarks := [*([f"{legend}."] if legend else []), *report.notes]:
        yield ""
        yield from wrapped(remarks)


def _table(table: Table) -> list[str]:
    """Fits a table to the width by shortening its text columns, the widest first."""
    rows = [table.header, *([printable(cell.text) for cell in row] for row in table.rows)]
    widths = column_widths(rows)
    for _ in range(sum(widths) + len(GAP) * (len(widths) - 1) - WIDTH):
        widest = max(range(table.words), key=widths.__getitem__)
        widths[widest] = max(8, widths[widest] - 1)
    fitted = [list(map(shorten, row, widths)) for row in rows]
    return align(fitted, "<" * table.words + ">" * (len(widths) - table.words))


def _charts(report: Report) -> Iterator[str]:
    unicode = (getattr(sys.stdout, "encoding", None) or "").lower().startswith("utf")
    marks = " ▁▂▃▄▅▆▇█" if unicode else " 123456789"
    steps = report.timeline
    bounds = [len(steps) * n // _CHART_COLUMNS for n in range(_CHART_COLUMNS + 1)]

    def chart(label: str, share: Callable[[Step], float]) -> str:
        groups = (steps[a : max(b, a + 1)] for a, b in pairwise(bounds))
        means = (min(1, fmean(map(share, group))) for group in groups)
        top = len(marks) - 1
        return f"{label:9}|{''.join(marks[max(m > 0, round(m * top))] for m in means)}| 0-100%"

    if steps:
        yield chart("Cores", lambda s: (s.cores_of_cpu_jobs + s.cores_of_gpu_jobs) / (s.cores or 1))
    if steps and report.gpus:
        yield chart("GPUs", lambda step: step.gpus_allocated / (step.gpus or 1))
    if steps and report.stranded_gpu_hours:
        yield chart("Stranded", lambda step: (step.gpus_stranded or 0) / (step.gpus or 1))
