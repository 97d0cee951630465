"""A node's stored record, its allocations, and what its agent has reported."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from cosched.core.resources.core_selection import Topology
from cosched.core.resources.free_resources import NO_LABELS, FreeResources
from cosched.core.state.job import Job
from cosched.core.state.start_faults import StartFault
from cosched.model.attempt import AllocatedResources, AttemptId, Inventory
from cosched.model.findings import Health, NodeFindings, RebootStatus
from cosched.model.hardware import Hardware, shared_cores
from cosched.model.job import DrainOrder, JobKind, Task
from cosched.model.lease import Lease
from cosched.model.request import WHOLE_GPU, milli_holding

_MOST_TIMES_REMEMBERED = 32
_EXPECTED_AT = attrgetter("expected_at")


class Interference(Struct, frozen=True):
    """The interference guard's finding that jobs like `neighbour` slow jobs like `owner`."""

    owner: JobKind
    neighbour: JobKind
    slowdown: float
    at: float


class Shortfall(Struct, frozen=True):
    """A node has come back with less hardware than it had."""

    # Its GPUs, cores and MiB before.
    had: tuple[int, int, int]
    reason: str


class Reboot(Struct, frozen=True):
    """An administrator's request. The node is drained until it has another incarnation."""

    reason: str
    asked_at: float
    incarnation: str
    then_resume: bool = False


class NodeRecord(Struct, omit_defaults=True):
    name: str
    hardware: Hardware
    # What other nodes' MPI processes call it.
    address: str
    # Changes when the node reboots or loses its spool, and so its memory of what it started.
    incarnation: str
    drain_reason: str | None = None
    # The interference found on this node. It holds for every node.
    clashes: tuple[Interference, ...] = ()
    lease: Lease | None = None
    start_faults: tuple[StartFault, ...] = ()
    # An administrator has set it down while it was unreachable, so it is off. It is drained too.
    down: bool = False
    # While it is silent with jobs on it: when it was last heard from.
    last_word_at: float | None = None
    shortfall: Shortfall | None = None
    # How often an administrator has resumed it.
    resumes: int = 0
    reboot: Reboot | None = None
    drain_order: DrainOrder | None = None


@dataclass(slots=True, eq=False)
class NodeAllocation:
    """An attempt on one node. Change one only inside `Cluster.changing`."""

    job: Job
    task: Task
    share: AllocatedResources
    # It has borrowed cores, and may be frozen or moved to give them back.
    freezable: bool = False
    # It is frozen for the sake of a job that it slows, so it does not resume before it must.
    apart: bool = False
    # How often it has been moved for starving, and the earliest time for the next such move.
    escapes: int = 0
    escape_at: float = 0
    # The last `Assign` that the agent has confirmed: 0 once it runs, and -1 before.
    confirmed: int = -1
    # The number of the last `Adjust` that it has confirmed.
    adjusted: int = 0
    # Its end on the timeline, and what it adds to its owner's backlog.
    expected_at: float = -math.inf
    work_s: float = 0

    @property
    def frozen(self) -> bool:
        """A frozen allocation's share still names its last cores, but it holds none."""
        return self.task.frozen_at is not None and not self.task.keeps_cores

    @property
    def walltime_s(self) -> int | None:
        return self.task.walltime_s(self.job.spec)

    @property
    def held_cores(self) -> tuple[int, ...]:
        return () if self.frozen or self.share.filling else self.share.cores

    @property
    def borrowed(self) -> int:
        """How many of its cores may be taken back."""
        return self.share.borrowed if self.freezable else 0

    @property
    def awaits_thaw(self) -> bool:
        """Whether it is frozen, and gets the next cores that come free."""
        return self.frozen and not (self.share.filling or self.apart or self.task.suspended)

    @property
    def gives_way(self) -> bool:
        """Whether it gives way to a GPU job: as a filler, or by being frozen or requeued."""
        evictable = self.job.spec.preemptible and not self.job.wants_gpus
        return self.share.filling or self.freezable or (evictable and not self.task.suspended)

    @property
    def ends_at(self) -> float:
        """When its walltime ends. A filler, or a job that is being stopped, counts as over."""
        if self.task.verdict is not None or self.share.filling:
            return -math.inf
        if self.task.suspended:
            return math.inf
        return self._began_at + (self.walltime_s or math.inf) * self.share.stretch

    @property
    def _began_at(self) -> float:
        """Its start, moved on by the time that does not count against its walltime."""
        task = self.task
        began_at = (task.started_at or 0) + task.frozen_s + task.filled_s
        if task.frozen_at is not None and task.resumes_by is not None:
            began_at += task.resumes_by - task.frozen_at
        return began_at

    def walltime_left_s(self, now: float) -> float:
        ran_s = self.task.running_for(now) - self.task.filled_s
        return max(1, (self.walltime_s or math.inf) * self.share.stretch - ran_s)

    def expected_end(self, now: float) -> float:
        """When it should have ended. One that has overrun is expected to run as long again."""
        began_at, expected_s = self._began_at, self.job.longest_expected_s
        if self.task.adjustment:
            expected_s = self.task.adjustment.walltime_s or expected_s
        ran_s = max(now, self.task.resumes_by or now) - began_at
        return min(self.ends_at, began_at + (expected_s if ran_s < expected_s else 2 * ran_s))

    def take(self, share: AllocatedResources, now: float) -> None:
        """Replaces the share of a single-node job."""
        task = self.task
        if self.share.filling and not share.filling:
            task.filled_s = task.running_for(now)
        self.share, task.shares = share, (share,)

    def count_in(self, resources: FreeResources, sign: int) -> None:
        """Subtracts this allocation from `resources`, or with a sign of -1 gives it back."""
        share = self.share
        cores, memory_mib = sign * len(share.cores), sign * share.memory_mib
        evictable = self.job.spec.preemptible and not self.job.wants_gpus
        resources.jobs += sign
        resources.memory_mib -= memory_mib
        resources.tmp_mib -= sign * share.tmp_mib
        if share.filling:
            return
        resources.evictable_mib += memory_mib if evictable else 0
        if not self.frozen:
            resources.cores -= cores
            if self.freezable:
                resources.freezable_cores += sign * self.borrowed
            elif evictable:
                resources.evictable_cores += cores
        resources.add_gpus(share.gpu_milli, -sign)
        if share.devices:
            others = resources.devices.difference(share.devices)
            resources.devices = others if sign > 0 else others.union(share.devices)


class Node:
    def __init__(self, record: NodeRecord) -> None:
        self.record = record
        # `Cluster.install` sets them.
        self.labels = NO_LABELS
        self.allocs: dict[AttemptId, NodeAllocation] = {}
        self.connected = False
        # Attempts that the agent still runs, although the daemon has written them off.
        self.written_off: set[AttemptId] = set()
        # Why each of these GPUs cannot take jobs, by UUID.
        self.gpu_faults: dict[str, str] = {}
        self.health: Health | None = None
        self.reboot_status: RebootStatus | None = None
        # What its agent has measured: idle cores and GPUs, and interference.
        self.findings = NodeFindings()
        # Since a job last started well here: the failed starts, and whose jobs failed for them.
        self.faults_in_a_row = 0
        self.failed_users: set[str] = set()
        self.obeys_permits = self.obeys_adjustments = False
        # The time of its agent's latest message, and the uptime at which it was found silent.
        self.heard_at: float | None = None
        self.silent_since: float | None = None
        # The fence command is running. The note says so, or how it failed.
        self.fencing, self.fence_note = False, ""
        # Attempts that have yet to release cores. Nothing starts or thaws here until they have.
        self.yielding: set[AttemptId] = set()
        # Its latest whole inventory, if that needed no orders and nothing here has changed since.
        self.agreed: Inventory | None = None
        self._busy_until: float | None = None
        self._freed_by: tuple[float, int] | None = None
        self._first_walltime_end: float | None = None
        self.recount()

    @property
    def drain_reason(self) -> str | None:
        """Why it is drained: by an order, or for as long as a check fails."""
        record, health = self.record, self.health
        if record.reboot:
            return "; ".join(
                filter(None, (self._reboot_reason(record.reboot), record.drain_reason))
            )
        if record.drain_reason is not None:
            return record.drain_reason
        if record.shortfall:
            return record.shortfall.reason
        if health is None or health.problem is None:
            return None
        return (health.problem or None) if health.resumes == record.resumes else Health.CHECKING

    @property
    def reboot_phase(self) -> Literal["requested", "issued", "failed"] | None:
        reboot, status = self.record.reboot, self.reboot_status
        if reboot is None:
            return None
        if status is None or status.request != reboot.asked_at:
            return "requested" if self.connected or self.allocs else "issued"
        return "failed" if status.problem and self.connected else "issued"

    def _reboot_reason(self, reboot: Reboot) -> str:
        if self.reboot_status and self.reboot_phase == "failed":
            return f"{reboot.reason}, but its reboot program {self.reboot_status.problem}"
        phase = "rebooting" if self.reboot_phase == "issued" else "to be rebooted"
        return f"{phase}: {reboot.reason}"

    @property
    def state(self) -> str:
        power = self.record.lease.power if self.record.lease else "on"
        if power in ("off", "starting", "stopping"):
            return power
        if not self.connected:
            return "unreachable"
        if self.drain_reason is not None or power == "retiring":
            return "draining" if self.allocs else "drained"
        return "cleaning" if self.written_off or self.fencing else "up"

    def fillers(self) -> list[NodeAllocation]:
        return [alloc for alloc in self.allocs.values() if alloc.share.filling]

    def without(self, allocs: Iterable[NodeAllocation]) -> FreeResources:
        """Returns what is free once these allocations have ended."""
        free = self.resources.copy()
        for alloc in allocs:
            alloc.count_in(free, -1)
        self.keep_to_hardware(free)
        return free

    def free_at(self, at: float, *, by_walltimes: bool = False) -> FreeResources:
        """Returns what the jobs that run now leave free at a later time."""
        if (free := self._future.get((at, by_walltimes))) is None:
            allocs = self.allocs.values()
            if by_walltimes:
                free = self.without([alloc for alloc in allocs if alloc.ends_at <= at])
            else:
                free = self.without([alloc for alloc in allocs if alloc.expected_at <= at])
            if len(self._future) >= _MOST_TIMES_REMEMBERED:
                self._future.clear()
            self._future[at, by_walltimes] = free
        return free

    def cores_freed_by(self, at: float) -> int:
        """Returns the cores that walltimes free by then, less those that frozen jobs wait for."""
        if self._freed_by is None or self._freed_by[0] != at:
            allocs = self.allocs.values()
            ending = sum([len(alloc.held_cores) for alloc in allocs if alloc.ends_at <= at])
            owed = sum([len(alloc.share.cores) for alloc in allocs if alloc.awaits_thaw])
            self._freed_by = at, max(0, ending - owed)
        return self._freed_by[1]

    @property
    def busy_until(self) -> float:
        """When the last of its jobs is expected to end."""
        if self._busy_until is None:
            self._busy_until = max([-math.inf, *map(_EXPECTED_AT, self.allocs.values())])
        return self._busy_until

    @property
    def first_walltime_end(self) -> float:
        if self._first_walltime_end is None:
            self._first_walltime_end = min([math.inf, *(a.ends_at for a in self.allocs.values())])
        return self._first_walltime_end

    def forget_future(self) -> None:
        """Call when an allocation's end has changed."""
        self._future.clear()
        self._busy_until = self._freed_by = self._first_walltime_end = None

    def recount(self) -> None:
        """Rebuilds the free resources, since a share may name hardware that the node has lost."""
        self._future: dict[tuple[float, bool], FreeResources] = {}
        self.forget_future()
        hardware = self.record.hardware
        self.topology = Topology(hardware)
        _, self.cores = shared_cores(hardware.cores)
        self.free_cores = set(self.cores)
        self.resources = FreeResources.empty(self.record.name, hardware, self.labels)
        foreign = self.findings.foreign_gpu_mib
        # Thousandths of each device that are faulty, or held by processes outside any job.
        self.withheld = {
            gpu.uuid: milli_holding(foreign[gpu.uuid], gpu)
            for gpu in hardware.gpus
            if gpu.uuid in foreign
        } | dict.fromkeys(self.gpu_faults, WHOLE_GPU)
        self.resources.add_gpus(self.withheld, -1)
        self._gpus = self.resources.gpu_milli
        self._devices = self.resources.devices
        for alloc in self.allocs.values():
            self.count_in(alloc, 1)

    def count_in(self, alloc: NodeAllocation, sign: int) -> None:
        resources = self.resources = self.resources.copy()
        self.forget_future()
        alloc.count_in(resources, sign)
        if sign > 0:
            # A new set, since one never gives back the memory of its largest size.
            self.free_cores = self.free_cores.difference(alloc.held_cores)
        else:
            self.free_cores.update(self.cores.intersection(alloc.held_cores))
        if self.withheld:
            # A device may be short of what was promised, so giving back is not a plain sum.
            resources.gpu_milli = self._gpus
            for other in self.allocs.values():
                resources.add_gpus({} if other.share.filling else other.share.gpu_milli, -1)
        resources.cores = len(self.free_cores)
        self.keep_to_hardware(resources)

    def keep_to_hardware(self, resources: FreeResources) -> None:
        """Removes failed and missing devices, which do not come free when their job ends."""
        most = self._gpus
        if self.withheld or not resources.gpu_milli.keys() <= most.keys():
            free = resources.gpu_milli.items()
            resources.gpu_milli = {u: min(m, most[u]) for u, m in free if u in most}
        if resources.devices:
            resources.devices &= self._devices
