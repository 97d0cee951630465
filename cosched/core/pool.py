"""Rooms, indexed by bitsets so that placement looks only at nodes that might do."""

import re
from collections.abc import Iterator

from cosched.core.fragmentation import Gap, Mix
from cosched.core.job import set_bits
from cosched.core.request import Group
from cosched.core.room import Room


def natural_order(name: str) -> str:
    """A sort key that puts n2 before n10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


class Pool:
    """Its rooms must not be changed in place."""

    def __init__(self, mix: Mix) -> None:
        self.rooms: dict[str, Room] = {}
        self._mix = mix
        self._number([])

    def put(self, room: Room) -> None:
        self.remove(room.node)
        if room.node not in self._positions:
            self._positions[room.node] = len(self._names)
            self._names.append(room.node)
            self._in_order = False
        bit = 1 << self._positions[room.node]
        self.rooms[room.node] = room
        self.cores += room.cores
        self.gpu_milli += sum(room.gpu_milli.values())
        if room.cores > 0:
            self.with_cores[room.node] = room
        if room.gpu_milli:
            self.with_gpus[room.node] = room
            gap = self._gaps[room.node] = room.gap()
            self._by_gap[gap] = self._by_gap.get(gap, 0) | bit
        else:
            index = self._by_cores[bool(room.hardware.gpus)]
            index[room.cores] = index.get(room.cores, 0) | bit

    def remove(self, node: str) -> None:
        room = self.rooms.pop(node, None)
        if room is None:
            return
        self.cores -= room.cores
        self.gpu_milli -= sum(room.gpu_milli.values())
        self.with_cores.pop(node, None)
        bit = 1 << self._positions[node]
        if self.with_gpus.pop(node, None):
            gap = self._gaps.pop(node)
            if others := self._by_gap.pop(gap) ^ bit:
                self._by_gap[gap] = others
        else:
            index = self._by_cores[bool(room.hardware.gpus)]
            if others := index.pop(room.cores) ^ bit:
                index[room.cores] = others

    def candidates(self, group: Group, tightest_first: bool) -> Iterator[Room]:
        """Rooms that may hold a chunk, best first.

        CPU work goes to nodes without GPUs, and then to those whose GPUs are all busy. Beside free
        GPUs, any work goes where it leaves them most usable.
        """
        if group.host is not None:
            yield from [self.rooms[group.host]] if group.host in self.rooms else []
            return
        if not self._in_order:
            self._number(self._names)
        for index in () if group.gpus else self._by_cores:
            for free in sorted(index, reverse=not tightest_first):
                if free >= group.cores:
                    yield from self._rooms_of(index[free])
        cost = self._mix.cost
        direction = 1 if tightest_first else -1
        ranked = [
            (found[0], direction * gap.cores, nodes & -nodes, nodes)
            for gap, nodes in self._by_gap.items()
            if gap.cores >= group.cores and (found := cost(gap, group))
        ]
        for *_, nodes in sorted(ranked):
            yield from self._rooms_of(nodes)

    def _rooms_of(self, nodes: int) -> Iterator[Room]:
        return (self.rooms[self._names[position]] for position in set_bits(nodes))

    def _number(self, names: list[str]) -> None:
        """Bits follow the names' order, so a tie does not depend on which node connected first."""
        self._names = sorted(names, key=natural_order)
        self._positions = {name: position for position, name in enumerate(self._names)}
        self._in_order = True
        # Free in all, and the rooms that have any.
        self.cores = self.gpu_milli = 0
        self.with_cores: dict[str, Room] = {}
        self.with_gpus: dict[str, Room] = {}
        # Nodes with no free GPU, by free cores: those that have no GPUs at all, then the others.
        self._by_cores: tuple[dict[int, int], dict[int, int]] = {}, {}
        self._by_gap: dict[Gap, int] = {}
        self._gaps: dict[str, Gap] = {}
        rooms, self.rooms = self.rooms, {}
        for name in filter(rooms.__contains__, self._names):
            self.put(rooms[name])
