"""A node: what is stored about it, and what its agent has said since the daemon started."""

from dataclasses import dataclass, field

from msgspec import Struct

from cosched.core.attempt import AttemptId, Share
from cosched.core.hardware import Hardware
from cosched.core.room import Room


class NodeRecord(Struct, omit_defaults=True):
    name: str
    hardware: Hardware
    # What other nodes' MPI processes call it.
    address: str
    # Changes when the node reboots or loses its spool, and so its memory of what it started.
    incarnation: str
    drain_reason: str | None = None


@dataclass(slots=True)
class Node:
    record: NodeRecord
    shares: dict[AttemptId, Share] = field(default_factory=dict)
    connected: bool = False
    # Attempts that run here although the daemon has written them off.
    strays: set[AttemptId] = field(default_factory=set)
    # Why each of these GPUs cannot take jobs, by UUID.
    gpu_faults: dict[str, str] = field(default_factory=dict)
    launch_faults_in_a_row: int = 0

    @property
    def state(self) -> str:
        if not self.connected:
            return "unreachable"
        if self.record.drain_reason is not None:
            return "draining" if self.shares else "drained"
        return "cleaning" if self.strays else "up"

    def room(self) -> Room:
        room = Room.empty(self.record.name, self.record.hardware)
        for uuid in self.gpu_faults:
            room.gpu_milli.pop(uuid, None)
        for share in self.shares.values():
            room.take(share)
        return room
