"""The unpromised part of one node, and how much of a request it holds."""

import re
from dataclasses import dataclass
from functools import lru_cache

from cosched.core.attempt import Share
from cosched.core.hardware import Device, Gpu, Hardware
from cosched.core.request import WHOLE_GPU, Group


@dataclass(slots=True)
class Room:
    node: str
    hardware: Hardware
    cores: set[int]
    memory_mib: int
    gpu_milli: dict[str, int]
    devices: set[Device]

    @classmethod
    def empty(cls, node: str, hardware: Hardware) -> "Room":
        cores = {core.id for core in hardware.cores}
        gpu_milli = {gpu.uuid: WHOLE_GPU for gpu in hardware.gpus}
        return cls(node, hardware, cores, hardware.memory_mib, gpu_milli, set(hardware.devices))

    def copy(self) -> "Room":
        cores, gpu_milli, devices = set(self.cores), dict(self.gpu_milli), set(self.devices)
        return Room(self.node, self.hardware, cores, self.memory_mib, gpu_milli, devices)

    @property
    def unused(self) -> bool:
        whole = self.hardware
        return len(self.cores) == len(whole.cores) and self.memory_mib == whole.memory_mib

    def take(self, share: Share) -> None:
        """A share may name hardware that the node has since lost."""
        self.cores.difference_update(share.cores)
        self.memory_mib -= share.memory_mib
        self.devices.difference_update(share.devices)
        for uuid, milli in share.gpu_milli.items():
            if uuid in self.gpu_milli:
                self.gpu_milli[uuid] -= milli

    def gpus_for(self, group: Group) -> list[Gpu]:
        """The devices of the right model that have room for one of the group's GPUs."""
        return [
            gpu
            for gpu in self.hardware.gpus
            if self.gpu_milli.get(gpu.uuid, 0) >= group.gpu_milli
            and (group.gpu_model is None or model_matches(group.gpu_model, gpu.model))
        ]

    def supply(self, group: Group) -> dict[str, int]:
        """How much there is of each resource that `demand` lists."""
        amounts = {"cores": len(self.cores), "memory": max(0, self.memory_mib)}
        if group.gpus:
            pieces = (self.gpu_milli[gpu.uuid] // group.gpu_milli for gpu in self.gpus_for(group))
            amounts["GPUs"] = sum(pieces)
        for kind, _ in group.devices:
            amounts[f"{kind} devices"] = sum(device.kind == kind for device in self.devices)
        return amounts

    def capacity(self, group: Group) -> int:
        """How many of the group's chunks fit, whatever its layout."""
        if group.host not in (None, self.node):
            return 0
        supply = self.supply(group)
        return min(supply[resource] // amount for resource, amount in demand(group).items())


@lru_cache(maxsize=4096)
def demand(group: Group) -> dict[str, int]:
    """What one chunk takes, by the name that explanations give each resource."""
    amounts = {"GPUs": group.gpus, "cores": group.cores, "memory": group.memory_mib or 0}
    amounts |= {f"{kind} devices": count for kind, count in group.devices}
    return {resource: amount for resource, amount in amounts.items() if amount}


@lru_cache(maxsize=4096)
def model_matches(wanted: str, model: str) -> bool:
    """Whole words in any case, so `a100` finds `NVIDIA A100-SXM4-40GB` and `a10` does not."""

    def words(text: str) -> str:
        return " " + " ".join(re.findall(r"[^\W_]+", text.lower())) + " "

    return words(wanted) in words(model)
