"""cosched status."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from msgspec.structs import replace

from cosched.cli.arguments import Parser
from cosched.cli.occupancy import declines_fillers, occupancy
from cosched.cli.output import print_json, printable
from cosched.cli.table import align, expand_names, known, known_size, paint, screen_width, shorten
from cosched.client import Client
from cosched.core.errors import BadInputError
from cosched.core.units import format_size, plural
from cosched.cpu_list import format_cpu_list
from cosched.net.views import NodeJobView, NodeView
from cosched.usage import JobUsage

_MOST_IN_DETAIL = 8


def status(argv: list[str]) -> None:
    parser = Parser(
        "cosched status",
        "Show which cores and GPUs belong to CPU jobs, to GPU jobs or to nobody, beside their\n"
        "measured use. A large cluster is grouped; named nodes are shown with their jobs.",
        "cosched status\ncosched status n07\ncosched status --all 'gpu*'",
    )
    parser.add_argument("nodes", nargs="*", metavar="NODE", help="a name, or a pattern with *")
    parser.flag("-a", "--all", help="a row for each node, however many there are")
    parser.flag("--json", help="print everything that is known")
    arguments = parser.parse_intermixed_args(argv)
    patterns = expand_names(arguments.nodes)
    view = Client().status()
    for pattern in patterns:
        if not any(fnmatchcase(node.name, pattern) for node in view.nodes):
            raise BadInputError(f"no node matches {pattern!r}; `cosched status` lists them")
    if patterns:
        chosen = (n for n in view.nodes if any(fnmatchcase(n.name, p) for p in patterns))
        view = replace(view, nodes=tuple(chosen))
    if arguments.json:
        print_json(view)
        return
    lines = occupancy(view, screen_width(), every_node=arguments.all)
    if patterns and len(view.nodes) <= _MOST_IN_DETAIL:
        lines += [line for node in view.nodes for line in _details(node)]
    print("\n".join(lines))


def _details(node: NodeView) -> Iterator[str]:
    yield ""
    yield (
        f"{paint(node.name, 'bold')}: {plural(node.cores, 'core')} on {node.physical_cores} "
        f"physical, {plural(node.numa_nodes, 'NUMA node')}{', emulated' * node.emulated}"
    )
    if declines_fillers(node):
        yield "It declines fillers, for want of a cpu cgroup; `cosched check` there says why."
    elif node.cores_idle:
        yield f"Held but idle, and open to fillers: {plural(node.cores_idle, 'core')}"
    for kind, (allocated, installed) in node.devices.items():
        yield f"{kind}: {allocated} of {installed} allocated"
    index_of = {gpu.uuid: index for index, gpu in enumerate(node.gpu_devices)}
    if node.gpu_devices:
        rows = [["GPU", "MODEL", "ALLOC", "USED", "MEMORY", "POWER", "NEAR CORES"]]
        rows += [
            [
                str(index),
                printable(gpu.model),
                f"{gpu.allocated:g}",
                known(gpu.utilisation_percent, "{:.0f}%"),
                f"{known_size(gpu.memory_used_mib)}/{known_size(gpu.memory_mib)}",
                known(gpu.power_w, "{:.0f} W"),
                format_cpu_list(gpu.near_cores) or "?",
            ]
            for index, gpu in enumerate(node.gpu_devices)
        ]
        yield from align(rows, "<<>>>><")
    if node.jobs:
        rows = [["JOB", "NAME", "USER", "CORE IDS", "USED", "GPUS", "USED", "MEMORY", "USED"]]
        for job in node.jobs:
            usage = job.usage or JobUsage()
            gpus = format_cpu_list(index_of[uuid] for uuid in job.gpu_uuids if uuid in index_of)
            rows.append(
                [
                    job.id,
                    shorten(printable(job.name), 14),
                    printable(job.user),
                    _core_ids(job),
                    known(usage.cores, "{:.1f}"),
                    gpus or "-",
                    known(usage.gpu_utilisation_percent, "{:.0f}%") if gpus else "-",
                    format_size(job.memory_mib),
                    known_size(usage.memory_mib),
                ]
            )
        yield from align(rows, "<<<<><>>>")


def _core_ids(job: NodeJobView) -> str:
    if job.frozen:
        return "frozen"
    return "fills " * job.filling + format_cpu_list(job.core_ids)
