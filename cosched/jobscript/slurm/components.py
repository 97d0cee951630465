"""Reads the components of a heterogeneous job, and joins their sizes into one request.

Each component has its own size and partition. All else belongs to the whole job.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from cosched.base.errors import BadInputError
from cosched.base.units import plural
from cosched.jobscript import mapping
from cosched.jobscript.arguments import Statement
from cosched.jobscript.origin import COMMAND_LINE
from cosched.jobscript.settings import Settings
from cosched.jobscript.size import ambiguous
from cosched.jobscript.size.resolve import Size, resolve_size
from cosched.jobscript.slurm.options import SECTIONS, SLURM_OPTIONS
from cosched.jobscript.slurm.resources import read_lists
from cosched.model.policy import DEFAULT_QUEUE
from cosched.model.request import MAX_COMPONENTS, MAX_GROUPS, ChunkGroup, Request


def _flags(*names: str) -> set[str]:
    return {SLURM_OPTIONS[name].flags for name in names}


_SECTIONS = ("Scheduling", "Files and environment", "This command")
_WHOLE_JOB = {option.flags for name in _SECTIONS for option in SECTIONS[name]}
_WHOLE_JOB |= _flags("--time", "--workdir", "--hint", "--threads-per-core", "--switches")
_WHOLE_JOB -= _flags("--partition")
# The job would run wrongly without the second value of one of these.
_NEVER_DROPPED = _flags("--licenses", "--dependency", "--reservation", "--begin", "--array")


def read_later_components(settings: Settings, variables: Sequence[Statement]) -> list[Settings]:
    """Returns the settings of each component after the first, whose own are in `settings`.

    `variables` are the options from the environment, which hold for every component.
    """
    first, *later = settings.components
    if len(later) >= MAX_COMPONENTS:
        raise BadInputError(f"a job may have at most {MAX_COMPONENTS} components")
    given = {each.option.flags: each for each in first if each.option}
    components = []
    for statements in later:
        own = Settings(
            site=settings.site,
            submit_host=settings.submit_host,
            submitter=settings.submitter,
            dialect="slurm",
        )
        if excluded := settings.raw_values.get("exclude"):
            own.raw_values["exclude"] = excluded
        for_the_job = {}
        # The command line beats the variables, and those beat the script.
        in_script = [each for each in statements if each.origin.in_script]
        for each in [*in_script, *variables, *statements[len(in_script) :]]:
            if not (each.option and each.option.flags in _WHOLE_JOB):
                each.apply(own)
            elif each not in variables:
                for_the_job[each.option.flags] = each
        for flags, each in for_the_job.items():
            _give_to_job(settings, each, given.setdefault(flags, each))
        for flag, raw in own.container.items():
            if (of_job := settings.container.get(flag)) is None or of_job.text != raw.text:
                raise raw.origin.error(
                    f"{flag} holds for the whole job, so give it to the first component; or give "
                    "each of srun's commands its own"
                )
        read_lists(own)
        ambiguous.resolve(own)
        mapping.map_queue(own)
        for field, value in own.spec.items():
            if field != "queue" and settings.spec.setdefault(field, value) != value:
                raise BadInputError(f"the components differ in their {field}; a job has only one")
        components.append(own)
    return components


def _give_to_job(settings: Settings, statement: Statement, first: Statement) -> None:
    assert statement.option
    if statement is first:
        statement.apply(settings)
    elif statement.value != first.value:
        text = f"{statement.flag} holds for the whole job, and an earlier component gives another"
        if statement.option.flags in _NEVER_DROPPED:
            raise statement.origin.error(f"{text}; keep one")
        settings.warn(statement.origin, f"{text}, so this one is ignored")


def joined_size(settings: Settings, later: Sequence[Settings]) -> Size:
    """Returns the size of all components together."""
    every = [settings, *later]
    sizes = [_size(each, number) for number, each in enumerate(every)]
    exclusive = any(size.request.exclusive for size in sizes)
    groups = [
        group
        for number, (each, size) in enumerate(zip(every, sizes, strict=True))
        for group in _groups(each, size.request, number, exclusive)
    ]
    if len(groups) > MAX_GROUPS:
        raise BadInputError(f"the job has over {MAX_GROUPS} unlike parts")
    for each in later:
        settings.warnings |= each.warnings
        settings.hints |= each.hints
    if exclusive and not all(size.request.exclusive for size in sizes):
        settings.hint(COMMAND_LINE, "one component is exclusive, so all get whole nodes")
    request = replace(
        sizes[0].request,
        groups=tuple(groups),
        exclusive=exclusive,
        for_memory=exclusive and all(s.request.for_memory for s in sizes if s.request.exclusive),
        declines_gpus=any(size.request.declines_gpus for size in sizes),
    )
    return Size(request, True, request.memory_mib, sizes[0].options)


def _size(settings: Settings, number: int) -> Size:
    """Unlike a whole job, a component is not tried on more nodes, so hints of that are replaced."""
    hints = dict(settings.hints)
    size = resolve_size(settings)
    if size.node_choices:
        settings.hints = hints
        nodes = plural(size.node_choices.start, "node")
        settings.hint(COMMAND_LINE, f"component {number} gets {nodes}; --nodes sets the number")
    return size


def _groups(settings: Settings, request: Request, number: int, exclusive: bool) -> list[ChunkGroup]:
    queue = (settings.spec.get("queue") or DEFAULT_QUEUE) if number else None
    if queue and "," in queue:
        raise BadInputError("--partition: only the first component may name several")
    # Unless it counts nodes, a component of one chunk may lie beside another.
    counts_nodes = settings.nodes or not settings.amounts.keys().isdisjoint(("nodes", "nodelist"))
    may_share = request.nodes == 1 and not (counts_nodes or exclusive)
    return [
        replace(
            group,
            component=number,
            component_queue=queue,
            own_node=group.own_node and not may_share,
        )
        for group in request.groups
    ]
