"""Resolves a job's size from all of its options.

In order: the chunks, the layout options, the totals for the whole job, `place=`, and the
amounts for each rank. The command line beats the script; two values from one source must agree.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from cosched.base.errors import BadInputError
from cosched.base.units import MAX_MEMORY_MIB, format_size, plural
from cosched.jobscript import mapping, values
from cosched.jobscript.origin import COMMAND_LINE, Origin
from cosched.jobscript.pbs import chunks as pbs_chunks
from cosched.jobscript.pbs.chunks import Shape
from cosched.jobscript.pbs.lists import AMOUNTS, SHAPES
from cosched.jobscript.settings import Settings
from cosched.jobscript.sge.resources import sge_shape
from cosched.jobscript.size.layout import lay_out
from cosched.jobscript.size.size_options import size_options
from cosched.jobscript.slurm.size import slurm_shape
from cosched.model import features
from cosched.model.payload import Dialect
from cosched.model.request import (
    MAX_COUNT,
    MAX_EXCLUDED,
    MAX_GROUPS,
    WHOLE_GPU,
    ChunkGroup,
    Request,
)
from cosched.model.spec import SizeOptions

_MAX_DEVICE_KINDS = 64
_MAX_EXCLUSIONS = 50_000
_MAX_RANKS_PER_CORE = 64
_PER_PROCESS = ("pmem", "pvmem")
# The options and resources that count cores, or give memory for each.
_BY_THE_CORE = {"cpus-per-task", "cpus-per-gpu", "mincpus", "overcommit", "mem-per-cpu"}
_BY_THE_CORE |= {"ncpus", "pe", "slots", *_PER_PROCESS}
_SHAPES: dict[Dialect, Callable[[Settings, int], Shape]] = {"slurm": slurm_shape, "sge": sge_shape}


class Size(Struct, frozen=True):
    request: Request
    # False if no option gives a count, so that the job has the default of one rank on one core.
    counts_stated: bool
    # The total asked for. The request's sum may be a little more, since each chunk is rounded up.
    memory_mib: int | None
    options: SizeOptions
    # The acceptable numbers of nodes, if the job leaves that open. `request` uses the first.
    node_choices: range = range(0)


class _Total(Struct, frozen=True):
    name: str
    amount: int
    origin: Origin


def resolve_size(settings: Settings, nodes: int = 1) -> Size:
    """Returns the job's size. `nodes` is one of an earlier result's `node_choices`."""
    settings.exclusive |= any(entry.exclusive for entry in settings.implied)
    shape = _shape(settings, nodes)
    arrangement = pbs_chunks.read_place(settings)
    cores = None if settings.rank_cores else _count(settings, shape, "ncpus", "cores")
    gpus = _count(settings, shape, "ngpus", "gpus") if settings.rank_gpu_milli is None else None
    memory = None if settings.rank_memory_mib else _memory(settings, shape)
    laid_out = bool(settings.ranks or settings.ranks_per_node or settings.nodes)
    laid_out &= not shape.takes_layout

    groups = lay_out(settings, shape) if laid_out else shape.groups
    if cores:
        groups = _spread(settings, groups, cores, "cores")
        if any(group.cores < group.ranks for group in groups):
            if laid_out:
                raise cores.origin.error("ncpus is less than a core for each rank; add --cores N")
            if shape.name == "nodes":
                groups = [replace(group, ranks=min(group.ranks, group.cores)) for group in groups]
    if gpus:
        groups = _spread(settings, groups, gpus, "gpus")
    if memory:
        groups = _spread_memory(groups, memory)
    if not laid_out:
        groups = _arranged(settings, groups, arrangement)
    groups = [_with_rank_amounts(settings, group) for group in groups]
    states_gpus = gpus is not None or "gpus" in shape.stated or settings.rank_gpu_milli is not None
    if not (states_gpus or any(group.gpus for group in groups)):
        groups = _with_implied_gpus(settings, shape, groups, laid_out)
    groups = [_with_constraints(settings, group) for group in groups]
    groups = [_with_defaults_marked(settings, shape, group) for group in groups]
    if exclusive := settings.exclusive or settings.all_memory:
        names_cores = bool(settings.rank_cores or cores)
    else:
        may_get_gpus = not (states_gpus or any(group.gpus for group in groups))
        one_each = (group for group in groups if group.cores == group.ranks)
        names_cores = may_get_gpus and any(_names_cores(settings, shape, g) for g in one_each)
    request = Request(
        groups=tuple(_on_host(settings, groups)),
        exclusive=exclusive,
        for_memory=exclusive and not settings.exclusive,
        threads_per_core=settings.threads_per_core,
        max_switches=settings.max_switches,
        switch_wait_s=settings.switch_wait_s,
        names_cores=names_cores,
        declines_gpus=states_gpus and not any(group.gpus for group in groups),
    )

    _check(settings, shape, request)
    _warn_of_mixture(settings, request, laid_out)
    counted = settings.resources.keys() & {*SHAPES, "ncpus", "mpiprocs", "ompthreads"}
    return Size(
        request,
        counts_stated=bool(laid_out or settings.rank_cores or counted or shape.counted),
        memory_mib=(
            memory.amount if memory and memory.name not in _PER_PROCESS else request.memory_mib
        ),
        options=size_options(settings, request, shape.stated),
        node_choices=range(0) if laid_out or len(shape.node_choices) < 2 else shape.node_choices,
    )


def _shape(settings: Settings, nodes: int) -> Shape:
    given = [raw for name, raw in settings.resources.items() if name in SHAPES + AMOUNTS]
    if settings.dialect in _SHAPES and settings.resources.keys().isdisjoint(SHAPES):
        return _SHAPES[settings.dialect](settings, nodes)
    if settings.amounts and settings.dialect in _SHAPES:
        first = next(iter(settings.amounts.values()))
        settings.warn(first.origin, "all of the script's size gives way to the command line's -l")
    elif settings.amounts and given:
        raise given[0].origin.error(
            "the script gives its size with -l, so sbatch's options cannot change it; edit the "
            "line, or use qsub -l"
        )
    elif settings.amounts:
        return slurm_shape(settings, nodes)
    return pbs_chunks.read_shape(settings)


def _with_implied_gpus(
    settings: Settings, shape: Shape, groups: list[ChunkGroup], laid_out: bool
) -> list[ChunkGroup]:
    """Adds the GPUs that --gpu-mem or the site's map implies, to a job that names none."""
    if settings.gpu_memory_mib:
        # The smallest share, which the daemon raises to hold the memory.
        return [replace(g, gpus=g.ranks if laid_out else 1, gpu_milli=1) for g in groups]
    if not (gpus := mapping.implied_gpus(settings)):
        return groups
    first, *others = groups
    if first.own_node or first.count == 1 or (shape.name == "select" and not laid_out):
        return [replace(group, gpus=gpus) for group in groups]
    # Free ranks have no nodes to count by, so the job gets them once.
    return [replace(first, count=1, gpus=gpus), replace(first, count=first.count - 1), *others]


def _count(settings: Settings, shape: Shape, name: str, field: str) -> _Total | None:
    raw = settings.resources.get(name)
    if not raw:
        return None
    with raw.origin.reading(name, raw.text):
        amount = values.integer(raw.text, 0 if field == "gpus" else 1, MAX_COUNT)
    return _against_chunks(settings, _Total(name, amount, raw.origin), shape, field)


def _memory(settings: Settings, shape: Shape) -> _Total | None:
    totals = []
    for name in ("mem", "pmem", "vmem", "pvmem"):
        if raw := settings.resources.get(name):
            with raw.origin.reading(name, raw.text):
                if size_mib := pbs_chunks.memory_mib(settings, name, raw):
                    totals.append(_Total(name, size_mib, raw.origin))
    physical = [total for total in totals if "v" not in total.name]
    # Virtual memory counts only if no option gives physical memory.
    candidates = physical if physical or "memory_mib" in shape.stated else totals
    if not candidates:
        return None
    chosen = min(candidates, key=lambda total: total.origin.in_script)
    for other in candidates:
        if other is not chosen and not chosen.origin.beats(other.origin):
            settings.warn(other.origin, f"{other.name} is ignored: {chosen.name} sets the memory")
    return _against_chunks(settings, chosen, shape, "memory_mib")


def _against_chunks(settings: Settings, total: _Total, shape: Shape, field: str) -> _Total | None:
    """Returns the total, or None if the chunks already set that amount."""
    if field not in shape.stated or total.origin.beats(shape.origin):
        return total
    if shape.origin.beats(total.origin) or total.name in _PER_PROCESS:
        return None
    each = {getattr(group, field) for group in shape.groups}
    whole = getattr(Request(groups=tuple(shape.groups)), field)
    if shape.name == "nodes" and field == "cores" and total.amount < whole:
        # Torque ignores it, so the script ran at the larger size.
        if each != {total.amount}:
            settings.warn(
                total.origin, f"{total.amount} cores are fewer than nodes= gives: {whole}"
            )
    elif total.amount != whole and each != {total.amount}:
        raise total.origin.error(
            f"{total.name} disagrees with the amount in {shape.name}= ({shape.origin}); keep one"
        )
    return None


def _spread(
    settings: Settings, groups: list[ChunkGroup], total: _Total, field: str
) -> list[ChunkGroup]:
    """Divides a total over the chunks: cores in proportion to their ranks, and GPUs evenly."""
    weights = [group.ranks if field == "cores" else 1 for group in groups]
    whole = sum(group.count * weight for group, weight in zip(groups, weights, strict=True))
    chunks = sum(group.count for group in groups)
    claim = f"{total.name}={total.amount} is a total for the job"
    if any(total.amount * weight % whole for weight in weights):
        raise total.origin.error(
            f"{claim}, and does not divide over its {chunks} chunks; say what each one needs, "
            f"as in select={chunks}:{total.name}=N"
        )
    if chunks > 1 and total.amount:
        settings.hint(total.origin, f"{claim}, shared by its {chunks} chunks")
    return [
        replace(group, **{field: total.amount * weight // whole})
        for group, weight in zip(groups, weights, strict=True)
    ]


def _spread_memory(groups: list[ChunkGroup], total: _Total) -> list[ChunkGroup]:
    # PBS assumes one process for each core.
    sharers = 1 if total.name in _PER_PROCESS else sum(g.count * g.cores for g in groups)
    return [replace(g, memory_mib=-(-total.amount * g.cores // sharers)) for g in groups]


def _with_rank_amounts(settings: Settings, group: ChunkGroup) -> ChunkGroup:
    ranks = group.ranks
    if settings.rank_cores:
        group = replace(group, cores=ranks * settings.rank_cores, threads=None)
    if settings.rank_memory_mib:
        group = replace(group, memory_mib=ranks * settings.rank_memory_mib)
    if settings.rank_gpu_milli is not None:
        whole, share = divmod(settings.rank_gpu_milli, WHOLE_GPU)
        group = replace(group, gpus=ranks * (1 if share else whole), gpu_milli=share or WHOLE_GPU)
    return group


def _with_constraints(settings: Settings, group: ChunkGroup) -> ChunkGroup:
    """Adds the GPU model and memory, the devices, scratch space, and which nodes it may have."""
    devices = settings.node_devices | {k: group.ranks * n for k, n in settings.rank_devices.items()}
    # The queue's entry is last, so a resource's model wins.
    implied_model = next((entry.gpu_model for entry in settings.implied if entry.gpu_model), None)
    implied_mib = [int(entry.gpu_memory or 0) for entry in settings.implied]
    model = settings.gpu_model or group.gpu_model or implied_model
    gpu_memory_mib = settings.gpu_memory_mib or max([settings.least_gpu_memory_mib, *implied_mib])
    return replace(
        group,
        gpu_model=model if group.gpus else None,
        gpu_memory_mib=gpu_memory_mib if group.gpus and gpu_memory_mib else None,
        devices=tuple(sorted(devices.items())),
        tmp_mib=settings.tmp_mib,
        excluded_hosts=settings.excluded_hosts,
        allowed_hosts=settings.allowed_hosts,
        constraint=features.joined("&", [settings.constraint, group.constraint]),
    )


def _with_defaults_marked(settings: Settings, shape: Shape, group: ChunkGroup) -> ChunkGroup:
    """Marks the cores and memory of a GPU chunk that the daemon should default.

    More ranks than GPUs count as a number of cores, since scripts write `-n 4` to get four.
    """
    if not group.gpus or settings.exclusive or settings.all_memory:
        return group
    names_cores = group.ranks > group.gpus or _names_cores(settings, shape, group)
    return replace(group, default_cores=not names_cores, default_memory=not group.memory_mib)


def _names_cores(settings: Settings, shape: Shape, group: ChunkGroup) -> bool:
    return bool(
        settings.rank_cores
        or group.cores != group.ranks
        or group.threads
        or (shape.name in SHAPES and "cores" in shape.stated)
        or not _BY_THE_CORE.isdisjoint([*settings.amounts, *settings.resources])
        # Grid Engine's memory is for each slot.
        or (shape.name == "-pe" and group.memory_mib and not settings.rank_memory_mib)
    )


def _arranged(settings: Settings, groups: list[ChunkGroup], arrangement: str) -> list[ChunkGroup]:
    chunks = sum(group.count for group in groups)
    if arrangement == "free" or chunks == 1:
        return groups
    if arrangement == "scatter":
        return [replace(group, own_node=True) for group in groups]
    origin = settings.resources["place"].origin
    if groups[0].own_node and "nodes" in settings.resources:
        if settings.resources["nodes"].origin.beats(origin):
            return groups
        raise origin.error(f"place=pack means one node, but nodes= asks for {chunks}; keep one")
    with origin.reading("place=pack"):
        return [pbs_chunks.packed(groups)]


def _on_host(settings: Settings, groups: list[ChunkGroup]) -> list[ChunkGroup]:
    raw = settings.resources.get("host")
    if not raw:
        return groups
    if len(groups) > 1 or (groups[0].own_node and groups[0].count > 1):
        raise raw.origin.error("host= names one node; name several as in nodes=a:ppn=2+b:ppn=2")
    with raw.origin.reading("host"):
        return [replace(groups[0], host=values.label(raw.text))]


def _check(settings: Settings, shape: Shape, request: Request) -> None:
    if settings.gpu_model and not request.gpus:
        raise BadInputError("--gpu-model is given, but the job asks for no GPU; add --gpus 1")
    if settings.gpu_memory_mib and not request.gpus:
        raise BadInputError("--gpu-mem is given, but the job asks for 0 GPUs; leave one out")
    if len(request.groups) > MAX_GROUPS:
        raise shape.origin.error(f"the job has over {MAX_GROUPS} unlike parts")
    if len(request.groups) * len(settings.excluded_hosts) > _MAX_EXCLUSIONS:
        raise BadInputError("--exclude: the list is too long for a job with so many unlike parts")
    allowed = len(settings.allowed_hosts)
    if allowed > MAX_EXCLUDED or len(request.groups) * allowed > _MAX_EXCLUSIONS:
        raise BadInputError("--nodelist: the list is too long; choose nodes by --constraint")
    if settings.wants_like_nodes and request.nodes != 1:
        raise BadInputError(
            "--constraint: [a|b] cannot keep several nodes alike; name one feature, or write a|b "
            "to allow a mix, or add --nodes=1"
        )
    if len(settings.rank_devices | settings.node_devices) > _MAX_DEVICE_KINDS:
        raise BadInputError(f"--device: a job may name at most {_MAX_DEVICE_KINDS} kinds")
    for group in request.groups:
        if group.constraint:
            features.named_in(group.constraint)
        if group.host in group.excluded_hosts:
            raise BadInputError(f"--exclude: the job also asks for the node {group.host!r}")
        amounts = [("chunks", group.count), ("ranks on one node", group.ranks)]
        amounts += [("cores on one node", group.cores), ("GPUs on one node", group.gpus)]
        amounts += [(f"{kind} devices on one node", number) for kind, number in group.devices]
        for noun, amount in amounts:
            if amount > MAX_COUNT:
                raise shape.origin.error(f"{amount:,} {noun} are over the limit of {MAX_COUNT:,}")
        if group.ranks > _MAX_RANKS_PER_CORE * group.cores:
            raw = settings.resources.get("mpiprocs")
            raise (raw or shape).origin.error(
                f"{group.ranks:,} ranks on {plural(group.cores, 'core')} are over the limit of "
                f"{_MAX_RANKS_PER_CORE} for each core; "
                + (
                    "leave out --overcommit"
                    if shape.takes_layout
                    else "raise ncpus or lower mpiprocs"
                )
            )
        if (group.memory_mib or 0) > MAX_MEMORY_MIB:
            raise shape.origin.error("the job asks for more memory than any machine has")


def _warn_of_mixture(settings: Settings, request: Request, laid_out: bool) -> None:
    """Notes the totals if long options, which count by rank, are mixed with `-l`'s chunks."""
    resources = [raw for name, raw in settings.resources.items() if name in SHAPES + AMOUNTS]
    by_rank = (settings.rank_cores, settings.rank_gpu_milli, settings.rank_memory_mib)
    if not resources or not (laid_out or any(amount is not None for amount in by_rank)):
        return
    if laid_out or request.ranks > 1 or not all(raw.origin.in_script for raw in resources):
        parts = [plural(request.ranks, "rank"), plural(request.cores, "core")]
        parts.append(plural(request.gpus, "GPU"))
        if request.memory_mib:
            parts.append(f"{format_size(request.memory_mib)} of memory")
        settings.hint(
            COMMAND_LINE,
            f"long options override -l ({resources[0].origin}); in all, the job now asks for "
            + ", ".join(parts),
        )
