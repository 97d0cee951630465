"""Commands as a user would type them, and waiting for their effects."""

import json
import pwd
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

CGROUP_VERSION = 2 if Path("/sys/fs/cgroup/cgroup.controllers").exists() else 1
ENFORCED = {
    "cores": "cpuset",
    "memory": "cgroup",
    "gpus": "device rules",
    "fillers": "idle priority",
}
_PATIENCE_S = 180


def run(command: str, user: str = "root", status: int | None = 0) -> str:
    """Returns both streams. A `status` of None accepts any."""
    entry = pwd.getpwnam(user)
    done = subprocess.run(
        ["/bin/sh", "-ec", command],
        user=entry.pw_uid,
        group=entry.pw_gid,
        extra_groups=[],
        cwd=entry.pw_dir,
        env={"HOME": entry.pw_dir, "PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "LANG": "C.UTF-8"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=5 * _PATIENCE_S,
    )
    assert status in (None, done.returncode), f"{command}: exit {done.returncode}\n{done.stdout}"
    return done.stdout.strip()


def until(condition: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + _PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.3)
    return value


def expect(found: object, wanted: object) -> None:
    assert found == wanted, f"found {found!r}, wanted {wanted!r}"


def expect_in(part: str, text: str) -> None:
    assert part in text, f"no {part!r} in:\n{text}"


def show(unit: str, name: str) -> str:
    return run(f"systemctl show --value --property={name} {unit}")


def journal(unit: str) -> str:
    return run(f"journalctl --output=cat --unit={unit}")


def node(user: str = "root") -> dict[str, Any]:
    """The one node of the cluster that this user's commands reach. Empty until it connects."""
    nodes = json.loads(run("cosched status --json", user))["nodes"]
    return nodes[0] if nodes else {}


def await_node() -> None:
    agent = int(show("cosched-agent", "MainPID"))
    until(lambda: (view := node()).get("state") == "up" and view["agent_pid"] == agent)


def job_cgroups() -> list[Path]:
    top = Path("/sys/fs/cgroup")
    return [*top.rglob(f"cosched-{'[0-9a-f]' * 8}-*"), *top.rglob("cosched-probe-*")]
