"""One try at running a task: what it is given on each node, and how it ends there."""

from typing import Literal, NamedTuple

from msgspec import Struct

from cosched.core.hardware import Device
from cosched.core.spec import JobId


class AttemptId(NamedTuple):
    task: JobId
    number: int

    def __str__(self) -> str:
        return f"{self.task}.{self.number}"

    @classmethod
    def parse(cls, text: str) -> "AttemptId":
        task, _, number = text.rpartition(".")
        return cls(JobId.parse(task), int(number))


class Share(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An attempt's part of one node."""

    node: str
    ranks: int
    threads_per_rank: int
    cores: tuple[int, ...]
    memory_mib: int
    # Thousandths of each device, by UUID.
    gpu_milli: dict[str, int] = {}
    devices: tuple[Device, ...] = ()
    # Only the memory is its own. The cores and GPUs are other jobs', or nobody's.
    filling: bool = False


# `stuck` means that a process has outlived SIGKILL for a long time.
Phase = Literal["starting", "running", "stuck"]

Cause = Literal[
    "exited",
    "stopped",  # on the daemon's order
    "timeout",
    "out_of_memory",
    "user_fault",  # it could not start, and would not elsewhere
    "node_fault",  # it could not start here; none of the job's code has run
    "evicted",  # the agent sent it back to the queue, and nobody is at fault
    "idle",  # it left its GPUs idle for longer than the site allows
    "lost",  # it may have run, and nobody saw it end
]


class Measured(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an attempt used, from samples a second apart. None is unknown."""

    # The most that it kept busy over one sample.
    peak_cores: float | None = None
    # The mean over time and over its GPUs.
    gpu_utilisation_percent: float | None = None
    # The most on any one device.
    peak_gpu_memory_mib: int | None = None
    # How many of its devices it ever computed on.
    gpus_used: int | None = None


class Ending(Struct, frozen=True, omit_defaults=True):
    """An agent's word that no process of the attempt is left on its node."""

    cause: Cause
    # As a shell reports it: 128 plus the number of a fatal signal.
    exit_code: int | None = None
    message: str = ""
    cpu_s: float = 0
    peak_memory_mib: int = 0
    # How long ago it ended. A duration needs no agreement between the nodes' clocks.
    age_s: float = 0
    measured: Measured = Measured()


class Inventory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Attempts that an agent knows of. An ending is repeated until the daemon says `Forget`."""

    live: tuple[tuple[AttemptId, Phase], ...] = ()
    ended: tuple[tuple[AttemptId, Ending], ...] = ()
    # For a live attempt that has had any, the number of the last `Assign` carried out.
    assigned: tuple[tuple[AttemptId, int], ...] = ()
