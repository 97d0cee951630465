"""Which nodes a request goes to.

Placement is greedy: the most constrained group first, on one node if it can be, else on the
emptiest. It never changes the pool.
"""

from collections import Counter

from msgspec.structs import replace

from cosched.core.attempt import Share
from cosched.core.binding import carve
from cosched.core.pool import Pool
from cosched.core.request import Group, Request
from cosched.core.room import Room


def place(pool: Pool, request: Request) -> tuple[Share, ...] | None:
    """One share for each node, the head's first; None if the request does not fit now."""
    plan = _Plan(pool, request.exclusive)
    nodes_of: dict[int, list[str]] = {}
    for position, group in sorted(enumerate(request.groups), key=lambda g: _ease(g[1])):
        layout = plan.lay_out(group)
        if layout is None:
            return None
        for room, chunks in layout:
            plan.add(room, group, chunks)
        nodes_of[position] = [room.node for room, _ in layout]
    nodes = dict.fromkeys(node for position in sorted(nodes_of) for node in nodes_of[position])
    shares = [plan.shares[node] for node in nodes]
    if request.exclusive:
        shares = [_whole_node(pool.rooms[share.node], share) for share in shares]
    return tuple(shares)


def _ease(group: Group) -> tuple[int, ...]:
    named = (group.host is None, not group.devices, group.gpu_model is None)
    return *named, -group.gpus * group.gpu_milli, -group.cores, -(group.memory_mib or 0)


class _Plan:
    """The shares chosen so far, over private copies of the rooms that they come from."""

    def __init__(self, pool: Pool, exclusive: bool) -> None:
        self.shares: dict[str, Share] = {}
        self._pool = pool
        self._exclusive = exclusive
        self._left: dict[str, Room] = {}
        self._owned: set[str] = set()

    def lay_out(self, group: Group) -> list[tuple[Room, int]] | None:
        one_each = group.own_node or group.count == 1
        if not one_each:
            for room in self._pool.candidates(group, tightest_first=True):
                if self._capacity(room, group) >= group.count:
                    return [(room, group.count)]
        layout: list[tuple[Room, int]] = []
        missing = group.count
        for room in self._pool.candidates(group, tightest_first=one_each):
            if chunks := min(self._capacity(room, group), 1 if one_each else missing):
                layout.append((room, chunks))
                missing -= chunks
                if not missing:
                    return layout
        return None

    def add(self, room: Room, group: Group, chunks: int) -> None:
        left = self._left.setdefault(room.node, room.copy())
        share = carve(left, group, chunks)
        left.take(share)
        earlier = self.shares.get(room.node)
        self.shares[room.node] = _merge(earlier, share) if earlier else share
        if group.own_node:
            self._owned.add(room.node)

    def _capacity(self, room: Room, group: Group) -> int:
        taken = room.node in (self.shares if group.own_node else self._owned)
        if taken or (self._exclusive and not room.unused):
            return 0
        return self._left.get(room.node, room).capacity(group)


def _merge(first: Share, second: Share) -> Share:
    return Share(
        node=first.node,
        ranks=first.ranks + second.ranks,
        threads_per_rank=min(first.threads_per_rank, second.threads_per_rank),
        cores=tuple(sorted(first.cores + second.cores)),
        memory_mib=first.memory_mib + second.memory_mib,
        gpu_milli=dict(Counter(first.gpu_milli) + Counter(second.gpu_milli)),
        devices=first.devices + second.devices,
    )


def _whole_node(room: Room, share: Share) -> Share:
    """Holding every core is what keeps other jobs off the node."""
    return replace(share, cores=tuple(sorted(room.cores)), memory_mib=room.memory_mib)
