"""The folder of a personal cluster, and how a command finds its daemon."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from cosched.config.settings import DAEMON_SOCKET, GATEWAY_SOCKET, SYSTEM_FOLDER


class OuterJob(NamedTuple):
    scheduler: Literal["Slurm", "PBS"]
    id: str


def outer_job() -> OuterJob | None:
    """The Slurm or PBS job that this runs in. In one of cosched's, the variables are its own."""
    variables = os.environ
    if variables.get("COSCHED_JOB_ID"):
        return None
    if re.fullmatch(r"[0-9]{1,18}", job := variables.get("SLURM_JOB_ID", "")):
        return OuterJob("Slurm", job)
    job = variables.get("PBS_JOBID", "")
    if re.fullmatch(r"[0-9][\w.\[\]-]{0,200}", job, re.ASCII) and variables.get("PBS_NODEFILE"):
        return OuterJob("PBS", job)
    return None


class Home(NamedTuple):
    path: Path

    @classmethod
    def find(cls) -> "Home":
        """Each allocation has its own by default, since a user may hold several at once."""
        if chosen := os.environ.get("COSCHED_HOME"):
            return cls(Path(chosen).expanduser().absolute())
        if outer := outer_job():
            name = f"{outer.scheduler.lower()}-{outer.id.replace('[', '_').replace(']', '')}"
            return cls(cls.default().path / "allocations" / name)
        return cls.default()

    @classmethod
    def default(cls) -> "Home":
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return cls(Path(state, "cosched").absolute())

    @property
    def socket(self) -> Path:
        return self.path / "run" / "daemon.sock"

    @property
    def claim_file(self) -> Path:
        """It exists while the cluster is up in an allocation."""
        return self.path / "allocation.json"

    def config(self, service: str) -> Path:
        """`service` is `daemon` or `agent-NODE`, here and below."""
        return self.path / "etc" / f"{service}.toml"

    def pid_file(self, service: str) -> Path:
        return self.path / "run" / f"{service}.pid"

    def lock(self, service: str) -> Path:
        """The service holds this beside its data, as well as its pid file."""
        return (self.path / "state" if service == "daemon" else self.spool(service)) / "lock"

    def log(self, service: str) -> Path:
        return self.path / "log" / f"{service}.log"

    def spool(self, service: str) -> Path:
        return self.path / "spool" / service

    def agents(self) -> list[str]:
        return sorted(path.stem for path in (self.path / "etc").glob("agent-*.toml"))


def standby_sign(socket: Path) -> Path:
    """This file exists while the daemon that serves the socket is not the leader."""
    return socket.with_name(f"{socket.name}.standby")


def find_socket() -> Path:
    """COSCHED_HOME, then COSCHED_SOCKET, then a personal cluster that is up, then the site's."""
    personal = Home.find().socket
    if os.environ.get("COSCHED_HOME"):
        return personal
    if chosen := os.environ.get("COSCHED_SOCKET"):
        return Path(chosen)
    sockets = personal, Home.default().socket, DAEMON_SOCKET, GATEWAY_SOCKET
    if os.path.exists(standby_sign(DAEMON_SOCKET)):
        sockets = personal, Home.default().socket, GATEWAY_SOCKET, DAEMON_SOCKET
    signs = [(path, path) for path in sockets]
    # systemd removes a stopped service's socket, but its configuration shows where it will be.
    signs += [
        (SYSTEM_FOLDER / "daemon.toml", DAEMON_SOCKET),
        (SYSTEM_FOLDER / "gateway.toml", GATEWAY_SOCKET),
    ]
    return next((socket for sign, socket in signs if os.path.exists(sign)), personal)
