"""The fenced blocks of the README and the docs. As a program, it runs one page's examples.

Words after a fence's language are not rendered, and say what is done with the block:

    ```sh, ```python                 run, in the page's order
    ```sh in-job="--ranks 2"         run as the script of a job with those options
    ```sh not-run="needs a GPU"      only checked
    ```sh not-run="..." lines="1,3"  run, but for those lines
    ```python file=train.py          saved under that name, whatever its language
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = ("sh", "python")
_FENCE = re.compile(r"^ *(`{3,}|~{3,})([^`\n]*)\n(.*?)^ *\1 *$", re.MULTILINE | re.DOTALL)
_SHELL = ["bash", "-e", "-o", "pipefail"]


class Block(NamedTuple):
    place: str
    language: str
    marks: dict[str, str]
    text: str

    @property
    def runs(self):
        skipped = "not-run" in self.marks and "lines" not in self.marks
        return self.language in CODE and not skipped and "file" not in self.marks

    @property
    def code(self):
        """The part of the text that runs."""
        skipped = self.marks.get("lines", "").split(",")
        lines = enumerate(self.text.splitlines(keepends=True), 1)
        return "".join("\n" if str(number) in skipped else line for number, line in lines)


def blocks_of(page):
    text = page.read_text()
    for match in _FENCE.finditer(text):
        language, *marks = shlex.split(match[2]) or [""]
        line = text.count("\n", 0, match.start()) + 1
        marks = dict(mark.partition("=")[::2] for mark in marks)
        yield Block(f"{page.name}:{line}", language, marks, textwrap.dedent(match[3]))


def follow(page):
    """As a reader would, with one shell and one Python session."""
    sys.path.insert(0, "")
    session = {"__name__": "__main__"}
    for block in blocks_of(page):
        print(f"--- {block.place}", file=sys.stderr, flush=True)
        if "file" in block.marks:
            path = Path(block.marks["file"])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block.text)
            path.chmod(0o755)
        elif block.runs and "in-job" in block.marks:
            _run_as_job(block)
        elif block.runs and block.language == "sh":
            _run_in_shell(block.code)
        elif block.runs:
            exec(compile(block.code, block.place, "exec"), session)


def _run_in_shell(text):
    """Its variables and its directory carry over to the next block."""
    with tempfile.NamedTemporaryFile() as left:
        script = f"set -a\ntrap 'echo failed: $BASH_COMMAND >&2' ERR\n{text}"
        # After `a && b` fails in `a`, bash goes on even with -e.
        script += f"\ntest $? = 0\nenv -0 > {left.name}"
        subprocess.run([*_SHELL, "-c", script], stdin=subprocess.DEVNULL, check=True)
        variables = dict(entry.split(b"=", 1) for entry in left.read().split(b"\0")[:-1])
    os.environb.clear()
    os.environb.update(variables)
    os.chdir(variables[b"PWD"])


def _run_as_job(block):
    program = [*_SHELL, "-c"] if block.language == "sh" else [sys.executable, "-c"]
    options = [*shlex.split(block.marks["in-job"]), "--wait", "--output", "in-job.out"]
    job = subprocess.run(["cosched", "submit", *options, "--", *program, block.code], check=False)
    assert job.returncode == 0, Path("in-job.out").read_text()


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
