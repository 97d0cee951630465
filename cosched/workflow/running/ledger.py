"""What a workflow has done, in a folder beside its file.

Jobs write their own receipts, and open jobs are found by their tags. So the runner holds no state
that a kill could lose.
"""

import hashlib
import os
import re
import stat
from pathlib import Path

import msgspec
from msgspec import Struct

from cosched.core.errors import CoschedError
from cosched.core.units import MIB
from cosched.files import hold_pid_file, write_atomically

FORMAT = 1
_MOST_HASHED_BYTES = MIB


class _State(Struct):
    format: int


class Receipt(Struct, frozen=True):
    """Written once a task's command has succeeded and its outputs are in place."""

    recipe: str
    # A fingerprint of each input as the task began, and of each output as it ended.
    files: dict[str, str]


class Ledger:
    def __init__(self, workflow_path: Path) -> None:
        self.workdir = workflow_path.parent
        self.folder = self.workdir / ".cosched" / workflow_path.name

    def check_format(self) -> None:
        path = self.folder / "state.json"
        try:
            found = msgspec.json.decode(path.read_bytes(), type=_State).format
        except FileNotFoundError:
            return
        except msgspec.DecodeError:
            raise CoschedError(f"{path} is damaged; remove it, and run again") from None
        if found != FORMAT:
            raise CoschedError(
                f"{path} has format {found}, and this cosched knows format {FORMAT}; use a newer "
                f"one, or remove {self.folder} to start again"
            )

    def claim(self) -> None:
        """Until this process ends."""
        self.check_format()
        for name in ("done", "logs"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        hold_pid_file(self.folder / "runner.pid", "this workflow")
        write_atomically(self.folder / "state.json", _json(_State(FORMAT)))

    def receipt(self, task: str) -> Receipt | None:
        try:
            return msgspec.json.decode(self._receipt_path(task).read_bytes(), type=Receipt)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def record(self, task: str, receipt: Receipt) -> None:
        write_atomically(self._receipt_path(task), _json(receipt))

    def forget(self, task: str) -> None:
        self._receipt_path(task).unlink(missing_ok=True)

    def left_by(self, task: str) -> dict[str, str]:
        """How the task's last run left its outputs, whether or not it succeeded."""
        try:
            return msgspec.json.decode(self._left_path(task).read_bytes(), type=dict[str, str])
        except (FileNotFoundError, msgspec.DecodeError):
            return {}

    def record_left(self, task: str, marks: dict[str, str]) -> None:
        self._left_path(task).parent.mkdir(exist_ok=True)
        write_atomically(self._left_path(task), _json(marks))

    def log(self, task: str) -> Path:
        return self.folder / "logs" / f"{_file_name(task)}.log"

    def lock(self, task: str) -> Path:
        return self.folder / "done" / f"{_file_name(task)}.lock"

    def fingerprint(self, name: str) -> str | None:
        """None if it does not exist. A small file goes by its bytes, a large one by its time."""
        path = self.workdir / name
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(status.st_mode):
            return self._of_tree(path)
        if not stat.S_ISREG(status.st_mode):
            return "special"
        if status.st_size > _MOST_HASHED_BYTES:
            return f"{status.st_size}@{status.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def _of_tree(self, top: Path) -> str:
        hashed = hashlib.sha256()
        for folder, folders, names in os.walk(top):
            folders[:] = sorted(set(folders) - {".cosched", "__pycache__"})
            for path in (Path(folder, name) for name in sorted(names)):
                line = f"{path.relative_to(top)}\0{self.fingerprint(str(path))}\0"
                hashed.update(os.fsencode(line))
        return hashed.hexdigest()

    def _receipt_path(self, task: str) -> Path:
        return self.folder / "done" / f"{_file_name(task)}.json"

    def _left_path(self, task: str) -> Path:
        return self.folder / "left" / f"{_file_name(task)}.json"


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:24]


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode() + "\n"


def _file_name(task: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", task)
    return plain if plain == task else f"{plain}+{digest(task)[:12]}"
