"""A live job and the state of its tasks. A plain job has one task.

An array's tasks are bits until they start, so a waiting task costs no record.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Protocol

from cosched.base.bitset import bitset
from cosched.core.state.task_sets import TaskSets
from cosched.model.job import JobKind, JobRecord, State, Task, bit_of
from cosched.model.prediction import (
    MOST_OVERRUN_S,
    UNKNOWN_WALLTIME_S,
    USUAL_SHARE,
    Expectation,
    Prediction,
)
from cosched.model.spec import Dependency, JobId, JobSpec

# The time that backfill must find for a job: going by its prediction, and by its walltime.
Length = tuple[float, float]
# A running job stays on the timeline for this many times its expected runtime.
_MARGIN = 3


class Predictor(Protocol):
    """Predicts runtimes. It is called for every job, so it must be quick and do no I/O."""

    def predict(self, user: str, spec: JobSpec) -> Prediction | None: ...

    def expect(self, user: str, spec: JobSpec) -> Expectation: ...

    def learn(self, record: JobRecord, task: Task) -> None: ...


class Job(TaskSets):
    """A job's record, and the sets of task indices that follow from its tasks' records."""

    __slots__ = (
        "backing_off",
        "backoffs",
        "counted",
        "early",
        "expected_s",
        "launch_failed",
        "live",
        "may_fill",
        "may_freeze",
        "number",
        "record",
        "running",
        "spec",
        "trusted",
        "unmet",
        "wants_gpus",
    )

    def __init__(
        self,
        record: JobRecord,
        live: Iterable[Task] = (),
        succeeded: Sequence[int] | None = (),
        failed: Sequence[int] = (),
    ) -> None:
        """`succeeded` and `failed` are the indices of the ended tasks that have records.

        For a job that has ended, None stands for all that did not fail.
        """
        self.record = record
        self.number = record.number
        self.respecify(record.spec)
        self._forget_runs()
        # Its `begin_at` has yet to come.
        self.early = False
        # Since a task last started well: whether a launch has failed, whether it now waits to be
        # tried again, and how often it has.
        self.launch_failed, self.backing_off, self.backoffs = False, False, 0
        # The tasks that have a record and have not ended.
        self.live = {task.id: task for task in live}
        running, held = [], []
        for task in self.live.values():
            running += [task.id.task or 0] * (task.state is State.RUNNING)
            held += [task.id.task or 0] * bool(task.held_by and task.state is State.PENDING)
        self.running = len(running)
        indices = self.spec.array.indices() if self.spec.array else 1
        bad = bitset(failed) | int.from_bytes(record.dropped, "little")
        good = indices & ~bad if succeeded is None else bitset(succeeded)
        super().__init__(indices, bitset(running), good, bad, bitset(held))
        # Dependencies not yet met, by the job that they are on.
        self.unmet: dict[int, list[Dependency]] = {}
        # What `TaskCounts` last counted for it.
        self.counted = 0, 0, 0, 0

    def respecify(self, spec: JobSpec) -> None:
        """Replaces the spec. The array's indices must stay as they are."""
        before, self.spec, self.record.spec = self.record.spec, spec, spec
        if spec.walltime_s != before.walltime_s:
            self._forget_runs()
        self.wants_gpus = devices = False
        for group in spec.request.groups:
            self.wants_gpus |= group.gpus > 0
            devices |= bool(group.devices)
        # If it also lands on one node. A frozen job would idle its devices.
        self.may_freeze = spec.freezable and not (
            self.wants_gpus or devices or spec.request.exclusive or spec.no_freeze
        )
        self.may_freeze &= not (spec.licenses or spec.reservation)
        self.may_fill = spec.filler and fill_obstacle(spec) is None

    def _forget_runs(self) -> None:
        # The runtime that the scheduler goes by, and whether backfill may too: see `learning`.
        self.expected_s = _usual_s(self.spec.walltime_s)
        self.trusted = False

    @property
    def kind(self) -> JobKind:
        return JobKind(self.record.owner.name, self.spec.name, self.wants_gpus, self.spec.program)

    @property
    def runtime_s(self) -> int | None:
        """How long a task is expected to take."""
        prediction = self.record.prediction
        return prediction.runtime_s if prediction else self.spec.walltime_s

    @property
    def longest_expected_s(self) -> float:
        """How long a running task stays on the timeline, unless it overruns."""
        walltime_s = self.spec.walltime_s
        if walltime_s and not self.trusted:
            return walltime_s
        return min(_MARGIN * self.expected_s, walltime_s or math.inf)

    @property
    def length(self) -> Length:
        return _length(self.expected_s if self.trusted else None, self.spec.walltime_s)

    @property
    def latest_start(self) -> float:
        """The last time at which it can start and still meet its deadline."""
        deadline = self.spec.deadline
        return math.inf if deadline is None else deadline - (self.runtime_s or 0)

    @property
    def ended(self) -> bool:
        return not self.waiting_count and not self.running

    @property
    def never_ready(self) -> int:
        return int.from_bytes(self.record.never_ready, "little")

    @property
    def throttled(self) -> bool:
        throttle = self.spec.array and self.spec.array.throttle
        return bool(throttle and self.running >= throttle)

    def task_id(self, index: int) -> JobId:
        return JobId(self.number, index if self.spec.array else None)

    def mask(self, job_id: JobId) -> int:
        """The tasks that an id stands for: none, if the job has no such task."""
        if job_id.task is None:
            return self.indices
        return self.indices & bit_of(job_id) if self.spec.array else 0

    def task(self, task_id: JobId) -> Task:
        """The record of a task that has not ended, made if need be."""
        if task_id not in self.live:
            self.live[task_id] = Task(task_id)
        return self.live[task_id]

    def live_tasks(self, mask: int) -> list[Task]:
        """Linear in the tasks, however large the array: one task is looked up, not searched for."""
        if mask == self.indices or not mask:
            return list(self.live.values()) if mask else []
        if mask == 1 << (highest := mask.bit_length() - 1):
            return [task] if (task := self.live.get(self.task_id(highest))) else []
        octets = mask.to_bytes(self.indices.bit_length() // 8 + 1, "little")
        indices = ((task, task.id.task or 0) for task in self.live.values())
        return [task for task, index in indices if octets[index // 8] >> index % 8 & 1]

    def startable_count(self) -> int:
        """Counts the tasks that wait only for resources, or for the array's throttle."""
        paused = self.record.held_by or self.record.refusal or self.early or self.backing_off
        if not self.waiting_count or paused or self.throttled:
            return 0
        return 0 if len(self.unmet) > len(self.gated) else self.ready_count

    def next_to_start(self) -> JobId | None:
        index = self.first_ready() if self.startable_count() else None
        return None if index is None else self.task_id(index)


# These two are cached so that the jobs of a long queue share the results' memory.
@lru_cache(maxsize=1024)
def _usual_s(walltime_s: int | None) -> float:
    return USUAL_SHARE * (walltime_s or UNKNOWN_WALLTIME_S)


@lru_cache(maxsize=1024)
def _length(trusted_s: float | None, walltime_s: int | None) -> Length:
    if trusted_s is None:
        return walltime_s or math.inf, walltime_s or math.inf
    if not walltime_s:
        return trusted_s, math.inf
    return max(trusted_s, walltime_s - MOST_OVERRUN_S), walltime_s


def fill_obstacle(spec: JobSpec) -> str | None:
    """Why the job could never run as a filler."""
    first, *others = spec.request.groups
    if spec.request.exclusive:
        return "it is exclusive"
    if spec.no_freeze:
        return "it may not be frozen"
    if spec.licenses or spec.reservation:
        return "it holds licenses" if spec.licenses else "it runs in a reservation"
    if others or (first.count > 1 and first.own_node):
        return "its parts are unlike" if others else "it spans nodes"
    if first.tmp_mib:
        return "it reserves scratch space"
    return "it asks for a named device" if first.devices else None
