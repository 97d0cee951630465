"""A personal cluster's processes. One is alive exactly while it holds a lock on its files."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cosched.core.errors import CoschedError
from cosched.files import pid_file_holder
from cosched.home import Home

_STOP_S = 15


class Services:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._started: dict[str, subprocess.Popen[bytes]] = {}

    def pid(self, service: str) -> int | None:
        home = self._home
        return pid_file_holder(home.pid_file(service)) or pid_file_holder(home.lock(service))

    def is_cut_off(self, service: str) -> bool:
        """Alive, but its files in run/ were deleted. Only a restart makes its socket again."""
        has_socket = service != "daemon" or self._home.socket.exists()
        in_place = has_socket and pid_file_holder(self._home.pid_file(service))
        return not in_place and self.pid(service) is not None

    def ensure(self, service: str) -> None:
        """Start it if need be. Raises, with its last words, if it has exited since."""
        home = self._home
        if child := self._started.get(service):
            if child.poll() is not None:
                raise exit_error(home.log(service), child.returncode)
        elif self.pid(service) is None:
            command = command_of(service, home.config(service), home.pid_file(service))
            with home.log(service).open("ab") as log:
                self._started[service] = subprocess.Popen(
                    command if service == "daemon" else _own_scope() + command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    start_new_session=True,
                )

    def stop(self, services: Iterable[str]) -> None:
        services = list(services)
        for number in (signal.SIGTERM, signal.SIGKILL):
            for pid in filter(None, map(self.pid, services)):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
                    os.kill(pid, signal.SIGCONT)
            deadline = time.monotonic() + _STOP_S
            while any(map(self.pid, services)) and time.monotonic() < deadline:
                time.sleep(0.02)
        for service in services:
            self._home.pid_file(service).unlink(missing_ok=True)
            if child := self._started.pop(service, None):
                child.kill()
                child.wait()


def command_of(service: str, config: Path, pid_file: Path) -> list[str]:
    module = "cosched_daemon.main" if service == "daemon" else "cosched_agent.main"
    return [sys.executable, "-Pm", module, "--config", str(config), "--pid-file", str(pid_file)]


def exit_error(log: Path, status: int) -> CoschedError:
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    error = CoschedError(f"{last_line} (from {log})")
    error.exit_status = 2 if status == 2 else 1
    return error


def _own_scope() -> list[str]:
    """On cgroup v2, an agent gets controllers only in a group that systemd delegates to it."""
    unified = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    program = shutil.which("systemd-run") if Path("/run/systemd/system").is_dir() else None
    if os.geteuid() == 0 and unified and program:
        return [program, "--quiet", "--scope", "--collect", "--property=Delegate=yes"]
    return []
