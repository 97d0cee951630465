"""A job as submitted, less its script and environment, which the scheduler never needs."""

import re
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from cosched.core.errors import BadInputError
from cosched.core.request import Count, Label, Request
from cosched.core.units import MAX_DURATION_S

MAX_ARRAY_INDEX = 4_000_000
MAX_ARRAY_RANGES = 10_000
MAX_DEPENDENCIES = 10_000
MAX_WARNINGS = 100
MIN_PRIORITY, MAX_PRIORITY = -1024, 1023

JobNumber = Annotated[int, Meta(ge=0, lt=10**15)]
Index = Annotated[int, Meta(ge=0, le=MAX_ARRAY_INDEX)]
Seconds = Annotated[int, Meta(ge=1, le=MAX_DURATION_S)]
PathBytes = Annotated[bytes, Meta(min_length=1, max_length=8192)]
DependencyKind = Literal["after", "afterok", "afterany", "afternotok", "aftercorr"]

_JOB_ID = re.compile(r"(\d{1,15})(?:_(\d{1,7})|\[(\d{0,7})\])?(?:\.[A-Za-z][\w.-]*)?", re.ASCII)


class JobId(NamedTuple):
    """A job, or one task of an array."""

    job: JobNumber
    task: Index | None = None

    def __str__(self) -> str:
        return str(self.job) if self.task is None else f"{self.job}_{self.task}"

    @classmethod
    def parse(cls, text: str) -> "JobId":
        """Read `12` or `12_3`, and PBS's `12[3]`, `12[]` and `12.server`."""
        match = _JOB_ID.fullmatch(text.strip())
        task = (match[2] or match[3]) if match else None
        if not match or (task and int(task) > MAX_ARRAY_INDEX):
            raise BadInputError(f"{text!r} is not a job id; write 12, or 12_3 for an array's task")
        return cls(int(match[1]), int(task) if task else None)


class ArraySpec(Struct, frozen=True, omit_defaults=True):
    # Each is (first, last, step), with `last` included. They may overlap.
    ranges: Annotated[
        tuple[tuple[Index, Index, Count], ...], Meta(min_length=1, max_length=MAX_ARRAY_RANGES)
    ]
    throttle: Count | None = None

    def __post_init__(self) -> None:
        if any(first > last for first, last, _ in self.ranges):
            raise ValueError("an array's range ends before it starts")
        if sum(len(range(a, b + 1, step)) for a, b, step in self.ranges) > 2 * MAX_ARRAY_INDEX:
            raise ValueError("an array's ranges repeat too many indices")

    def __contains__(self, index: int) -> bool:
        return any(index in range(first, last + 1, step) for first, last, step in self.ranges)

    def indices(self) -> int:
        """The indices as a bitset, so that a million tasks cost 125 kB."""
        digits = bytearray(b"0") * (max(last for _, last, _ in self.ranges) + 1)
        for first, last, step in self.ranges:
            digits[first : last + 1 : step] = b"1" * len(range(first, last + 1, step))
        return int(digits[::-1], 2)


class Dependency(Struct, frozen=True):
    kind: DependencyKind
    on: JobId


class WarningSignal(Struct, frozen=True):
    """Sent to the job's main process some time before its walltime ends."""

    number: Annotated[int, Meta(ge=1, le=64)]
    before_s: Seconds


class JobSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: Label
    request: Request = Request()
    walltime_s: Seconds | None = None
    warning_signal: WarningSignal | None = None
    priority: Annotated[int, Meta(ge=MIN_PRIORITY, le=MAX_PRIORITY)] = 0
    array: ArraySpec | None = None
    dependencies: Annotated[tuple[Dependency, ...], Meta(max_length=MAX_DEPENDENCIES)] = ()
    hold: bool = False
    # Run it again if a node fails under it.
    requeue: bool = False
    # It may be stopped and requeued for a GPU job, or for one of higher priority.
    preemptible: bool = False
    filler: bool = False
    no_freeze: bool = False
    queue: Label | None = None
    account: Label | None = None
    workdir: PathBytes = b"/"
    # Absolute patterns: see `expand_path`. With no `stderr`, both streams go to `stdout`.
    stdout: PathBytes = b"/dev/null"
    stderr: PathBytes | None = None
    warnings: Annotated[
        tuple[Annotated[str, Meta(max_length=1000)], ...], Meta(max_length=MAX_WARNINGS)
    ] = ()


def expand_path(pattern: bytes, job_id: JobId) -> bytes:
    """Fill in `%j` (the job's number), `%a` (the task's index, or 0) and `%%`."""
    values = {b"j": b"%d" % job_id.job, b"a": b"%d" % (job_id.task or 0), b"%": b"%"}
    return re.sub(rb"%([ja%])", lambda match: values[match[1]], pattern)
