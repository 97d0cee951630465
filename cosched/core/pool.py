"""Rooms, indexed by bitsets so that placement looks only at nodes that might do."""

import re
from collections.abc import Iterator

from cosched.core.job import set_bits
from cosched.core.request import Group
from cosched.core.room import Room


def natural_order(name: str) -> str:
    """A sort key that puts n2 before n10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


class Pool:
    def __init__(self) -> None:
        self.rooms: dict[str, Room] = {}
        self._number([])

    def _number(self, names: list[str]) -> None:
        """Bits follow the names' order, so a tie does not depend on which node connected first."""
        self._names = sorted(names, key=natural_order)
        self._in_order = True
        self._positions = {name: position for position, name in enumerate(self._names)}
        self._by_free_cores: dict[int, int] = {}
        self._with_gpus = 0
        self._with_free_gpus = 0
        rooms, self.rooms = self.rooms, {}
        for name in filter(rooms.__contains__, self._names):
            self.put(rooms[name])

    def put(self, room: Room) -> None:
        """Add or replace a node's room. The pool's rooms must not be changed in place."""
        self.remove(room.node)
        if room.node not in self._positions:
            self._positions[room.node] = len(self._names)
            self._names.append(room.node)
            self._in_order = False
        bit = 1 << self._positions[room.node]
        self.rooms[room.node] = room
        self._by_free_cores[len(room.cores)] = self._by_free_cores.get(len(room.cores), 0) | bit
        if room.hardware.gpus:
            self._with_gpus |= bit
        if any(room.gpu_milli.values()):
            self._with_free_gpus |= bit

    def remove(self, node: str) -> None:
        if room := self.rooms.pop(node, None):
            others = ~(1 << self._positions[node])
            self._by_free_cores[len(room.cores)] &= others
            self._with_gpus &= others
            self._with_free_gpus &= others

    def candidates(self, group: Group, *, tightest_first: bool) -> Iterator[Room]:
        """Rooms that may hold a chunk, best first.

        CPU work goes to nodes without GPUs, then to those whose GPUs are busy. Beside a free GPU
        it takes the emptiest node, since the GPU is stranded once its node has no core left.
        """
        if group.host is not None:
            yield from [self.rooms[group.host]] if group.host in self.rooms else []
            return
        if not self._in_order:
            self._number(self._names)
        rising = sorted(free for free in self._by_free_cores if free >= group.cores)
        falling = rising[::-1]
        order = rising if tightest_first else falling
        if group.gpus:
            tiers = [(self._with_free_gpus, order)]
        else:
            all_busy = self._with_gpus & ~self._with_free_gpus
            tiers = [(~self._with_gpus, order), (all_busy, order), (self._with_free_gpus, falling)]
        for nodes, counts in tiers:
            for free in counts:
                for position in set_bits(self._by_free_cores[free] & nodes):
                    yield self.rooms[self._names[position]]
