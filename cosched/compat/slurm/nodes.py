"""Describes nodes in Slurm's terms, for sinfo, scontrol and their JSON."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from cosched.base import hostlist
from cosched.compat.common import format_numbers
from cosched.compat.slurm import values
from cosched.model.attempt import AllocatedResources
from cosched.model.limits import Counted
from cosched.protocol.briefs import Allocated
from cosched.protocol.site import QueueView, SiteView
from cosched.protocol.views import NodeView

SHORT_STATES = {
    "idle": "idle",
    "mixed": "mix",
    "allocated": "alloc",
    "completing": "comp",
    "draining": "drng",
    "drained": "drain",
    "down*": "down*",
    "reserved": "resv",
    **{state: state for state in ("maint", "idle~", "idle#", "idle%", "n/a")},
}
_RENAMED = {"unreachable": "down*", "cleaning": "completing"}
_RENAMED |= {"off": "idle~", "starting": "idle#", "stopping": "idle%"}
_REBOOT_MARKS = {"requested": "@", "issued": "^"}
_FLAGS = {
    "unreachable": "NOT_RESPONDING",
    "cleaning": "COMPLETING",
    "off": "POWERED_DOWN",
    "starting": "POWERING_UP",
    "stopping": "POWERING_DOWN",
}


class NodeGroup(NamedTuple):
    """A partition's nodes that share a row of sinfo, since they look alike in it."""

    queue: QueueView
    members: dict[str, NodeView]

    @property
    def node(self) -> NodeView:
        return next(iter(self.members.values()))

    def tally(self, cores: bool) -> tuple[int, int, int, int]:
        """Counts nodes or cores as allocated, idle, other and total."""
        busy = idle = total = 0
        for node in self.members.values():
            size, used = (node.cores, node.cores_allocated) if cores else (1, int(bool(node.jobs)))
            busy, total = busy + used, total + size
            idle += size - used if node.state == "up" else 0
        return busy, idle, total - busy - idle, total


def members(queue: QueueView, nodes: Sequence[NodeView]) -> Sequence[NodeView]:
    if queue.nodes is None:
        return nodes
    names = _expanded(queue.nodes)
    return [node for node in nodes if node.name in names]


@cache
def _expanded(hosts: str) -> frozenset[str]:
    return frozenset(hostlist.expand(hosts))


def queue_state(queue: QueueView) -> str:
    """As a partition that is DOWN, a stopped queue takes jobs and starts none."""
    return "UP" if queue.stopped is None else "DOWN"


def most_for_a_job(queue: QueueView, what: Counted) -> int | None:
    return min(
        (x.most for x in queue.limits if (x.scope, x.what) == ("per_job", what)), default=None
    )


def core_memory_mib(queue: QueueView, site: SiteView) -> int:
    return queue.memory_per_core_mib or site.default_memory_per_core_mib


def queues_of(node: NodeView, site: SiteView) -> list[QueueView]:
    return [queue for queue in site.queues if members(queue, [node])]


def state(node: NodeView) -> str:
    """Returns sinfo's one word for the state."""
    word = _load(node) if node.state == "up" else _RENAMED.get(node.state, node.state)
    if word == "idle" and node.reservation:
        return "maint" if node.maintenance else "reserved"
    return word


def marked(word: str, node: NodeView) -> str:
    """Adds the mark of a reboot, or of a maintenance window unless the state already says so."""
    if node.reboot in _REBOOT_MARKS:
        return word.rstrip("*") + _REBOOT_MARKS[node.reboot]
    return word + "$" * (node.maintenance and word.isalpha() and word != "maint")


def flags(node: NodeView) -> list[str]:
    """Returns the base state and its flags, as in IDLE+DRAIN."""
    base = "DOWN" if node.state == "unreachable" else _load(node).upper()
    drains = node.drained or node.state in ("draining", "drained")
    reserved = ["MAINTENANCE"] * node.maintenance + ["RESERVED"] * bool(node.reservation)
    reboots = [f"REBOOT_{node.reboot}".upper()] * (node.reboot in _REBOOT_MARKS)
    return [base, *["DRAIN"] * drains, *reserved, *reboots, *filter(None, [_FLAGS.get(node.state)])]


def _load(node: NodeView) -> str:
    return "allocated" if node.cores_allocated >= node.cores else "mixed" if node.jobs else "idle"


def reason(node: NodeView) -> str | None:
    return node.reason or ("Not responding" if node.state == "unreachable" else None)


def gres(node: NodeView, *, used: bool = False) -> str | None:
    """Formats the node's GRES. With `used`, a partly allocated GPU counts as one."""
    if used:
        parts = _gpus_in_use(node, {gpu.uuid for gpu in node.gpu_devices if gpu.allocated})
    else:
        counts = Counter(_gres_name(gpu.model) for gpu in node.gpu_devices)
        parts = [f"{name}:{count}" for name, count in counts.items()]
    parts += [f"{kind}:{pair[0 if used else 1]}" for kind, pair in node.devices.items()]
    return ",".join(parts) or None


def gres_of_share(share: AllocatedResources, node: NodeView | None) -> str:
    """Formats the GPUs that a job holds on a node, as in `gpu:a100:2(IDX:0-1)`."""
    parts = _gpus_in_use(node, set(share.gpu_milli)) if node else []
    return ",".join(part for part in parts if not part.endswith("N/A)"))


def _gpus_in_use(node: NodeView, uuids: set[str]) -> list[str]:
    used: dict[str, list[int]] = {}
    for index, gpu in enumerate(node.gpu_devices):
        used.setdefault(_gres_name(gpu.model), []).extend([index] * (gpu.uuid in uuids))
    return [f"{name}:{len(n)}(IDX:{format_numbers(n) or 'N/A'})" for name, n in used.items()]


def _gres_name(model: str) -> str:
    return "gpu:" + re.sub(r"[^\w.-]+", "_", model).lower()


def tres(nodes: Iterable[NodeView], *, counted: bool = False) -> str:
    """Formats what the nodes have in all. With `counted`, their number too."""
    amounts = [(node.cores, node.gpus, node.memory_mib) for node in nodes]
    total = Allocated(*map(sum, zip((0, 0, 0), *amounts, strict=True)))
    return values.tres(total, len(amounts) * counted)


def allocated_tres(node: NodeView) -> str:
    held = Allocated(node.cores_allocated, node.gpus_allocated, node.memory_allocated_mib)
    return values.tres(held, billed=False)


def layout(node: NodeView) -> tuple[int, int, int]:
    """Returns sockets, cores per socket and threads per core. A NUMA node counts as a socket."""
    sockets = node.numa_nodes
    return sockets, node.physical_cores // sockets, node.cores // node.physical_cores


def cpu_load(node: NodeView) -> str:
    return "N/A" if node.cores_used is None else f"{node.cores_used:.2f}"


def free_memory_mib(node: NodeView) -> int | None:
    used_mib = node.memory_used_mib
    return None if used_mib is None else max(0, node.memory_mib - used_mib)
