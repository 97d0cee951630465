"""Turns sbatch's counts of nodes, tasks, CPUs, GPUs and memory into chunks.

A task is a rank. Tasks go wherever they fit, unless something is asked for each node or for the
job as a whole. Then there is one chunk for each node, and as few nodes as the options allow.
"""

from dataclasses import dataclass
from itertools import pairwise

from cosched.base.units import plural
from cosched.jobscript import mapping
from cosched.jobscript.origin import COMMAND_LINE, Origin
from cosched.jobscript.pbs.chunks import Shape
from cosched.jobscript.settings import Settings
from cosched.model.request import MAX_GROUPS, WHOLE_GPU, ChunkGroup

# Where several count GPUs, the first is the one whose model is used.
_GPUS = ("gres", "gpus-per-node", "gpus-per-socket", "gpus", "gpus-per-task")
_COUNTS = {"nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task"}
_COUNTS |= {"cpus-per-gpu", "mincpus", "nodelist"}


@dataclass(kw_only=True)
class _Counts:
    """The requested counts, after cosched's own options override sbatch's. Zero is unset."""

    nodes: int
    tasks: int
    node_tasks: int
    task_cpus: int
    job_gpus: int
    node_gpus: int
    task_gpus: int


def slurm_shape(settings: Settings, least_nodes: int) -> Shape:
    """Builds the job's chunks. `least_nodes` applies only if the number of nodes is open."""
    counts = _read_counts(settings)
    _relate_gpus(settings, counts)
    origin = next((amount.origin for amount in settings.amounts.values()), COMMAND_LINE)
    shape = Shape(name="#SBATCH", origin=origin, stated={"cores"}, takes_layout=True)
    shape.counted = bool(_COUNTS & settings.amounts.keys() or counts.nodes or counts.tasks)
    if not settings.amounts.keys().isdisjoint(_GPUS):
        shape.stated.add("gpus")
    settings.all_memory = any(
        name in settings.amounts and not _number(settings, name) for name in ("mem", "mem-per-cpu")
    )
    most_nodes = 0 if settings.nodes else _number(settings, "most-nodes")
    open_range = most_nodes > counts.nodes and not (counts.job_gpus and counts.node_gpus)
    if _has_free_tasks(settings, counts) and (
        not counts.nodes or (open_range and counts.nodes == 1)
    ):
        shape.groups = [_chunk(settings, counts, counts.tasks, 1, counts.task_gpus, own_node=False)]
        return shape

    nodes = _fewest_nodes(settings, counts)
    implied = (counts.tasks and counts.node_tasks) or (counts.job_gpus and counts.node_gpus)
    if open_range or not (counts.nodes or implied):
        most = min(filter(None, (most_nodes, counts.tasks, counts.job_gpus)), default=0)
        # With nothing to share out among them, more nodes would only multiply the job.
        if most > nodes and (counts.tasks or counts.job_gpus):
            shape.node_choices = range(nodes, most + 1)
            nodes = max(nodes, least_nodes)
    if open_range:
        text = f"of a range of nodes, the job gets the fewest it fits: {nodes}"
        settings.hint(_origin(settings, "nodes"), text)
    elif shape.node_choices and counts.node_gpus:
        settings.hint(
            _origin(settings, next((name for name in _GPUS if name in settings.amounts), "ntasks")),
            "these GPUs are for each node, and the job gets the fewest nodes that hold its "
            "tasks; --nodes sets the number",
        )
    shape.groups = _node_chunks(settings, counts, nodes)
    return shape


def _number(settings: Settings, name: str) -> int:
    return amount.number if (amount := settings.amounts.get(name)) else 0


def _origin(settings: Settings, name: str) -> Origin:
    return amount.origin if (amount := settings.amounts.get(name)) else COMMAND_LINE


def _warn(settings: Settings, name: str, text: str) -> None:
    settings.warn(_origin(settings, name), text)


def _read_counts(settings: Settings) -> _Counts:
    sockets = _number(settings, "sockets-per-node")
    if _number(settings, "gpus-per-socket") and not sockets:
        raise _origin(settings, "gpus-per-socket").error(
            "--gpus-per-socket needs --sockets-per-node; or write --gpus-per-node"
        )
    for_node = _number(settings, "gres" if "gres" in settings.amounts else "gpus-per-node")
    if _number(settings, "gpus-per-node") not in (0, for_node):
        _warn(settings, "gpus-per-node", "--gpus-per-node is ignored: --gres sets the GPUs")
    counts = _Counts(
        nodes=settings.nodes or _number(settings, "nodes"),
        tasks=settings.ranks or _number(settings, "ntasks"),
        node_tasks=settings.ranks_per_node or _number(settings, "ntasks-per-node"),
        task_cpus=settings.rank_cores or _number(settings, "cpus-per-task"),
        job_gpus=_number(settings, "gpus"),
        node_gpus=for_node or sockets * _number(settings, "gpus-per-socket"),
        task_gpus=_number(settings, "gpus-per-task"),
    )
    if settings.rank_gpu_milli is not None:
        counts.job_gpus = counts.node_gpus = 0
        counts.task_gpus = -(-settings.rank_gpu_milli // WHOLE_GPU)
    elif settings.amounts.keys().isdisjoint(_GPUS) and not settings.gpu_memory_mib:
        counts.node_gpus = mapping.implied_gpus(settings)
    return counts


def _relate_gpus(settings: Settings, counts: _Counts) -> None:
    """Derives counts of tasks and nodes from counts of GPUs, and the reverse."""
    origin = _origin(settings, "gpus")
    if counts.job_gpus and counts.task_gpus:
        tasks = counts.tasks or counts.job_gpus // counts.task_gpus
        if tasks * counts.task_gpus != counts.job_gpus:
            raise origin.error("--gpus is not --gpus-per-task times the tasks; leave one out")
        counts.tasks, counts.job_gpus = tasks, 0
    if gpu_tasks := _number(settings, "ntasks-per-gpu"):
        if counts.job_gpus:
            counts.tasks = counts.tasks or counts.job_gpus * gpu_tasks
        elif counts.node_gpus and not counts.tasks:
            counts.node_tasks = counts.node_tasks or counts.node_gpus * gpu_tasks
        elif counts.tasks and not (counts.node_gpus or counts.task_gpus):
            counts.job_gpus = -(-counts.tasks // gpu_tasks)
    if counts.job_gpus and counts.node_gpus:
        nodes, rest = divmod(counts.job_gpus, counts.node_gpus)
        most = settings.nodes or _number(settings, "most-nodes") or nodes
        if rest or not counts.nodes <= nodes <= most:
            raise origin.error(
                f"--gpus={counts.job_gpus} is not {plural(counts.node_gpus, 'GPU')} for each node "
                "times the nodes; leave one out"
            )
        counts.nodes = nodes
    if counts.node_gpus and counts.task_gpus:
        served = counts.node_gpus // counts.task_gpus
        if served and not counts.node_tasks and not (counts.tasks and counts.nodes):
            counts.node_tasks = served
        elif served < (counts.node_tasks or -(-max(1, counts.tasks) // max(1, counts.nodes))):
            _warn(settings, "gpus-per-task", "a node gets more GPUs than asked, to serve its tasks")
    if not (counts.job_gpus or counts.node_gpus or counts.task_gpus):
        for name in ("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu"):
            if name in settings.amounts:
                _warn(settings, name, f"--{name} is ignored: the job asks for no GPU")


def _has_free_tasks(settings: Settings, counts: _Counts) -> bool:
    """Whether the tasks may go on any nodes, since nothing is requested for each node."""
    for_nodes = ("mem", "mincpus", "nodelist", "overcommit")
    return counts.tasks > 1 and not (
        counts.node_tasks
        or counts.job_gpus
        or counts.node_gpus
        or settings.node_devices
        or any(_number(settings, name) for name in for_nodes)
    )


def _fewest_nodes(settings: Settings, counts: _Counts) -> int:
    nodes = counts.nodes or max(1, len(settings.hosts))
    if counts.tasks and counts.node_tasks:
        needed = -(-counts.tasks // counts.node_tasks)
        most = settings.nodes or _number(settings, "most-nodes") or needed
        if needed > most:
            _warn(settings, "ntasks-per-node", "--ntasks-per-node is too few for --ntasks")
            counts.node_tasks = 0
        nodes = max(nodes, min(needed, most))
    if 0 < counts.tasks < nodes:
        _warn(settings, "ntasks", f"{plural(counts.tasks, 'task')} cannot fill {nodes} nodes")
        nodes = counts.tasks
    if 0 < counts.job_gpus < nodes:
        raise _origin(settings, "gpus").error(
            f"--gpus={counts.job_gpus} is a total, and too few for {nodes} nodes; write "
            f"--gpus-per-node={counts.job_gpus} for that many on each"
        )
    if len(settings.hosts) > nodes:
        settings.allowed_hosts = frozenset(settings.hosts)
    elif len(settings.hosts) > MAX_GROUPS - 3:
        raise _origin(settings, "nodelist").error(f"at most {MAX_GROUPS - 3} nodes can be named")
    return nodes


def _node_chunks(settings: Settings, counts: _Counts, nodes: int) -> list[ChunkGroup]:
    """Builds a chunk for each node. The first nodes get any remainder of tasks and GPUs."""
    tasks = counts.tasks or nodes * (counts.node_tasks or 1)
    each_tasks, fuller = divmod(tasks, nodes)
    each_gpus, richer = divmod(counts.job_gpus, nodes)
    hosts = [] if settings.allowed_hosts else settings.hosts[:nodes]
    groups = []
    for first, end in pairwise(sorted({*range(len(hosts) + 1), fuller, richer, nodes})):
        ranks = each_tasks + (first < fuller)
        gpus = max(counts.node_gpus, each_gpus + (first < richer), counts.task_gpus * ranks)
        host = hosts[first] if first < len(hosts) else None
        groups.append(_chunk(settings, counts, end - first, ranks, gpus, own_node=True, host=host))
    return groups


def _chunk(
    settings: Settings,
    counts: _Counts,
    count: int,
    ranks: int,
    gpus: int,
    *,
    own_node: bool,
    host: str | None = None,
) -> ChunkGroup:
    cores = (1 if _number(settings, "overcommit") else ranks) * (counts.task_cpus or 1)
    if not settings.rank_cores:
        cores = max(cores, gpus * _number(settings, "cpus-per-gpu"), _number(settings, "mincpus"))
    memory_mib = (
        _number(settings, "mem")
        + cores * _number(settings, "mem-per-cpu")
        + gpus * _number(settings, "mem-per-gpu")
    )
    named = (settings.amounts[name].model for name in _GPUS if name in settings.amounts)
    return ChunkGroup(
        count=count,
        ranks=ranks,
        cores=cores,
        gpus=gpus,
        gpu_milli=_number(settings, "gpu-milli") or WHOLE_GPU,
        gpu_model=next(filter(None, named), None),
        memory_mib=memory_mib or None,
        own_node=own_node,
        host=host,
    )
