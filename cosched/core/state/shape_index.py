"""Finds the queued shapes that might fit a node, and the first of them, without visiting the rest.

A set of shapes is a bitset of their slots. Every amount is rounded down, so no answer leaves out
a shape that fits.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain

from cosched.base.bitset import bitset
from cosched.core.resources.amount_index import AmountIndex
from cosched.core.resources.fragmentation import coarse
from cosched.core.resources.free_resources import FreeResources
from cosched.core.resources.node_index import EVERY_NODE
from cosched.core.state.shape import BY_ORDER, Order, Shape

_LONGEST_S = 1 << 60
# A difference of two times may be too short by less than this.
_ROUNDING_S = 1e-3
# With more, as when many jobs name their nodes, asking each would cost more than it saves.
_MOST_NODE_SETS = 256
# A block of more shapes than this is halved.
_LARGEST_BLOCK = 64
# Up to this many shapes are compared sooner than they are found in their block.
_FEW = 6


class ShapesInOrder:
    """A sorted list, cut into blocks that a search passes over by the bitsets of their slots.

    Remove a shape before its order or its slot changes.
    """

    def __init__(self) -> None:
        # No block is empty.
        self._blocks: list[list[Shape]] = []
        self._slots: list[int] = []
        # The slots of the first block, of the first two, and so on, as far as is known.
        self._slots_up_to: list[int] = []
        self.by_slot: dict[int, Shape] = {}

    def __iter__(self) -> Iterator[Shape]:
        return chain.from_iterable(self._blocks)

    def add(self, shape: Shape) -> None:
        self.by_slot[shape.slot] = shape
        if not self._blocks:
            self._blocks, self._slots = [[shape]], [1 << shape.slot]
            return
        position = self._block_for(shape.order)
        del self._slots_up_to[position:]
        insort(block := self._blocks[position], shape, key=BY_ORDER)
        self._slots[position] |= 1 << shape.slot
        if len(block) > _LARGEST_BLOCK:
            halves = block[: len(block) // 2], block[len(block) // 2 :]
            self._blocks[position : position + 1] = halves
            self._slots[position : position + 1] = (bitset([s.slot for s in h]) for h in halves)

    def remove(self, shape: Shape) -> None:
        block = self._blocks[position := self._block_for(shape.order)]
        del block[bisect_left(block, shape.order, key=BY_ORDER)], self.by_slot[shape.slot]
        self._slots[position] ^= 1 << shape.slot
        del self._slots_up_to[position:]
        if not block:
            del self._blocks[position], self._slots[position]

    def first(self, among: int) -> Shape | None:
        """Returns the one of these shapes whose first job comes first."""
        up_to = self._slots_up_to
        position = bisect_left(up_to, 1, key=among.__and__)
        while position == len(up_to):
            if position == len(self._slots):
                return None
            up_to.append(self._slots[position] | (up_to[-1] if up_to else 0))
            position += not up_to[-1] & among
        found = self._slots[position] & among
        if found.bit_count() <= _FEW:
            return min(self._few(found), key=BY_ORDER)
        return next(shape for shape in self._blocks[position] if found >> shape.slot & 1)

    def _few(self, slots: int) -> Iterator[Shape]:
        while slots:
            yield self.by_slot[slot := slots.bit_length() - 1]
            slots ^= 1 << slot

    def _block_for(self, order: Order) -> int:
        blocks = self._blocks
        return bisect_left(blocks, order, hi=len(blocks) - 1, key=lambda block: block[-1].order)


class ShapeIndex:
    def __init__(self) -> None:
        self.shapes = ShapesInOrder()
        self.all = self.with_gpus = self.with_licenses = self.with_reservation = self.large = 0
        # The shapes of several chunks and no GPU.
        self.wide = 0
        self.by_class: dict[object, int] = {}
        # The shapes to try on every node in the next pass.
        self.awake = 0
        # The shapes that a pass ran out of work before trying, and that none has reached since.
        self.left_over = 0
        # The shapes that do not fit the nodes that are up, even when those are empty.
        self.hopeless = 0
        # How often a shape has come, gone or moved.
        self.changes = 0
        self._alone = 0
        # By the nodes that they may use.
        self._by_nodes: dict[int, int] = {}
        self._unused_slots: list[int] = []
        # These hold negated needs, so that `at_least` finds the shapes that need no more.
        self._needs = self._cores, self._memory, self._gpus, self._total_cores = (
            AmountIndex(),
            AmountIndex(),
            AmountIndex(),
            AmountIndex(),
        )
        self._shortest = AmountIndex()

    def add(self, shape: Shape) -> None:
        slots = self._unused_slots
        shape.slot = heapq.heappop(slots) if slots else len(self.shapes.by_slot)
        self.shapes.add(shape)
        self._flip(shape)

    def remove(self, shape: Shape) -> None:
        self._flip(shape)
        self.awake &= self.all
        self.hopeless &= self.all
        self.shapes.remove(shape)
        heapq.heappush(self._unused_slots, shape.slot)
        shape.slot = -1

    def move(self, shape: Shape, order: Order) -> None:
        self.shapes.remove(shape)
        shape.order = order
        self.shapes.add(shape)
        self.changes += 1

    def set_shortest(self, shape: Shape, shortest_s: float) -> None:
        self._flip_shortest(shape)
        shape.shortest_s = shortest_s
        self._flip_shortest(shape)

    def first(self, among: int) -> Shape | None:
        """Returns the one of these shapes whose first job comes first."""
        if not among & (among - 1):
            return self.shapes.by_slot[among.bit_length() - 1] if among else None
        return self.shapes.first(among)

    def fitting(self, free: FreeResources, more_cores: int = 0) -> int:
        """Returns the shapes of which these resources might hold a chunk."""
        if not (bits := self._cores.at_least(-free.cores - more_cores)):
            return 0
        bits &= self._memory.at_least(-free.memory_mib)
        if bits & self.with_gpus:
            bits &= self._gpus.at_least(-sum(free.gpu_milli.values()))
        return bits & ~self._alone if free.jobs else bits

    def allowed_on(self, node: int) -> list[tuple[int, int]]:
        """Returns the sets of nodes that include this one, each with the shapes that use it."""
        if len(self._by_nodes) > _MOST_NODE_SETS:
            return [(EVERY_NODE, self.all)]
        return [(nodes, shapes) for nodes, shapes in self._by_nodes.items() if nodes & node]

    def least_memory_mib(self, among: int) -> int:
        """Returns an amount that every chunk of these shapes needs."""
        return -self._memory.most(among)

    def within_cores(self, cores: int) -> int:
        """Returns the shapes that might need no more cores than this, over all their nodes."""
        return self._total_cores.at_least(-cores)

    def ending_within(self, seconds: float) -> int:
        """Returns the shapes that might have a job as short as this."""
        return self._shortest.at_least(-seconds - _ROUNDING_S)

    def _flip(self, shape: Shape) -> None:
        bit, groups = 1 << shape.slot, shape.request.groups
        self.all ^= bit
        self.changes += 1
        self.with_gpus ^= bit if shape.gpu_milli else 0
        self.with_licenses ^= bit if shape.terms.licenses else 0
        self.with_reservation ^= bit if shape.terms.reservation else 0
        self.large ^= bit if shape.large else 0
        self.wide ^= 0 if shape.gpu_milli or shape.one_chunk else bit
        self._alone ^= bit if shape.alone else 0
        if bits := self.by_class.pop(shape.job_class, 0) ^ bit:
            self.by_class[shape.job_class] = bits
        if bits := self._by_nodes.pop(shape.nodes, 0) ^ bit:
            self._by_nodes[shape.nodes] = bits
        chunks = [(g.cores, coarse(g.memory_mib or 0), g.gpus * g.gpu_milli) for g in groups]
        least = map(min, *chunks) if chunks[1:] else chunks[0]
        for index, need in zip(self._needs, (*least, coarse(shape.cores)), strict=True):
            index.flip(-need, bit)
        self._flip_shortest(shape)

    def _flip_shortest(self, shape: Shape) -> None:
        self._shortest.flip(-coarse(int(min(shape.shortest_s, _LONGEST_S))), 1 << shape.slot)
