"""A node: what is stored about it, who is on it, and what its agent has said."""

import math
from dataclasses import dataclass

from msgspec import Struct

from cosched.core.attempt import AttemptId, Share
from cosched.core.cores import Topology
from cosched.core.hardware import Hardware
from cosched.core.job import Job, Task
from cosched.core.room import Room


class NodeRecord(Struct, omit_defaults=True):
    name: str
    hardware: Hardware
    # What other nodes' MPI processes call it.
    address: str
    # Changes when the node reboots or loses its spool, and so its memory of what it started.
    incarnation: str
    drain_reason: str | None = None


@dataclass(slots=True, eq=False)
class Tenant:
    """An attempt on one node. Change one only inside `Cluster.changing`."""

    job: Job
    task: Task
    share: Share
    # It may be frozen or moved for a GPU job.
    freezable: bool = False
    # It is frozen, and has been for so long that it goes before GPU jobs.
    overdue: bool = False
    # The last `Assign` that the agent has confirmed: 0 once it runs, and -1 before.
    confirmed: int = -1

    @property
    def frozen(self) -> bool:
        """Its share still names its last cores, but it holds none."""
        return self.task.frozen_at is not None

    @property
    def ends_at(self) -> float:
        """By its walltime. A job that is being stopped counts as over."""
        task, walltime_s = self.task, self.job.spec.walltime_s
        if task.verdict is not None:
            return -math.inf
        return (task.started_at or 0) + task.frozen_s + (walltime_s or math.inf)

    def count_in(self, room: Room, sign: int) -> None:
        """Take this tenant's share from the room, or with a sign of -1 give it back."""
        share = self.share
        cores, memory_mib = sign * len(share.cores), sign * share.memory_mib
        evictable = self.job.spec.preemptible and not self.job.wants_gpus
        room.jobs += sign
        room.memory_mib -= memory_mib
        room.evictable_mib += memory_mib if evictable else 0
        if self.task.frozen_at is not None:
            room.owed_cores += cores
            room.overdue_cores += cores if self.overdue else 0
        else:
            room.cores -= cores
            if self.freezable:
                room.freezable_cores += cores
            elif evictable:
                room.evictable_cores += cores
        room.add_gpus(share.gpu_milli, -sign)
        if share.devices:
            others = room.devices.difference(share.devices)
            room.devices = others if sign > 0 else others.union(share.devices)


class Node:
    def __init__(self, record: NodeRecord) -> None:
        self.record = record
        self.tenants: dict[AttemptId, Tenant] = {}
        self.connected = False
        # Attempts that run here although the daemon has written them off.
        self.strays: set[AttemptId] = set()
        # Why each of these GPUs cannot take jobs, by UUID.
        self.gpu_faults: dict[str, str] = {}
        self.launch_faults_in_a_row = 0
        # Tenants that have yet to let go of cores. Nothing starts or thaws here until they have.
        self.yielding: set[AttemptId] = set()
        self.recount()

    @property
    def state(self) -> str:
        if not self.connected:
            return "unreachable"
        if self.record.drain_reason is not None:
            return "draining" if self.tenants else "drained"
        return "cleaning" if self.strays else "up"

    def recount(self) -> None:
        """From scratch, since a share may name hardware that the node has since lost."""
        hardware = self.record.hardware
        self.topology = Topology(hardware)
        self.free_cores = {core.id for core in hardware.cores}
        self.room = Room.empty(self.record.name, hardware)
        self.room.add_gpus({uuid: self.room.gpu_milli.get(uuid, 0) for uuid in self.gpu_faults}, -1)
        self.cores = frozenset(self.free_cores)
        self._gpus = frozenset(self.room.gpu_milli)
        self._devices = self.room.devices
        for tenant in self.tenants.values():
            self.count_in(tenant, 1)

    def count_in(self, tenant: Tenant, sign: int) -> None:
        room = self.room = self.room.copy()
        tenant.count_in(room, sign)
        if not tenant.frozen:
            if sign > 0:
                self.free_cores.difference_update(tenant.share.cores)
            else:
                self.free_cores.update(self.cores.intersection(tenant.share.cores))
        room.cores = len(self.free_cores)
        self.keep_to_hardware(room)

    def keep_to_hardware(self, room: Room) -> None:
        """A device that has failed or gone under a job does not come free when the job ends."""
        if not self._gpus.issuperset(room.gpu_milli):
            room.gpu_milli = {u: milli for u, milli in room.gpu_milli.items() if u in self._gpus}
        if room.devices:
            room.devices &= self._devices
