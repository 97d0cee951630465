"""sinfo's format letters and fields."""

from collections.abc import Callable

from cosched.base import hostlist
from cosched.compat.slurm import nodes
from cosched.compat.slurm.formats import Field, constant
from cosched.compat.slurm.nodes import NodeGroup
from cosched.compat.slurm.values import NULL, moment, short_duration
from cosched.jobscript.slurm import SLURM_VERSION
from cosched.model.job import DrainOrder
from cosched.protocol.site import CLUSTER_NAME
from cosched.protocol.views import NodeView


def _limit(seconds: int | None, absent: str) -> str:
    return short_duration(seconds) if seconds else absent


def _joined(parts: tuple[int, ...], between: str = "/") -> str:
    return between.join(map(str, parts))


def _features(node: NodeView) -> str:
    return ",".join(node.features) or NULL


def _free_memory(node: NodeView) -> int | str:
    return "N/A" if (mib := nodes.free_memory_mib(node)) is None else mib


def _job_size(group: NodeGroup) -> str:
    most = nodes.most_for_a_job(group.queue, "nodes")
    return "1" if most == 1 else f"1-{most or 'infinite'}"


def _of_node(
    letter: str, name: str, title: str, read: Callable[[NodeView], object], absent: object = 0
) -> Field[NodeGroup]:
    """`absent` is shown for a partition that has none of the nodes that were asked for."""
    return Field(letter, name, title, lambda group: read(group.node) if group.members else absent)


def _of_order(
    letter: str, name: str, title: str, read: Callable[[DrainOrder], str]
) -> Field[NodeGroup]:
    def value(node: NodeView) -> str:
        return read(node.drain_order) if node.drain_order else "Unknown"

    return _of_node(letter, name, title, value, "Unknown")


def _short_state(node: NodeView) -> str:
    return nodes.marked(nodes.SHORT_STATES[nodes.state(node)], node)


# These add up over a row's nodes. Nodes that differ in any other field get rows of their own.
SUMS: list[Field[NodeGroup]] = [
    Field("D", "Nodes", "NODES", lambda g: len(g.members)),
    Field("N", "NodeList", "NODELIST", lambda g: hostlist.compress(g.members)),
    Field("A", "NodeAI", "NODES(A/I)", lambda g: _joined(g.tally(cores=False)[:2])),
    Field("F", "NodeAIOT", "NODES(A/I/O/T)", lambda g: _joined(g.tally(cores=False))),
    Field("C", "CPUsState", "CPUS(A/I/O/T)", lambda g: _joined(g.tally(cores=True))),
]
FIELDS: list[Field[NodeGroup]] = [
    *SUMS,
    Field("P", "Partition", "PARTITION", lambda g: g.queue.name + "*" * g.queue.default),
    Field("R", "PartitionName", "PARTITION", lambda g: g.queue.name),
    Field("a", "Available", "AVAIL", lambda g: nodes.queue_state(g.queue).lower()),
    Field("g", "Groups", "GROUPS", lambda g: ",".join(sorted(g.queue.access.groups)) or "all"),
    Field("l", "Time", "TIMELIMIT", lambda g: _limit(g.queue.max_walltime_s, "infinite")),
    Field("L", "DefaultTime", "DEFAULTTIME", lambda g: _limit(g.queue.default_walltime_s, "n/a")),
    Field("p", "PriorityTier", "PRIO_TIER", lambda g: g.queue.priority),
    Field(
        "M", "PreemptMode", "PREEMPT_MODE", lambda g: "REQUEUE" if g.queue.preemptible else "OFF"
    ),
    Field("s", "Size", "JOB_SIZE", _job_size),
    _of_node("t", "StateCompact", "STATE", _short_state, "n/a"),
    _of_node("T", "StateLong", "STATE", lambda n: nodes.marked(nodes.state(n), n), "n/a"),
    _of_node(
        "", "StateComplete", "STATECOMPLETE", lambda n: "+".join(nodes.flags(n)).lower(), "n/a"
    ),
    _of_node("E", "Reason", "REASON", lambda n: nodes.reason(n) or "none", "none"),
    _of_order("u", "User", "USER", lambda order: order.user),
    _of_order("U", "UserLong", "USER", lambda order: f"{order.user}({order.uid})"),
    _of_order("H", "Timestamp", "TIMESTAMP", lambda order: moment(order.at)),
    _of_node("i", "Reservation", "RESERVATION", lambda n: n.reservation or "", ""),
    _of_node("n", "NodeHost", "HOSTNAMES", lambda n: n.name, ""),
    _of_node("o", "NodeAddr", "NODE_ADDR", lambda n: n.address or n.name, ""),
    _of_node("v", "Version", "VERSION", lambda n: SLURM_VERSION if n.version else "N/A", "N/A"),
    _of_node("c", "CPUs", "CPUS", lambda n: n.cores),
    _of_node("X", "Sockets", "SOCKETS", lambda n: nodes.layout(n)[0]),
    _of_node("Y", "Cores", "CORES", lambda n: nodes.layout(n)[1]),
    _of_node("Z", "Threads", "THREADS", lambda n: nodes.layout(n)[2]),
    _of_node("z", "SocketCoreThread", "S:C:T", lambda n: _joined(nodes.layout(n), ":"), "0:0:0"),
    _of_node("O", "CPUsLoad", "CPU_LOAD", nodes.cpu_load, "0.00"),
    _of_node("m", "Memory", "MEMORY", lambda n: n.memory_mib),
    _of_node("", "AllocMem", "ALLOCMEM", lambda n: n.memory_allocated_mib),
    _of_node("d", "Disk", "TMP_DISK", lambda n: n.tmp_mib or 0),
    _of_node("e", "FreeMem", "FREE_MEM", _free_memory),
    _of_node("G", "Gres", "GRES", lambda n: nodes.gres(n) or NULL, NULL),
    _of_node("", "GresUsed", "GRES_USED", lambda n: nodes.gres(n, used=True) or NULL, NULL),
    _of_node("f", "Features", "AVAIL_FEATURES", _features, NULL),
    _of_node("b", "features_act", "ACTIVE_FEATURES", _features, NULL),
    constant("V", "Cluster", "CLUSTER", CLUSTER_NAME),
    # cosched has no such settings, and behaves as Slurm does with these.
    constant("r", "Root", "ROOT", "no"),
    constant("h", "OverSubscribe", "OVERSUBSCRIBE", "NO"),
    constant("w", "Weight", "WEIGHT", 1),
    constant("B", "MaxCPUsPerNode", "MAX_CPUS_PER_NODE", "UNLIMITED"),
    constant("I", "PriorityJobFactor", "PRIO_JOB_FACTOR", 1),
    constant("S", "AllocNodes", "ALLOCNODES", "all"),
    constant("", "Comment", "COMMENT", NULL),
    constant("", "Extra", "EXTRA", NULL),
    constant("", "Port", "PORT", 0),
]
