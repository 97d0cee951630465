"""The agent's folder on the node's own disk: who it serves, and a folder for each attempt."""

import logging
import os
import secrets
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from cosched.core.attempt import AttemptId
from cosched.core.errors import BadInputError, CoschedError
from cosched.files import hold_pid_file, write_atomically
from cosched_agent.supervisor.plan import CLAIM

log = logging.getLogger(__name__)

FORMAT = 1
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# Jobs reach their own files by name, and can list nobody's.
_PASS_THROUGH = 0o711


class Identity(msgspec.Struct, frozen=True):
    format: int
    spool_id: str
    cluster_id: str | None = None
    epoch: int = 0


class Spool:
    def __init__(self, path: Path) -> None:
        self._attempts = path / "attempts"
        self._identity_file = path / "identity"
        self.launcher = path / "bin" / "cosched-launch"
        for folder in (path, self._attempts, self.launcher.parent):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(_PASS_THROUGH)
        hold_pid_file(path / "lock", "an agent with this spool")
        self.identity = self._read_identity()
        # -E and -P, since a job's PYTHONPATH and directory are meant for its own Python.
        python = f"{shlex.quote(sys.executable)} -E -P"
        write_atomically(
            self.launcher, f'#!/bin/sh\nexec {python} -m cosched.launcher "$@"\n', 0o755
        )

    @property
    def incarnation(self) -> str:
        return f"{_BOOT_ID.read_text().strip()}/{self.identity.spool_id}"

    def serve(self, cluster_id: str, epoch: int) -> None:
        identity = Identity(FORMAT, self.identity.spool_id, cluster_id, epoch)
        if identity != self.identity:
            self._write_identity(identity)
            self.identity = identity

    def folder(self, attempt: AttemptId) -> Path:
        return self._attempts / str(attempt)

    def make_folder(self, attempt: AttemptId) -> None:
        self.folder(attempt).mkdir()
        self.folder(attempt).chmod(_PASS_THROUGH)

    def attempts(self) -> list[AttemptId]:
        found = []
        for name in os.listdir(self._attempts):
            try:
                found.append(AttemptId.parse(name))
            except (BadInputError, ValueError):
                log.warning("ignored %s, which is not an attempt", self._attempts / name)
        return found

    def discard(self, attempt: AttemptId) -> None:
        # First, or a crash could leave a claim with no exit, which would be swept and get a
        # second epilog.
        with suppress(OSError):
            (self.folder(attempt) / CLAIM).unlink()
        shutil.rmtree(self.folder(attempt), ignore_errors=True)

    def _read_identity(self) -> Identity:
        path = self._identity_file
        try:
            identity = msgspec.json.decode(path.read_bytes(), type=Identity)
        except FileNotFoundError:
            identity = Identity(FORMAT, secrets.token_hex(4))
            self._write_identity(identity)
        except msgspec.DecodeError:
            raise CoschedError(f"{path} is damaged; remove it, and start the agent again") from None
        if identity.format > FORMAT:
            raise CoschedError(f"{path} has format {identity.format}; upgrade cosched")
        return identity

    def _write_identity(self, identity: Identity) -> None:
        write_atomically(self._identity_file, msgspec.json.encode(identity).decode() + "\n")
