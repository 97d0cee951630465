"""What a task's job runs: it stages files, starts the command, and writes the receipt.

Scratch only ever holds copies. Whatever is written there also goes to the shared file system, so a
task that lands on another node, or finds its copy gone, reads that instead.
"""

import fcntl
import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from cosched.cli.output import say
from cosched.workflow import placeholders
from cosched.workflow.running import outputs
from cosched.workflow.running.ledger import Ledger, Receipt, digest


class Order(Struct, frozen=True, kw_only=True):
    """A job may wait through an upgrade, so a new field needs a default."""

    # Bytes, as a folder's name need not be UTF-8.
    workflow: bytes
    task: str
    recipe: str
    command: placeholders.Command
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # The node that the plan stages a file on, and each such node's folder for this run.
    staged: dict[str, str] = {}
    scratch: dict[str, bytes] = {}


def perform(order: Order) -> int:
    ledger = Ledger(Path(os.fsdecode(order.workflow)))
    with ledger.lock(order.task).open("w") as lock:
        # It keeps out a job of another cluster, which the runner cannot see. Some file systems
        # have no locks.
        with suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX)
        return _perform(order, ledger)


def _perform(order: Order, ledger: Ledger) -> int:
    files = {name: ledger.fingerprint(name) for name in order.inputs}
    for name in (name for name, found in files.items() if found is None):
        say(f"the input {name!r} does not exist")
        return 1
    ledger.forget(order.task)
    note = partial(
        outputs.note, ledger, order.task, outputs.clear(ledger, order.task, order.outputs)
    )

    def end(number: int, _: object) -> None:
        """So that a cancelled task's half-written files are known for its own."""
        signal.signal(number, signal.SIG_DFL)
        with suppress(OSError):
            note()
        signal.raise_signal(number)

    signal.signal(signal.SIGTERM, end)
    try:
        status = _execute(order, ledger.workdir)
    finally:
        # On a full disk, the command's own failure is the one to report.
        with suppress(OSError):
            note()
    if status:
        return status
    for name in order.outputs:
        files[name] = ledger.fingerprint(name)
        if files[name] is None:
            say(f"the command succeeded, but did not write its output {name!r}")
            return 1
    ledger.record(order.task, Receipt(order.recipe, {k: v for k, v in files.items() if v}))
    return 0


def _execute(order: Order, workdir: Path) -> int:
    copies = _stage(order, workdir)
    argv, variables = placeholders.fill(
        order.command,
        {
            "input": [_argument(copies.get(name, name)) for name in order.inputs],
            "output": [_argument(copies.get(name, name)) for name in order.outputs],
        },
    )
    try:
        status = subprocess.call(argv, env=os.environ | variables, cwd=workdir)
    except OSError as error:
        say(f"cannot run {argv[0]!r}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    if status:
        return status if status > 0 else 128 - status

    for name in order.outputs:
        if name in copies and copies[name].exists():
            _copy(copies[name], workdir / name)
    return 0


def _stage(order: Order, workdir: Path) -> dict[str, Path]:
    """The paths in scratch that the command gets."""
    node = os.environ.get("COSCHED_NODE")
    copies = {}
    for name in (name for name, planned in order.staged.items() if planned == node):
        shared, folder = workdir / name, Path(os.fsdecode(order.scratch[order.staged[name]]))
        # Neighbours stay neighbours, and keep their names, as tools find an index that way.
        copy = folder / digest(os.path.dirname(name)) / shared.name
        try:
            _private_folder(folder)
            copy.parent.mkdir(exist_ok=True)
            if shared.is_dir():
                continue
            if name in order.outputs:
                copy.unlink(missing_ok=True)
            elif not _same(shared, copy):
                _copy(shared, copy)
            copies[name] = copy
        except OSError as error:
            say(f"warning: {name!r} is not staged in {folder}: {error.strerror or error}")
    return copies


def _private_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise OSError("the folder is someone else's")


def _same(original: Path, copy: Path) -> bool:
    try:
        one, other = original.stat(), copy.stat()
    except FileNotFoundError:
        return False
    # Some shared file systems keep only whole seconds.
    return (one.st_size, int(one.st_mtime)) == (other.st_size, int(other.st_mtime))


def _copy(source: Path, target: Path) -> None:
    """A file appears whole or not at all, since two tasks may stage it at once."""
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        return
    part = target.with_name(f".cosched-part-{os.urandom(8).hex()}")
    try:
        shutil.copy2(source, part)
        part.replace(target)
    finally:
        part.unlink(missing_ok=True)


def _argument(path: str | Path) -> str:
    """Never one that a program would take for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


if __name__ == "__main__":
    try:
        sys.exit(perform(msgspec.json.decode("".join(sys.argv[1:]), type=Order)))
    except OSError as failure:
        say(f"{failure.filename}: {failure.strerror}" if failure.filename else str(failure))
        sys.exit(1)
