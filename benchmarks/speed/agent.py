"""What an agent and its supervisors take from a busy node."""

import time
from pathlib import Path

import psutil
from row import Row
from sandbox import TrialError, wait_until
from schedulers import SLOTS, start_cosched

METHOD = """\
The jobs sleep, and follow a stream of trivial ones, so their supervisors have been used before.
CPU time is that of every thread of the agent, the forker and the supervisors, over 20 s from the
jobs' fifth second. Nothing forks meanwhile; on a node where something does, the agent also looks
for the jobs' new processes each second. Private memory is the largest supervisor's, from
`/proc/PID/smaps`."""

_SETTLE_S, _WATCH_S, _EARLIER_JOBS = 5, 20, 300


def measure(folder: Path, scale: float = 1) -> list[Row]:
    with start_cosched(folder) as ours:
        ours.submit(["/bin/true"], tasks=_EARLIER_JOBS)
        ours.submit(["/bin/sleep", "1d"], tasks=SLOTS)
        agent = psutil.Process(int(ours.home.pid_file(ours.home.agents()[0]).read_text()))

        def jobs() -> list[psutil.Process]:
            family = agent.children(recursive=True)
            return [p for p in family if p.as_dict(["name"])["name"] == "sleep"]

        wait_until("the trivial jobs to end", lambda: len(ours.client.jobs()) == 1)
        wait_until("the jobs to start", lambda: len(jobs()) == SLOTS)
        time.sleep(_SETTLE_S)
        supervisors = [job.parent() for job in jobs()]
        if len(set(supervisors)) != SLOTS:
            raise TrialError("the jobs do not have a supervisor each")
        watched = [agent, *agent.children(), *supervisors]
        before_s, started = _cpu_s(watched), time.monotonic()
        time.sleep(_WATCH_S * min(scale, 1))
        percent = 100 * (_cpu_s(watched) - before_s) / (time.monotonic() - started)
        private_mib = max(each.memory_full_info().uss for each in supervisors) / (1 << 20)
    return [
        Row(f"An agent with {SLOTS} running jobs, share of a core", percent, "%", at_most=1),
        Row("Private memory of a supervisor", private_mib, "MiB", at_most=3),
    ]


def _cpu_s(processes: list[psutil.Process]) -> float:
    """In nanoseconds from the kernel, since a process's ticks are too coarse."""
    files = (file for p in processes for file in Path(f"/proc/{p.pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9
