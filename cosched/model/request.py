"""What a job asks of the nodes. Every dialect and flag is parsed into this one type."""

from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from cosched.base.units import MAX_DURATION_S, MAX_MEMORY_MIB
from cosched.model.features import MAX_CONSTRAINT_CHARS, Labels, meets
from cosched.model.hardware import Gpu, model_matches, names_mig

WHOLE_GPU = 1000
MAX_COUNT = 1_000_000
MAX_GROUPS = 1024
MAX_COMPONENTS = 128
MAX_EXCLUDED = 10_000

Count = Annotated[int, Meta(ge=1, le=MAX_COUNT)]
Label = Annotated[str, Meta(min_length=1, max_length=255)]


class ChunkGroup(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`count` equal chunks. A chunk is never split over nodes; every amount is for one chunk.

    Eight free ranks are eight chunks of one rank. Two nodes of four ranks are two chunks of
    four ranks, with `own_node`.
    """

    count: Count = 1
    ranks: Count = 1
    cores: Count = 1
    gpus: Annotated[int, Meta(ge=0, le=MAX_COUNT)] = 0
    # How much of a device each of the `gpus` is, in thousandths.
    gpu_milli: Annotated[int, Meta(ge=1, le=WHOLE_GPU)] = WHOLE_GPU
    gpu_model: Label | None = None
    # Each of the `gpus` is at least this much of its device's memory.
    gpu_memory_mib: Annotated[int, Meta(ge=1, le=MAX_MEMORY_MIB)] | None = None
    # None until the daemon fills in its default.
    memory_mib: Annotated[int, Meta(ge=1, le=MAX_MEMORY_MIB)] | None = None
    # A GPU job did not name this amount, so the daemon sets it: see `gpu_defaults`.
    default_cores: bool = False
    default_memory: bool = False
    # Named devices as (kind, count), sorted by kind.
    devices: Annotated[tuple[tuple[Label, Count], ...], Meta(max_length=64)] = ()
    # Scratch space. The job needs it once on a node, however many chunks it has there.
    tmp_mib: Annotated[int, Meta(ge=0, le=MAX_MEMORY_MIB)] = 0
    # OMP_NUM_THREADS, where it is not the cores of one rank.
    threads: Count | None = None
    # No other chunk of the job shares this chunk's node.
    own_node: bool = False
    host: Label | None = None
    excluded_hosts: Annotated[frozenset[Label], Meta(max_length=MAX_EXCLUDED)] = frozenset()
    # If there are any, it runs only on these.
    allowed_hosts: Annotated[frozenset[Label], Meta(max_length=MAX_EXCLUDED)] = frozenset()
    # The features that its node needs, as in `ib&(a100|h100)`.
    constraint: Annotated[str, Meta(min_length=1, max_length=MAX_CONSTRAINT_CHARS)] | None = None
    # The daemon sets it to the job's queue, if that may lack some nodes.
    queue: Label | None = None
    # In a heterogeneous job: its component, and after the first the queue that this names.
    component: Annotated[int, Meta(ge=0, lt=MAX_COMPONENTS)] = 0
    component_queue: Label | None = None

    @property
    def names_hosts(self) -> bool:
        return bool(self.host or self.excluded_hosts or self.allowed_hosts)

    def on_any_host(self) -> "ChunkGroup":
        return replace(self, host=None, excluded_hosts=frozenset(), allowed_hosts=frozenset())

    def allows_host(self, name: str) -> bool:
        if self.host not in (None, name) or name in self.excluded_hosts:
            return False
        return not self.allowed_hosts or name in self.allowed_hosts

    def suits(self, labels: Labels) -> bool:
        """Whether a node is in its queue, and meets its constraint."""
        if self.queue and self.queue not in labels.queues:
            return False
        return not self.constraint or meets(labels.features, self.constraint)

    @property
    def threads_per_rank(self) -> int:
        return self.threads or max(1, self.cores // self.ranks)

    def accepts(self, model: str) -> bool:
        """Whether a device of this model may be one of the `gpus`.

        A MIG instance is only for a job that names a profile, or asks for memory and not for a
        whole GPU. A process can use one instance, so each needs a rank.
        """
        by_memory = self.gpu_memory_mib is not None and self.gpu_milli < WHOLE_GPU
        return _accepts(self.gpu_model, model, by_memory, self.gpus <= self.ranks)

    def milli_of(self, gpu: Gpu) -> int:
        """How much of this device one of the `gpus` takes: more than all, if it is too small."""
        least = WHOLE_GPU if gpu.exclusive else self.gpu_milli
        if self.gpu_memory_mib is None:
            return least
        return max(least, milli_holding(self.gpu_memory_mib, gpu))


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    """The chunks that a job needs. Its script runs on the node of the first."""

    groups: Annotated[tuple[ChunkGroup, ...], Meta(min_length=1, max_length=MAX_GROUPS)] = (
        ChunkGroup(),
    )
    # No other job shares the job's nodes.
    exclusive: bool = False
    # It is exclusive only to have all of their memory, so it gets no GPU that it did not ask for.
    for_memory: bool = False
    # It said how many cores a rank has, where the groups do not show that. So an exclusive job's
    # threads do not fill the node, and a GPU that its queue implies brings no more cores.
    names_cores: bool = False
    # It asked for 0 GPUs, so neither its queue nor its constraint implies any.
    declines_gpus: bool = False
    # Its tasks use at most this many threads of a physical core.
    threads_per_core: Count | None = None
    # It waits for nodes under this many leaf switches, for so long after it becomes eligible.
    max_switches: Count | None = None
    switch_wait_s: Annotated[int, Meta(ge=0, le=MAX_DURATION_S)] | None = None

    @property
    def components(self) -> int:
        return self.groups[-1].component + 1

    @property
    def ranks(self) -> int:
        return sum(group.count * group.ranks for group in self.groups)

    @property
    def cores(self) -> int:
        return sum(group.count * group.cores for group in self.groups)

    @property
    def gpus(self) -> float:
        return whole_gpus(sum(g.count * g.gpus * g.gpu_milli for g in self.groups))

    @property
    def memory_mib(self) -> int | None:
        if any(group.memory_mib is None for group in self.groups):
            return None
        return sum(group.count * (group.memory_mib or 0) for group in self.groups)

    @property
    def nodes(self) -> int | None:
        """The number of nodes, or None where it depends on placement."""
        free_chunks = sum(group.count for group in self.groups if not group.own_node)
        return sum(group.count for group in self.groups) if free_chunks <= 1 else None


@lru_cache(maxsize=4096)
def _accepts(wanted: str | None, model: str, by_memory: bool, rank_each: bool) -> bool:
    if not names_mig(model):
        return wanted is None or model_matches(wanted, model)
    if wanted is None:
        return rank_each and by_memory
    choices = (choice for choice in wanted.split("|") if by_memory or names_mig(choice))
    return rank_each and any(model_matches(choice, model) for choice in choices)


def milli_holding(memory_mib: int, gpu: Gpu) -> int:
    """Returns the thousandths of the device that hold this memory; over 1000 if none do."""
    return -(-memory_mib * WHOLE_GPU // gpu.memory_mib) if gpu.memory_mib else WHOLE_GPU + 1


def whole_gpus(milli: int) -> float:
    """Thousandths as devices: an int where it is whole, so that it prints as one."""
    return milli / WHOLE_GPU if milli % WHOLE_GPU else milli // WHOLE_GPU
