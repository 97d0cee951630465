"""A job's walltime. It does not count time frozen, nor the cycles that a filler was denied."""

import math
import resource

from cosched_agent.supervisor import processes

# A filler that is denied this much of what it wants, for this long, is starved.
_STARVED_SHARE, _STARVED_S = 0.8, 5
# CPU time comes in ticks, so a shorter interval says little.
LEAST_INTERVAL_S = 0.1


class Clock:
    def __init__(self) -> None:
        self.started: float | None = None
        self.warn_at = self.time_up_at = math.inf

    @property
    def due(self) -> float:
        return min(self.warn_at, self.time_up_at)

    def start(self, now: float, walltime_s: int | None, warning_s: int | None) -> None:
        self.started = now
        self.time_up_at = now + (walltime_s or math.inf)
        self.warn_at = self.time_up_at - warning_s if warning_s else math.inf

    def credit(self, seconds: float) -> None:
        self.warn_at += seconds
        self.time_up_at += seconds

    def stop(self) -> None:
        self.warn_at = self.time_up_at = math.inf


class Starvation:
    """How much of its time a filler wanted a core and had none. Sleeping is not starving."""

    def __init__(self, now: float, pids: set[int]) -> None:
        self._at = self._fed_at = now
        self._cpu_s = _cpu_seconds(pids)

    @property
    def starved(self) -> bool:
        return self._at - self._fed_at >= _STARVED_S

    def denied_s(self, now: float, pids: set[int], cpus: int) -> float:
        """Since the last call that counted."""
        if (elapsed_s := now - self._at) < LEAST_INTERVAL_S:
            return 0
        cpu_s = _cpu_seconds(pids)
        wanted_s = elapsed_s * min(cpus, processes.runnable_threads(pids))
        denied = max(0, 1 - max(0, cpu_s - self._cpu_s) / wanted_s) if wanted_s else 0
        self._at, self._cpu_s = now, cpu_s
        if denied < _STARVED_SHARE:
            self._fed_at = now
        return denied * elapsed_s


def reaped_cpu_s() -> float:
    reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
    return reaped.ru_utime + reaped.ru_stime


def _cpu_seconds(pids: set[int]) -> float:
    return reaped_cpu_s() + processes.cpu_seconds(pids)
