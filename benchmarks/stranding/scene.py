"""The scene, the same for every scheduler. All figures come from what the jobs themselves write."""

import json
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import work
from sandbox import TrialError, wait_until

CORES, GPUS, MEMORY_GIB = 8, 2, 16
CPU_JOBS = 24
JOB_MEMORY = "1G"
# Uneven, from 3 to 5 s, so that the jobs do not end in waves.
CPU_STEPS = [60 + index * 17 % 41 for index in range(CPU_JOBS)]
STEPS = {f"cpu{index}": steps for index, steps in enumerate(CPU_STEPS)} | {"gpu": 120}

_SCRIPT = """\
#!/bin/bash
started=$EPOCHREALTIME
name={name}
steps=({steps})
echo "$started $CUDA_VISIBLE_DEVICES" >> {folder}/$name.starts
exec {python} -I -S {work} $name ${{steps[{index}]}} > {folder}/$name.out
"""


@dataclass(frozen=True)
class Scheduler:
    """Submit commands, each lacking only the script."""

    submit_cpu_array: list[str]
    submit_gpu: list[str]
    index_variable: str
    environment: dict[str, str]


@dataclass(frozen=True)
class Figures:
    cores_in_use: float
    gpu_wait_s: float
    all_done_s: float
    paused: float
    paused_s: float
    restarted: float
    wrong: float


def play(scheduler: Scheduler, folder: Path, delay_s: float) -> Figures:
    """The GPU job is submitted `delay_s` after the first CPU job starts."""

    def submit(command: list[str], script: Path) -> float:
        called_at = time.time()
        done = subprocess.run(
            [*command, script],
            env=scheduler.environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )
        if done.returncode:
            raise TrialError(f"{shlex.join(command)} failed: {done.stderr}")
        return called_at

    def cpu_starts() -> list[float]:
        return [at for name in STEPS for at, _ in _starts(folder, name)]

    index = f"${scheduler.index_variable}"
    cpu_script = _write_script(folder / "cpu.sh", f"cpu{index}", CPU_STEPS, index)
    gpu_script = _write_script(folder / "gpu.sh", "gpu", [STEPS["gpu"]], "0")
    submit(scheduler.submit_cpu_array, cpu_script)
    wait_until("a CPU job to start", cpu_starts)
    time.sleep(max(0, min(cpu_starts()) + delay_s - time.time()))
    gpu_submitted_at = submit(scheduler.submit_gpu, gpu_script)
    outputs = [folder / f"{name}.out" for name in STEPS]
    wait_until("the jobs to end", lambda: all(o.exists() and o.stat().st_size for o in outputs), 90)
    return _measure(folder, gpu_submitted_at)


def _write_script(path: Path, name: str, steps: list[int], index: str) -> Path:
    path.write_text(
        _SCRIPT.format(
            name=name,
            steps=" ".join(map(str, steps)),
            index=index,
            folder=shlex.quote(str(path.parent)),
            python=shlex.quote(sys.executable),
            work=shlex.quote(work.__file__),
        )
    )
    path.chmod(0o755)
    return path


def _starts(folder: Path, name: str) -> list[tuple[float, str]]:
    """When the job started, each time, and which GPUs it was given."""
    path = folder / f"{name}.starts"
    lines = path.read_text().splitlines() if path.exists() else []
    return [(float(at), gpus) for at, gpus in (line.split(" ", 1) for line in lines)]


def _measure(folder: Path, gpu_submitted_at: float) -> Figures:
    starts = {name: _starts(folder, name) for name in STEPS}
    outputs = {name: json.loads((folder / f"{name}.out").read_text()) for name in STEPS}
    gpu_started_at, gpus = starts["gpu"][0]
    if not gpus.isdigit():
        raise TrialError(f"the GPU job was to have one GPU, and had {gpus!r}")
    cpu = [name for name in STEPS if name != "gpu"]
    # Not from the submission: a Slurm that has only just started is slow to run its first job.
    began_at = min(starts[name][0][0] for name in cpu)
    return Figures(
        cores_in_use=sum(starts[n][0][0] <= gpu_submitted_at < outputs[n]["ended_at"] for n in cpu),
        gpu_wait_s=gpu_started_at - gpu_submitted_at,
        all_done_s=max(output["ended_at"] for output in outputs.values()) - began_at,
        paused=sum(bool(outputs[name]["pauses"]) for name in cpu),
        paused_s=sum(end - start for name in cpu for start, end in outputs[name]["pauses"]),
        restarted=sum(len(starts[name]) > 1 for name in cpu),
        wrong=sum(outputs[n]["checksum"] != work.expected(n, steps) for n, steps in STEPS.items()),
    )
