"""How many chunks of a request go to which nodes. `binding` then chooses the ids.

Placement is greedy: the most constrained group first, on one node if it can be. It changes no room.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from cosched.core.request import Group, Request
from cosched.core.room import Room

# The rooms to try for a group, best first. The flag asks for the tightest fit, not the most room.
Candidates = Callable[[Group, bool], Iterable[Room]]


class Part(NamedTuple):
    node: str
    group: Group
    chunks: int


def place(request: Request, candidates: Candidates, *, one_node: bool = False) -> list[Part] | None:
    """The parts in the groups' order, or None if the request does not fit.

    `one_node` keeps each group together.
    """
    groups = request.groups
    if len(groups) == 1:
        return _lay_out(groups[0], candidates, one_node)
    left: dict[str, Room] = {}
    owned: set[str] = set()

    def remaining(group: Group, tightest_first: bool) -> Iterable[Room]:
        for room in candidates(group, tightest_first):
            if room.node not in (left if group.own_node else owned):
                seen[room.node] = left.get(room.node, room)
                yield seen[room.node]

    seen: dict[str, Room] = {}
    parts_of: dict[int, list[Part]] = {}
    for position, group in sorted(enumerate(groups), key=lambda entry: _ease(entry[1])):
        parts = _lay_out(group, remaining, one_node)
        if parts is None:
            return None
        parts_of[position] = parts
        for part in parts:
            left[part.node] = without(seen[part.node], part)
        owned.update(part.node for part in parts if group.own_node)
    return [part for position in sorted(parts_of) for part in parts_of[position]]


def in_order(rooms: list[Room]) -> Candidates:
    return lambda _group, _tightest_first: rooms


def without(room: Room, part: Part, last: Room | None = None) -> Room:
    """What a part leaves. Shares come from the fullest devices, which leaves the most.

    Among equal devices, those that are free in `last` are taken last.
    """
    group, chunks = part.group, part.chunks
    last = last or room
    memory_mib = chunks * (group.memory_mib or 0)
    left = room.offering(room.cores - chunks * group.cores, room.memory_mib - memory_mib)
    pieces = chunks * group.gpus
    uuids = [gpu.uuid for gpu in room.gpus_for(group)] if pieces else []
    taken = {}
    for uuid in sorted(uuids, key=lambda uuid: (room.gpu_milli[uuid], last.gpu_milli.get(uuid, 0))):
        count = min(pieces, room.gpu_milli[uuid] // group.gpu_milli)
        taken[uuid] = count * group.gpu_milli
        pieces -= count
    left.add_gpus(taken, -1)
    for kind, count in group.devices:
        devices = sorted(room.devices_of(kind), key=last.devices.__contains__)
        left.devices -= set(devices[: chunks * count])
    return left


def _lay_out(group: Group, candidates: Candidates, one_node: bool) -> list[Part] | None:
    count = group.count
    if count == 1 or not group.own_node:
        for room in candidates(group, True):
            if room.capacity(group) >= count:
                return [Part(room.node, group, count)]
        if count == 1 or one_node:
            return None
    parts = []
    for room in candidates(group, group.own_node):
        if chunks := min(room.capacity(group), count):
            parts.append(Part(room.node, group, chunks))
            count -= chunks
            if not count:
                return parts
    return None


def _ease(group: Group) -> tuple[int, ...]:
    named = (group.host is None, not group.devices, group.gpu_model is None)
    return *named, -group.gpus * group.gpu_milli, -group.cores, -(group.memory_mib or 0)
