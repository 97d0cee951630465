"""Indexes nodes by their free resources, so that placement looks only at those that might fit."""

from collections.abc import Iterable, Iterator

from cosched.base.bitset import bitset, set_bits
from cosched.base.hostlist import natural_order
from cosched.core.resources.amount_index import AmountIndex
from cosched.core.resources.fragmentation import FreeAmounts, Gpus, RequestMix, coarse, gpus_fit
from cosched.core.resources.free_resources import FreeResources
from cosched.model.request import ChunkGroup

EVERY_NODE = -1


class _FreeOnNodes:
    """Bitsets of nodes, by their free cores and memory."""

    def __init__(self) -> None:
        self.nodes = 0
        self.cores, self._memory = AmountIndex(), AmountIndex()

    def flip(self, bit: int, cores: int, memory_mib: int) -> None:
        self.nodes ^= bit
        if cores > 0:
            self.cores.flip(cores, bit)
            self._memory.flip(coarse(max(0, memory_mib)), bit)

    def offering(self, cores: int, memory_mib: int) -> int:
        """The nodes that have this much, and a few that have almost as much memory."""
        nodes = self.cores.at_least(cores)
        return nodes and nodes & self._memory.at_least(coarse(memory_mib))


class NodeIndex:
    """Replace a node's resources with `put`, never in place. The indexes are updated lazily."""

    def __init__(self, mix: RequestMix) -> None:
        self.node_resources: dict[str, FreeResources] = {}
        # The free totals, and the nodes that have any free.
        self.cores = self.gpu_milli = 0
        self.with_cores: dict[str, FreeResources] = {}
        self.with_gpus: dict[str, FreeResources] = {}
        # The nodes that have joined, left or changed in `with_gpus`, for `GpuHeadroom` to read.
        self.gpu_changes: dict[str, None] = {}
        self._mix = mix
        self._known: set[str] = set()
        self._changed: set[str] = set()
        self._number()

    def enrol(self, node: str) -> None:
        """Registers a name. That renumbers every node, so register all before the first `put`."""
        self._known.add(node)
        self._changed.add(node)

    def put(self, resources: FreeResources) -> None:
        name = resources.node
        self.remove(name)
        self.enrol(name)
        self.node_resources[name] = resources
        self.cores += resources.cores
        if resources.cores > 0:
            self.with_cores[name] = resources
        if resources.gpu_milli:
            self.gpu_milli += sum(resources.gpu_milli.values())
            self.with_gpus[name] = resources
            self.gpu_changes[name] = None

    def remove(self, node: str) -> None:
        if resources := self.node_resources.pop(node, None):
            self._changed.add(node)
            self.cores -= resources.cores
            self.with_cores.pop(node, None)
            if self.with_gpus.pop(node, None):
                self.gpu_milli -= sum(resources.gpu_milli.values())
                self.gpu_changes[node] = None

    def keep_up(self) -> None:
        """Updates the indexes now, unless that takes a renumbering, which can wait."""
        if len(self._names) == len(self._known):
            self.catch_up()

    def bits(self, names: Iterable[str]) -> int:
        """Returns these nodes as a bitset. It is valid until a new node is enrolled."""
        if len(self._names) < len(self._known):
            self._number()
        positions = [self._positions[name] for name in names if name in self._positions]
        return 1 << positions[0] if len(positions) == 1 else bitset(positions)

    def holding(self, group: ChunkGroup, chunks: int = 1) -> int:
        """Returns the nodes that might hold this many chunks. For GPUs, lent cores count too."""
        if self._changed:
            self.catch_up()
        own = self._for_gpus if group.gpus else self._for_cpus
        nodes = own.offering(chunks * group.cores, chunks * (group.memory_mib or 0))
        if nodes and group.gpus:
            nodes &= self._having(chunks * group.gpus, group.gpu_milli, group.gpu_model)
        return nodes & self.bits([group.host]) if group.host is not None else nodes

    def able(
        self,
        group: ChunkGroup,
        among: int = EVERY_NODE,
        *,
        alone: bool = False,
        together: bool = False,
    ) -> int:
        """Returns the nodes that might take a chunk, or 0 if together they lack the whole group.

        `alone` asks for empty nodes, and `together` for those that might take all the chunks.
        """
        nodes = self.holding(group, group.count if together else 1) & among
        if alone:
            nodes &= self._empty
        if together or not nodes or nodes.bit_count() >= group.count:
            return nodes
        return nodes if self.most_chunks(group, nodes) >= group.count else 0

    def most_chunks(self, group: ChunkGroup, nodes: int) -> int:
        """Returns how many chunks the cores of these nodes hold. For GPUs, lent cores count too."""
        cores = (self._for_gpus if group.gpus else self._for_cpus).cores
        return nodes.bit_count() if group.own_node else cores.pieces(nodes, group.cores)

    def cores_on(self, nodes: int, memory_mib: int) -> int:
        """Returns the free cores of those of the nodes that might have this much memory."""
        if self._changed:
            self.catch_up()
        return self._for_cpus.cores.pieces(nodes & self._for_cpus.offering(1, memory_mib), 1)

    def amounts_among(self, nodes: int) -> int:
        """Returns an upper bound on how many distinct amounts `candidates` has to rank."""
        return min(len(self._by_amounts), (nodes & self._for_gpus.nodes).bit_count())

    def is_among(self, node: str, nodes: int) -> bool:
        return nodes == EVERY_NODE or bool(nodes >> self._positions[node] & 1)

    def candidates(
        self, group: ChunkGroup, tightest_first: bool, among: int = EVERY_NODE
    ) -> Iterator[FreeResources]:
        """Yields the free resources of the nodes that may hold a chunk, best first.

        CPU work goes to nodes without GPUs, and then to those whose GPUs are all busy. Beside free
        GPUs, any work goes where it leaves them most usable.
        """
        if group.host is not None:
            if group.host in self.node_resources:
                yield self.node_resources[group.host]
            return
        self.catch_up()
        for ladder in () if group.gpus else self._by_cores:
            for _, nodes in ladder.each_from(group.cores)[:: 1 if tightest_first else -1]:
                if nodes & among:
                    yield from self.resources_of(nodes & among)
        cost = self._mix.cost
        direction = 1 if tightest_first else -1
        ranked = [
            (found[0], direction * amounts.cores, nodes & -nodes, nodes)
            for amounts, nodes in self._amounts_on(among & self._for_gpus.nodes)
            if amounts.cores >= group.cores and nodes & among and (found := cost(amounts, group))
        ]
        for *_, nodes in sorted(ranked):
            yield from self.resources_of(nodes & among)

    def _amounts_on(self, nodes: int) -> Iterable[tuple[FreeAmounts, int]]:
        """Returns at least the amounts that these nodes have, each with all nodes that have it."""
        if 4 * nodes.bit_count() >= len(self._by_amounts):
            return self._by_amounts.items()
        found = filter(None, {self._filed[name][1] for name in self.names_of(nodes)})
        return [(amounts, self._by_amounts[amounts]) for amounts in found]

    def names_of(self, nodes: int) -> Iterator[str]:
        return (self._names[position] for position in set_bits(nodes))

    def amounts_of(self, node: str) -> FreeAmounts:
        resources, amounts = self._filed[node]
        return amounts or resources.amounts()

    def resources_of(self, nodes: int) -> Iterator[FreeResources]:
        return (self.node_resources[self._names[position]] for position in set_bits(nodes))

    def _having(self, gpus: int, milli: int, model: str | None) -> int:
        key = gpus, milli, model
        if (nodes := self._with_need.get(key)) is None:
            fitting = (on for free, on in self._by_gpus.items() if gpus_fit(*key, free))
            nodes = self._with_need[key] = sum(fitting)
        return nodes

    def catch_up(self) -> None:
        if len(self._names) < len(self._known):
            self._number()
        for name in self._changed:
            bit = 1 << self._positions[name]
            if filed := self._filed.pop(name, None):
                self._flip(bit, *filed)
            if resources := self.node_resources.get(name):
                amounts = resources.amounts() if resources.gpu_milli else None
                filed = self._filed[name] = resources, amounts
                self._flip(bit, *filed)
        self._changed.clear()

    def _flip(self, bit: int, resources: FreeResources, amounts: FreeAmounts | None) -> None:
        cores, memory_mib = resources.cores, resources.memory_mib
        self._for_cpus.flip(bit, cores, memory_mib)
        if not resources.jobs:
            self._empty ^= bit
        if amounts is None:
            self._by_cores[bool(resources.hardware.gpus)].flip(cores, bit)
            return
        self._for_gpus.flip(bit, cores + resources.freezable_cores, memory_mib)
        if nodes := self._by_amounts.pop(amounts, 0) ^ bit:
            self._by_amounts[amounts] = nodes
        if nodes := self._by_gpus.pop(amounts.gpus, 0) ^ bit:
            self._by_gpus[amounts.gpus] = nodes
        self._with_need.clear()

    def _number(self) -> None:
        """Numbers the nodes in name order, so that ties do not depend on which connected first."""
        self._names = sorted(self._known, key=lambda name: (natural_order(name), name))
        self._positions = {name: position for position, name in enumerate(self._names)}
        self._changed = set(self.node_resources)
        self._filed: dict[str, tuple[FreeResources, FreeAmounts | None]] = {}
        self._for_cpus, self._for_gpus = _FreeOnNodes(), _FreeOnNodes()
        self._empty = 0
        # Nodes with no free GPU, by free cores: those that have no GPUs at all, then the others.
        self._by_cores = AmountIndex(), AmountIndex()
        self._by_amounts: dict[FreeAmounts, int] = {}
        self._by_gpus: dict[Gpus, int] = {}
        self._with_need: dict[tuple[int, int, str | None], int] = {}
