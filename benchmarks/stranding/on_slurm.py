"""One trial on a private Slurm."""

import json
import os
import stat
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import private_slurm
import sandbox
import scene
from sandbox import TrialError
from scene import Figures, Scheduler

_NODE = (
    f"Sockets=1 CoresPerSocket={scene.CORES} ThreadsPerCore=1 "
    f"RealMemory={scene.MEMORY_GIB * 1024} Gres=gpu:{scene.GPUS}"
)
# A suspended job keeps its memory, so memory must be accounted.
_COMMON = """
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu
"""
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


def trial(setup: str, folder: Path, delay_s: float) -> Figures:
    done = subprocess.run(
        [*sandbox.ENTER, sys.executable, __file__, setup, folder, str(delay_s)],
        env=sandbox.plain_environment(),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        logs = (f"{log.name}:\n{log.read_text()[-1500:]}" for log in folder.glob("*.log"))
        raise TrialError("\n".join([done.stderr, *logs]))
    return Figures(**json.loads(done.stdout))


def _declare_gpus(folder: Path) -> None:
    """Slurm wants a device file for each."""
    for index in range(scene.GPUS):
        os.mknod(folder / f"device{index}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/device[0-{scene.GPUS - 1}]\n")


def _inside(setup: str, folder: Path, delay_s: float) -> Figures:
    sandbox.raise_loopback()
    _declare_gpus(folder)
    with private_slurm.running(folder, _NODE, _COMMON + SETUPS[setup]) as environment:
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
