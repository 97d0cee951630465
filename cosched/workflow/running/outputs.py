"""Clears the way for a task. A file is removed only if it is as that task left it."""

import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from cosched.cli.output import say
from cosched.workflow.running.ledger import Ledger

# Beside the file: so on its file system, and not lost when the workflow's own state is removed.
KEPT = Path(".cosched", "kept")


def foreign(ledger: Ledger, task: str, outputs: Iterable[str]) -> list[str]:
    """The outputs that are in the task's way, and that may be someone's only copy."""
    left = ledger.left_by(task)
    return [
        name
        for name in outputs
        if _mark(ledger, name) not in (None, left.get(name))
        and not (ledger.workdir / name).is_dir()
    ]


def clear(ledger: Ledger, task: str, outputs: Iterable[str]) -> list[str]:
    """An old or half-written output must not pass for a new one, or be appended to.

    Returns those that are now free. A folder stays, and so does the user's link to one.
    """
    left = ledger.left_by(task)
    free = []
    for name in outputs:
        path = ledger.workdir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        mark = _mark(ledger, name)
        if mark and mark == left.get(name):
            path.unlink()
        elif mark and not path.is_dir():
            say(f"{name!r} is not as this task left it, so it is kept as {_keep(path)}")
        if not os.path.lexists(path):
            free.append(name)
    return free


def note(ledger: Ledger, task: str, outputs: Iterable[str]) -> None:
    """Call it as the command ends, with what `clear` returned."""
    ledger.record_left(task, {name: mark for name in outputs if (mark := _mark(ledger, name))})


def _mark(ledger: Ledger, name: str) -> str | None:
    """None for anything but a file or a link."""
    path = ledger.workdir / name
    if path.is_symlink():
        return f"link to {os.fsencode(path.readlink())!r}"
    return ledger.fingerprint(name) if path.is_file() else None


def _keep(path: Path) -> Path:
    folder = path.parent / KEPT
    # A numbered folder rather than a suffix, since the name may be as long as a name can be.
    targets = (folder / str(number) / path.name for number in count(1))
    target = next(target for target in targets if not os.path.lexists(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    return path.rename(target)
