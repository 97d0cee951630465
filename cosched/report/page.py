"""Renders a report as one self-contained HTML file.

Tables are plain HTML. Charts are drawn by plotly.js, which the file carries compressed. The
Content-Security-Policy allows only the page's own two scripts, so even a name that was not escaped
could run nothing.
"""

import base64
import gzip
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from cosched.base import __version__
from cosched.base.errors import CoschedError
from cosched.base.output import printable
from cosched.report import formatting
from cosched.report.chart_data import chart_data
from cosched.report.figures import Report
from cosched.report.formatting import Table
from cosched.report.usage import JobUse, Usage
from cosched.simulate.past import Past

ROWS_SHOWN = 500


def plotly_script() -> bytes:
    """Reads plotly.js without importing plotly, which takes longer than a small report."""
    spec = find_spec("plotly")
    if not (spec and spec.origin):
        raise CoschedError("--html needs plotly, which cosched depends on: pip install plotly")
    return Path(spec.origin).with_name("package_data").joinpath("plotly.min.js").read_bytes()


def render(report: Report, uses: Sequence[JobUse], past: Past) -> str:
    here = files("cosched.report")
    script = "".join(here.joinpath(name).read_text("utf-8") for name in ("nodes.js", "page.js"))
    library = plotly_script() if report.jobs else b""
    hashes = " ".join(
        f"'sha256-{_base64(hashlib.sha256(code).digest())}'" for code in (script.encode(), library)
    )
    policy = (
        f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:"
    )
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        f"<title>cosched report: {_text(formatting.title(report))}</title>",
        f"<style>{here.joinpath('page.css').read_text('utf-8')}</style></head><body><main>",
        *_body(report),
        f"<footer>Made by cosched {__version__}. Charts by plotly.js, MIT licence.</footer></main>",
    ]
    if report.jobs:
        parts += [
            _attached("data", chart_data(report, uses, past)),
            _attached("library", gzip.compress(library, 6, mtime=0)),
            f"<script>{script}</script>",
        ]
    return "\n".join([*parts, "</body></html>\n"])


def _body(report: Report) -> Iterator[str]:
    yield f"<header><p class=brand>cosched report</p><h1>{_text(formatting.title(report))}</h1>"
    yield f"<p>{_text(formatting.subtitle(report))}</p></header><dl class=facts>"
    for name, value, remark in formatting.facts(report):
        shown = "unknown" if value == formatting.UNKNOWN else value
        yield f"<div><dt>{name}</dt><dd class=value>{_text(shown)}</dd>"
        yield f"<dd>{_text(remark)}</dd></div>"
    yield "</dl>"
    if report.jobs:
        yield from _charts(report)
    else:
        yield "<p class=empty>No job ran in this period.</p>"
    if report.replays:
        recorded = not report.compared()[0].simulated
        which = "The first column is real. The rest are" if recorded else "Every column is"
        yield _heading("The same jobs under other policies", f"{which} simulated.")
        yield '<div class=pair><div class=chart id="policy-use"></div>'
        yield '<div class=chart id="policy-waits"></div></div>'
        table = formatting.policies(report)
        marks = ["", *(" (simulated)" * each.simulated for each in report.compared())]
        yield _table(table._replace(header=list(map(str.__add__, table.header, marks))))
    if report.leaks:
        yield _heading(
            "Where GPU time leaked",
            "The jobs that cost the most. A GPU is stranded when a waiting job could use it, "
            "but for its node's free cores or memory. It is idle when a job holds it and "
            "does not use it.",
        )
        yield _table(formatting.leaks(report), sortable=True)
    for noun, totals in formatting.groups(report):
        yield from _sums(noun, totals, report)
    if report.notes:
        yield _heading("Notes")
        yield f"<ul>{''.join(f'<li>{_text(note)}</li>' for note in report.notes)}</ul>"


def _charts(report: Report) -> Iterator[str]:
    yield "<noscript><p class=empty>The charts need JavaScript.</p></noscript>"
    yield _heading("Use over time", "Drag across a chart to zoom, and double-click to go back.")
    yield "<div class=chart id=cores></div>"
    if report.gpus:
        yield "<div class=chart id=gpus></div>"
    yield _heading("Jobs on each node")
    yield "<p class=hint><span id=nodes-hint></span> <span id=nodes-choice hidden>"
    yield "<label><input type=radio name=shade value=cores checked> Cores</label>"
    yield "<label><input type=radio name=shade value=gpus> GPUs</label></span></p>"
    yield "<div id=nodes></div>"
    yield _heading("Waits", "From submission, or a later begin time or dependency, to the start.")
    yield "<div class=pair><div class=chart id=waiting></div><div class=chart id=waits></div></div>"


def _sums(noun: str, totals: Mapping[str, Usage], report: Report) -> Iterator[str]:
    table = formatting.sums(noun, totals, report, ROWS_SHOWN)
    remarks = ["Stranded and Idle are GPU-hours"] * bool(report.gpus)
    remarks += filter(None, [formatting.legend([table])])
    shown = f"The largest {ROWS_SHOWN} of " * (len(totals) > ROWS_SHOWN)
    remarks.insert(0, shown + formatting.count(len(totals), noun.lower()))
    yield _heading(f"By {noun.lower()}", "; ".join(remarks) + ".")
    yield _table(table, sortable=True)


def _heading(title: str, hint: str = "") -> str:
    return f"<h2>{title}</h2>" + f"<p class=hint>{_text(hint)}</p>" * bool(hint)


def _table(table: Table, *, sortable: bool = False) -> str:
    def kind(column: int) -> str:
        return " class=words" * (column < table.words)

    label = "<button>{}</button>" if sortable else "{}"
    head = (f"<th{kind(n)}>{label.format(_text(name))}</th>" for n, name in enumerate(table.header))
    rows = (
        "".join(
            f"<td{kind(n)}{'' if number is None else f' data-n={number:.9g}'}>{_text(text)}</td>"
            for n, (text, number) in enumerate(row)
        )
        for row in table.rows
    )
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f"<div class=scroll><table><thead><tr>{''.join(head)}</tr></thead>"
        f"<tbody>{body}</tbody></table></div>"
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _attached(name: str, packed: bytes) -> str:
    return f'<script type="application/gzip" id="{name}">{_base64(packed)}</script>'


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
