"""cosched shims: other schedulers' command names, for those who ask for them."""

import shlex
import sys
import textwrap
from pathlib import Path

from cosched.cli.arguments import Parser
from cosched.cli.output import say
from cosched.compat import COMMANDS
from cosched.core.errors import BadInputError
from cosched.files import write_atomically

_HEAD = "#!/bin/sh\n# Written by `cosched shims`.\n"
# `python -m` would add a third to the time that a submit takes.
_PROGRAM = "from cosched.compat import main; raise SystemExit(main())"


def shims(argv: list[str]) -> None:
    names = ", ".join(sorted(COMMANDS))
    parser = Parser(
        "cosched shims",
        textwrap.fill(
            f"Put {names} in a folder. Another program of the same name is never replaced.", 79
        ),
        'cosched shims ~/shims && export PATH="$HOME/shims:$PATH"',
    )
    parser.add_argument("folder", metavar="DIR", type=Path)
    folder: Path = parser.parse_args(argv).folder
    for path in (folder / name for name in COMMANDS):
        ours = path.is_file() and path.read_bytes().startswith(_HEAD.encode())
        if (path.exists() or path.is_symlink()) and not ours:
            raise BadInputError(f"{path} is another program; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    python = shlex.quote(sys.executable)
    # A job that is submitted through a shim gets this folder on its PATH.
    where = f"export COSCHED_SHIMS={shlex.quote(str(folder.resolve()))}\n"
    for name in COMMANDS:
        command = f'exec {python} -E -P -c {shlex.quote(_PROGRAM)} {name} "$@"\n'
        write_atomically(folder / name, _HEAD + where + command, 0o755)
    say(f"{names} are in {folder}; put it on your PATH")
