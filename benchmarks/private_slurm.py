"""A Slurm of one node, in a folder. It runs only inside the sandbox."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from string import Template

import sandbox

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "sinfo", "munged", *sandbox.PROGRAMS)


def check_machine() -> None:
    if os.geteuid():
        sys.exit("run this as root: Slurm is started in namespaces of its own")
    path = sandbox.plain_environment()["PATH"]
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=path)]:
        sys.exit(
            f"not found: {', '.join(missing)}\n"
            "On Debian: apt-get install --no-install-recommends slurm-wlm munge iproute2"
        )


def version() -> str:
    words = subprocess.check_output(["slurmd", "-V"], env=sandbox.plain_environment(), text=True)
    return words.split()[-1]


@contextmanager
def running(folder: Path, node: str, settings: str) -> Iterator[dict[str, str]]:
    """Gives its commands' environment. `node` is its resources; `settings` has a partition cpu."""
    sandbox.require_inside()
    _configure(folder, node, settings)
    environment = sandbox.plain_environment() | {"SLURM_CONF": str(folder / "slurm.conf")}

    def daemon(*command: str) -> None:
        with (folder / f"{command[0]}.log").open("w") as log:
            process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
        stack.enter_context(process)
        stack.callback(process.kill)

    def node_state() -> str:
        command = ["sinfo", "--noheader", "--partition=cpu", "--format=%t"]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    with ExitStack() as stack:
        daemon(
            "munged",
            "--foreground",
            "--num-threads=10",
            "--origin=127.0.0.1",
            f"--socket={folder}/munge.socket",
            *(f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")),
        )
        sandbox.wait_until("munged", (folder / "munge.socket").exists)
        daemon("slurmctld", "-D")
        sandbox.wait_until("slurmctld", node_state)
        daemon("slurmd", "-D", "-N", "node")
        sandbox.wait_until("the node to be idle", lambda: node_state() == "idle\n")
        yield environment


def _configure(folder: Path, node: str, settings: str) -> None:
    common = Template(Path(__file__).with_name("slurm.conf").read_text()).substitute(
        folder=folder, host=socket.gethostname().partition(".")[0], node=node
    )
    (folder / "slurm.conf").write_text(common + settings)
    for name in ("state", "spool", "cgroup"):
        (folder / name).mkdir()
    # slurmd loads a cgroup plugin even when nothing uses it.
    (folder / "cgroup.conf").write_text(
        f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\n"
    )
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    # munged refuses a socket that others could not reach.
    folder.chmod(0o711)
