"""Measures the node, its GPUs and its jobs.

Sampling runs in threads, since NVML and /proc can both hang. An old sample counts as unknown.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from statistics import fmean
from typing import Generic, NamedTuple, TypeVar

import psutil
from msgspec.structs import replace

from cosched.core.attempt import AttemptId
from cosched.core.units import MIB
from cosched.usage import JobUsage, NodeUsage
from cosched_agent import nvml
from cosched_agent.machine import Machine
from cosched_agent.supervisor.processes import descendants

log = logging.getLogger(__name__)
T = TypeVar("T")

_INTERVAL_S = 1.0
_STALE_S = 6.0


class Watched(NamedTuple):
    supervisor_pid: int
    gpus: list[str]


class _JobSample(NamedTuple):
    at: float
    cpu_s: float
    pids: set[int]
    usage: JobUsage


class _HostSample(NamedTuple):
    usage: NodeUsage
    jobs: dict[AttemptId, _JobSample]


class _Sampler(Generic[T]):
    def __init__(self, measure: Callable[[T | None], T]) -> None:
        """`measure` is given its last result."""
        self.last: T | None = None
        self._at = 0.0
        self._measure = measure
        threading.Thread(target=self._run, daemon=True).start()

    def fresh(self) -> T | None:
        return self.last if time.monotonic() - self._at < _STALE_S else None

    def _run(self) -> None:
        while True:
            try:
                self.last = self._measure(self.last)
                self._at = time.monotonic()
            except (OSError, psutil.Error) as error:
                log.warning("a measurement failed: %s", error)
            time.sleep(_INTERVAL_S)


class Telemetry:
    def __init__(self, machine: Machine) -> None:
        self.watched: dict[AttemptId, Watched] = {}
        self._machine = machine
        self._host = _Sampler(self._measure_host)
        self._gpus: _Sampler[dict[str, nvml.GpuSample]] | None = None
        if machine.gpus:
            self._gpus = _Sampler(lambda _: nvml.sample_gpus(machine.gpus))

    def gpu_faults(self) -> dict[str, str]:
        """A fault stands until a sample says otherwise."""
        samples = (self._gpus and self._gpus.last) or {}
        return {uuid: sample.usage.fault for uuid, sample in samples.items() if sample.usage.fault}

    def usage(self) -> tuple[NodeUsage, dict[AttemptId, JobUsage]]:
        host = self._host.fresh() or _HostSample(NodeUsage(), {})
        gpus = (self._gpus and self._gpus.fresh()) or {}
        jobs = {
            attempt: _with_gpus(sample, [gpus.get(uuid) for uuid in self.watched[attempt].gpus])
            for attempt, sample in host.jobs.items()
            if attempt in self.watched
        }
        return replace(host.usage, gpus={uuid: gpu.usage for uuid, gpu in gpus.items()}), jobs

    def _measure_host(self, last: _HostSample | None) -> _HostSample:
        jobs = {}
        for attempt, watched in self.watched.copy().items():
            with suppress(psutil.Error):
                earlier = last.jobs.get(attempt) if last else None
                jobs[attempt] = _measure_job(watched.supervisor_pid, earlier)
        if self._machine.hardware.emulated:
            # The machine is shared, so an emulated node is just the sum of its jobs.
            cores = _total(job.usage.cores for job in jobs.values())
            memory_mib = sum(job.usage.memory_mib or 0 for job in jobs.values())
            return _HostSample(NodeUsage(cores=cores, memory_mib=memory_mib), jobs)
        # psutil lists the CPUs that are online, in order, and needs a first call to start from.
        percents = dict(zip(_online_cpus(), psutil.cpu_percent(percpu=True), strict=False))
        cores = _total(percents.get(cpu) for cpu in self._machine.cpu_of_core) if last else None
        memory = psutil.virtual_memory()
        usage = NodeUsage(
            cores=None if cores is None else round(cores / 100, 2),
            memory_mib=(memory.total - memory.available) // MIB,
        )
        return _HostSample(usage, jobs)


def _online_cpus() -> list[int]:
    with open("/proc/stat") as file:
        names = (line.split()[0] for line in file if line.startswith("cpu"))
        return [int(name[3:]) for name in names if name != "cpu"]


def _measure_job(supervisor_pid: int, earlier: _JobSample | None) -> _JobSample:
    """A process that has ended lives on in the children's times of whoever reaped it."""
    supervisor = psutil.Process(supervisor_pid)
    times = supervisor.cpu_times()
    cpu_s, memory_bytes = times.children_user + times.children_system, 0
    pids = descendants(supervisor_pid)
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            cpu_s += sum(process.cpu_times()[:4])
            memory_bytes += process.memory_info().rss
    now = time.monotonic()
    cores = round(max(0, cpu_s - earlier.cpu_s) / (now - earlier.at), 2) if earlier else None
    return _JobSample(now, cpu_s, pids, JobUsage(cores=cores, memory_mib=memory_bytes // MIB))


def _with_gpus(job: _JobSample, samples: list[nvml.GpuSample | None]) -> JobUsage:
    """Utilisation and power are those of the job's devices, also where it shares one."""
    gpus = [sample for sample in samples if sample]
    if not gpus or len(gpus) < len(samples):
        return job.usage
    percents = [p for gpu in gpus if (p := gpu.usage.utilisation_percent) is not None]
    memory_mib = _total(_memory_of(job.pids, gpu) for gpu in gpus)
    return replace(
        job.usage,
        gpu_utilisation_percent=fmean(percents) if len(percents) == len(gpus) else None,
        gpu_memory_mib=None if memory_mib is None else int(memory_mib),
        gpu_power_w=_total(gpu.usage.power_w for gpu in gpus),
    )


def _memory_of(pids: set[int], gpu: nvml.GpuSample) -> float | None:
    by_pid = gpu.process_memory_mib
    if by_pid is None:
        return None
    if not pids & by_pid.keys() and any(not psutil.pid_exists(pid) for pid in by_pid):
        return None  # Inside a container, NVML's pids are the host's.
    return _total(mib for pid, mib in by_pid.items() if pid in pids)


def _total(parts: Iterable[float | None]) -> float | None:
    values = list(parts)
    return None if None in values else round(sum(value or 0.0 for value in values), 2)
