"""One trial on a private Slurm.

Slurm listens on every address, so it gets a network namespace with only loopback. Its step daemons
detach, so it also gets a PID namespace, which the kernel empties when the trial ends.
"""

import json
import os
import socket
import stat
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from string import Template

import scene
from scene import Figures, Scheduler, TrialError

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "sinfo", "munged", "unshare", "ip")

# What each adds to slurm.conf.
SETUPS = {
    "Slurm, plain": """
PartitionName=cpu Nodes=node Default=YES
PartitionName=gpu Nodes=node
""",
    "Slurm, static reserve": f"""
PartitionName=cpu Nodes=node Default=YES MaxCPUsPerNode={scene.CORES - scene.GPUS}
PartitionName=gpu Nodes=node PriorityTier=2
""",
    "Slurm, suspend": """
PreemptType=preempt/partition_prio
PreemptMode=SUSPEND,GANG
PartitionName=cpu Nodes=node Default=YES OverSubscribe=FORCE:1 PreemptMode=SUSPEND
PartitionName=gpu Nodes=node PriorityTier=2 OverSubscribe=FORCE:1 PreemptMode=OFF
""",
}


def version() -> str:
    words = subprocess.check_output(["slurmd", "-V"], env=scene.plain_environment(), text=True)
    return words.split()[-1]


def trial(setup: str, folder: Path, delay_s: float) -> Figures:
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    done = subprocess.run(
        [*unshare, sys.executable, __file__, setup, folder, str(delay_s)],
        env=scene.plain_environment(),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        logs = (f"{log.name}:\n{log.read_text()[-1500:]}" for log in folder.glob("*.log"))
        raise TrialError("\n".join([done.stderr, *logs]))
    return Figures(**json.loads(done.stdout))


def _raise_loopback() -> None:
    if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise TrialError("Slurm is started only in namespaces of its own: use run.py")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm's name lookups fail while 127.0.0.1 is the only IPv4 address.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)


def _configure(folder: Path, partitions: str) -> None:
    common = Template(Path(__file__).with_name("slurm.conf").read_text()).substitute(
        folder=folder,
        host=socket.gethostname().partition(".")[0],
        cores=scene.CORES,
        gpus=scene.GPUS,
        memory_mib=scene.MEMORY_GIB * 1024,
    )
    (folder / "slurm.conf").write_text(common + partitions)
    for name in ("state", "spool", "cgroup"):
        (folder / name).mkdir()
    # slurmd loads a cgroup plugin even when nothing uses it.
    (folder / "cgroup.conf").write_text(
        f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\n"
    )
    # Slurm wants a device file for each GPU.
    for index in range(scene.GPUS):
        os.mknod(folder / f"device{index}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/device[0-{scene.GPUS - 1}]\n")
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    # munged refuses a socket that others could not reach.
    folder.chmod(0o711)


def _start(folder: Path, environment: dict[str, str]) -> None:
    def daemon(*command: str) -> None:
        with (folder / f"{command[0]}.log").open("w") as log:
            subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)

    def node_state() -> str:
        command = ["sinfo", "--noheader", "--partition=cpu", "--format=%t"]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    daemon(
        "munged",
        "--foreground",
        "--num-threads=10",
        "--origin=127.0.0.1",
        f"--socket={folder}/munge.socket",
        *(f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")),
    )
    scene.wait_until("munged", (folder / "munge.socket").exists)
    daemon("slurmctld", "-D")
    scene.wait_until("slurmctld", node_state)
    daemon("slurmd", "-D", "-N", "node")
    scene.wait_until("the node to be idle", lambda: node_state() == "idle\n")


def _inside(setup: str, folder: Path, delay_s: float) -> Figures:
    environment = scene.plain_environment() | {"SLURM_CONF": str(folder / "slurm.conf")}
    _raise_loopback()
    _configure(folder, SETUPS[setup])
    _start(folder, environment)
    size = ["--ntasks=1", f"--mem={scene.JOB_MEMORY}", "--time=1"]
    scheduler = Scheduler(
        submit_cpu_array=["sbatch", *size, f"--array=0-{scene.CPU_JOBS - 1}"],
        submit_gpu=["sbatch", *size, "--partition=gpu", "--gres=gpu:1"],
        index_variable="SLURM_ARRAY_TASK_ID",
        environment=environment,
    )
    return scene.play(scheduler, folder, delay_s)


if __name__ == "__main__":
    try:
        print(json.dumps(asdict(_inside(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])))))
    except TrialError as error:
        sys.exit(str(error))
