"""What the benchmarks share for writing their results into a page of docs/."""

import platform
import re
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "comparison.md"


def table(rows: list[list[str]]) -> str:
    """In Markdown. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled)


def processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def replace_block(name: str, text: str, path: Path = PAGE) -> None:
    block = re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", re.DOTALL)
    page, found = block.subn(lambda _: f"\n{text}\n\n", path.read_text())
    if not found:
        sys.exit(f"{path} has lost the comments that mark its {name}")
    path.write_text(page)
