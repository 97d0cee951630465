"""Which cores, GPUs and devices of a node a job gets."""

from collections import Counter, defaultdict
from collections.abc import Collection

from cosched.core.attempt import Share
from cosched.core.hardware import Core, Device, Gpu
from cosched.core.request import Group
from cosched.core.room import Room


def carve(room: Room, group: Group, chunks: int) -> Share:
    """Choose ids for `chunks` of the group, which the room must be able to hold."""
    pieces = _choose_gpus(room, group, chunks * group.gpus)
    gpu_milli = {gpu.uuid: count * group.gpu_milli for gpu, count in Counter(pieces).items()}
    devices: list[Device] = []
    for kind, count in group.devices:
        of_kind = [d for d in room.hardware.devices if d.kind == kind and d in room.devices]
        devices += of_kind[: chunks * count]
    return Share(
        node=room.node,
        ranks=chunks * group.ranks,
        threads_per_rank=group.threads_per_rank,
        cores=_choose_cores(room, chunks * group.cores, pieces),
        memory_mib=chunks * (group.memory_mib or 0),
        gpu_milli=gpu_milli,
        devices=tuple(devices),
    )


def _choose_gpus(room: Room, group: Group, count: int) -> list[Gpu]:
    """One entry for each GPU or share: the fullest device first, then one with cores nearby."""
    left = {gpu: room.gpu_milli[gpu.uuid] for gpu in room.gpus_for(group)} if count else {}
    chosen: list[Gpu] = []

    def rank(gpu: Gpu) -> tuple[int, bool, bool]:
        beside = sum(other.near_cores == gpu.near_cores for other in chosen)
        cores_near = len(room.cores.intersection(gpu.near_cores))
        starved = cores_near * group.gpus < (beside + 1) * group.cores
        return left[gpu], starved, not beside

    for _ in range(count):
        best = min((gpu for gpu, milli in left.items() if milli >= group.gpu_milli), key=rank)
        left[best] -= group.gpu_milli
        chosen.append(best)
    return chosen


def _choose_cores(room: Room, count: int, gpus: list[Gpu]) -> tuple[int, ...]:
    """Each GPU's neighbourhood gives its part of the cores; the rest come from anywhere."""
    picker = _CorePicker(room)
    chosen: list[int] = []
    served = 0
    for near_cores, pieces in Counter(gpu.near_cores for gpu in gpus).items():
        served += pieces
        chosen += picker.take(count * served // len(gpus) - len(chosen), set(near_cores))
    chosen += picker.take(count - len(chosen), room.cores)
    return tuple(sorted(chosen))


class _CorePicker:
    def __init__(self, room: Room) -> None:
        self._free = [core for core in room.hardware.cores if core.id in room.cores]
        self._threads = Counter(core.physical for core in room.hardware.cores)
        free_gpus = (gpu for gpu in room.hardware.gpus if room.gpu_milli.get(gpu.uuid))
        self._near_free_gpus = {core for gpu in free_gpus for core in gpu.near_cores}

    def take(self, count: int, within: Collection[int]) -> list[int]:
        """Up to `count` cores, from as few NUMA nodes as will do."""
        domains: dict[int, list[Core]] = defaultdict(list)
        for core in self._free:
            if core.id in within:
                domains[core.numa].append(core)
        taken: list[int] = []
        while domains and (wanted := count - len(taken)) > 0:
            _, numa = min((self._rank(cores, wanted), numa) for numa, cores in domains.items())
            taken += self._within_domain(domains.pop(numa), wanted)
        gone = set(taken)
        self._free = [core for core in self._free if core.id not in gone]
        return taken

    def _rank(self, cores: list[Core], count: int) -> tuple[int, bool, bool, int]:
        whole, _ = self._physical(cores)
        enough_whole = not whole or sum(map(len, whole)) >= count - count % len(whole[0])
        splits_cores = not enough_whole or (not whole and count > 1)
        crowds_gpu = any(core.id in self._near_free_gpus for core in cores)
        return max(0, count - len(cores)), splits_cores, crowds_gpu, len(cores)

    def _within_domain(self, cores: list[Core], count: int) -> list[int]:
        """Whole physical cores first. A remainder goes to a core that is already split."""
        whole, split = self._physical(cores)
        taken: list[int] = []
        spare: list[int] = []
        for threads in whole:
            (taken if len(taken) + len(threads) <= count else spare).extend(threads)
        return [*taken, *split, *spare][:count]

    def _physical(self, cores: list[Core]) -> tuple[list[list[int]], list[int]]:
        """The physical cores whose threads are all among `cores`, and the other threads."""
        by_physical: dict[int, list[int]] = defaultdict(list)
        for core in cores:
            by_physical[core.physical].append(core.id)
        whole: list[list[int]] = []
        split: list[int] = []
        for physical, threads in by_physical.items():
            if len(threads) == self._threads[physical]:
                whole.append(threads)
            else:
                split += threads
        return whole, split
