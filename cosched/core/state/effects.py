"""The core's output: records for its driver to store, and orders to send only after that."""

from msgspec import Struct

from cosched.core.state.fairshare import Usage
from cosched.core.state.node import NodeRecord
from cosched.model.attempt import Adjustment, AllocatedResources, AttemptId
from cosched.model.job import JobRecord, Task
from cosched.model.spec import JobId, SignalTarget


class _Order(Struct, frozen=True):
    node: str
    attempt: AttemptId


class Launch(_Order, frozen=True):
    job: JobRecord
    shares: tuple[AllocatedResources, ...]
    # It may be paused, to test whether it slows another job.
    yields: bool = False


class Stop(_Order, frozen=True):
    reason: str
    # With only a short grace: it is a filler, and in another job's way.
    hurry: bool = False
    # With no grace at all: it has been written off, and another attempt may be running.
    at_once: bool = False


class Extend(_Order, frozen=True):
    """The attempt's longer permit is stored. `until` is by the node's clock."""

    until: float


class Assign(_Order, frozen=True):
    """Sets an attempt's cores, or with None freezes it. Only the highest number counts."""

    number: int
    cores: tuple[int, ...] | None
    reason: str
    filling: bool = False


class Adjust(_Order, frozen=True):
    adjustment: Adjustment
    # The share's factor on the walltime.
    stretch: float


class Forget(_Order, frozen=True):
    """The attempt's ending is stored, so the agent may drop it."""


class Signal(_Order, frozen=True):
    """Goes to the batch host. Unlike the other orders it is sent once, and so may be lost."""

    number: int
    target: SignalTarget


Order = Launch | Assign | Adjust | Stop | Extend | Forget | Signal


class Effects(Struct):
    jobs: dict[int, JobRecord] = {}
    # Changes to jobs that have ended. They are only stored, or the jobs would end a second time.
    amended: dict[int, JobRecord] = {}
    tasks: dict[JobId, Task] = {}
    # None removes the node.
    nodes: dict[str, NodeRecord | None] = {}
    usage: dict[str, Usage] = {}
    orders: list[Order] = []
