"""Namespaces for a benchmark that starts another scheduler.

Slurm and HyperQueue listen on every address, so they get a network with only loopback. Slurm's
step daemons detach, so they also get a PID namespace, which the kernel empties at the end.
"""

import os
import socket
import subprocess
import time
from collections.abc import Callable

# The shell stays, as the first process, to reap orphans.
ENTER = (
    *("unshare", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'trap : INT TERM HUP; "$@"; exit', "sandbox"),
)
PROGRAMS = ("unshare", "ip")


class TrialError(Exception):
    pass


def plain_environment() -> dict[str, str]:
    """Nothing inherited that could point a command at a real cluster."""
    return {"PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin", "LC_ALL": "C"}


def wait_until(
    what: str, test: Callable[[], object], timeout_s: float = 30, every_s: float = 0.05
) -> None:
    deadline = time.monotonic() + timeout_s
    while not test():
        if time.monotonic() > deadline:
            raise TrialError(f"waited {timeout_s} s in vain for {what}")
        time.sleep(every_s)


def require_inside() -> None:
    if os.getppid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise TrialError("this is started only in namespaces of its own: use run.py")


def raise_loopback() -> None:
    require_inside()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm's name lookups fail while 127.0.0.1 is the only IPv4 address.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
