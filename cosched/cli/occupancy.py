"""The picture that `cosched status` draws: a row for each node, or for each kind of node."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean

from msgspec.structs import replace

from cosched.cli.output import printable
from cosched.cli.table import GAP, align, column_widths, fold_names, paint, shorten, width_of
from cosched.core.units import format_duration, format_size, plural
from cosched.cpu_list import format_cpu_list
from cosched.net.views import ClusterView, Enforcement, NodeView

_MOST_ROWS = 40
_MOST_FAULTS = 10
_MOST_NOTES = 4
_GPU_MAP_WIDTH = 8
_CORE_MAP_WIDTHS = 8, 64
_HEADING = ["NODE", "STATE", "CORES", "ALLOC", "USED", "GPUS", "ALLOC", "USED", "MEMORY", "USED"]
_SIDES = "<<<>><>>>>"
_CORE_MAP = 2
# Each letter's meaning and colour, in the order that a scaled map shows them.
_LETTERS = {
    "C": ("CPU job", "cyan"),
    "L": ("lent", "blue"),
    "G": ("GPU job", "magenta"),
    "g": ("shared", "magenta"),
    "F": ("filler", "bright_green"),
    "i": ("held but idle", "bold yellow"),
    "o": ("used outside jobs", "red"),
    "r": ("reserved", "green"),
    ".": ("free", "dim"),
    "s": ("stranded", "yellow"),
    "x": ("out of service", "red"),
}
_MIXES = {
    frozenset(): "idle",
    frozenset({"cpu"}): "CPU jobs",
    frozenset({"gpu"}): "GPU jobs",
    frozenset({"cpu", "gpu"}): "CPU and GPU jobs",
}


def occupancy(view: ClusterView, width: int, *, every_node: bool = False) -> list[str]:
    nodes = view.nodes
    if not nodes:
        return ["The cluster has no nodes yet; `cosched join` on a node adds it."]
    grouped = len(nodes) > _MOST_ROWS and not every_node
    groups = _by_kind(nodes) if grouped else [[node] for node in nodes]
    labels = [(g[0].name if len(g) == 1 else f"{len(g)} nodes", g[0].state) for g in groups]
    totals = [nodes] if len(groups) > 1 else []
    labels += [("total", "")] * len(totals)
    heading, *rows = _table([*groups, *totals], labels, width)
    lines = [_headline(view), "", heading]
    for position, row in enumerate(rows):
        if position and position % _MOST_ROWS == 0 and position < len(groups):
            lines += ["", heading]
        lines.append(row)
        if grouped and position < len(groups):
            names = fold_names(node.name for node in groups[position])
            lines.append(shorten(f"  {_mix(groups[position][0])}: {names}", width))
    # One node's are never cut, since there would be no other way to see them.
    most = _MOST_NOTES if len(nodes) > 1 else nodes[0].gpus
    notes = [
        *_daemon_notes(view),
        *_faults(nodes),
        *_some(list(_idle_gpus(nodes)), "with idle GPUs", most),
    ]
    notes += _some(list(_outsiders(nodes)), "with GPUs used outside jobs", most)
    notes += _declining(nodes, view.fillers_pending)
    notes += _enforcement(nodes)
    if grouped:
        notes.append("Nodes are grouped. --all shows each, and `cosched status NODE` its jobs.")
    wrapped = (textwrap.wrap(printable(note), width, subsequent_indent="  ") for note in notes)
    return [*lines, "", *_legend(nodes, width), *(line for note in wrapped for line in note)]


def _daemon_notes(view: ClusterView) -> Iterator[str]:
    if view.store_fault:
        yield f"No job can start or end: {view.store_fault}."
    if older := [n.name for n in view.nodes if n.protocol and n.protocol < view.protocol]:
        yield f"These agents are older than the daemon, so lack features: {fold_names(older)}."


def _headline(view: ClusterView) -> str:
    emulated = sum(node.emulated for node in view.nodes)
    if emulated == len(view.nodes):
        nodes = plural(emulated, "emulated node")
    else:
        nodes = plural(len(view.nodes), "node") + (f" ({emulated} emulated)" if emulated else "")
    held = f", {view.held} held" if view.held else ""
    frozen = f", {view.frozen} frozen" if view.frozen else ""
    fillers = len(
        {job.id for node in view.nodes for job in node.jobs if job.filling and not job.frozen}
    )
    running = f"{plural(view.running, 'job')} running"
    running += f" ({plural(fillers, 'filler')})" if fillers else ""
    return f"{nodes}; {running}{frozen}, {view.pending} pending{held}"


def _mix(node: NodeView) -> str:
    return _MIXES[frozenset(job.kind for job in node.jobs)]


def _by_kind(nodes: Sequence[NodeView]) -> list[list[NodeView]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[node.state != "up", node.state, -node.gpus, -node.cores, _mix(node)].append(node)
    return [groups[kind] for kind in sorted(groups)]


def _table(
    groups: Sequence[Sequence[NodeView]], labels: list[tuple[str, str]], width: int
) -> list[str]:
    """The core map takes the width that is left. Memory goes first when there is too little."""
    rows = [list(_HEADING)]
    for nodes, (label, state) in zip(groups, labels, strict=True):
        rows.append([label, paint(state, "" if state == "up" else "red"), "", *_figures(nodes)])
    narrowest, widest = _CORE_MAP_WIDTHS
    while True:
        widths = column_widths(rows)
        room = width - sum(widths) + widths[_CORE_MAP] - len(GAP) * (len(widths) - 1)
        if room >= narrowest or len(widths) <= _HEADING.index("MEMORY"):
            break
        rows = [row[:-1] for row in rows]
    most_cores = max(node.cores for nodes in groups for node in nodes)
    room = min(widest, max(narrowest, min(room, most_cores)))
    for row, nodes in zip(rows[1:], groups, strict=True):
        row[_CORE_MAP] = _draw("".join(map(_core_letters, nodes)), room)
    return align(rows, _SIDES)


def _figures(nodes: Sequence[NodeView]) -> list[str]:
    """A measured total covers the nodes that answer, and is unknown if any of those is."""
    answering = [node for node in nodes if node.state != "unreachable"]
    cores_used = _sum_if_known(node.cores_used for node in answering)
    memory_used = _sum_if_known(node.memory_used_mib for node in answering)
    gpus = [gpu for node in nodes for gpu in node.gpu_devices]
    percents = [gpu.utilisation_percent for gpu in gpus if gpu.utilisation_percent is not None]
    memory = (sum(n.memory_allocated_mib for n in nodes), sum(n.memory_mib for n in nodes))
    return [
        f"{sum(node.cores_allocated for node in nodes)}/{sum(node.cores for node in nodes)}",
        "?" if cores_used is None else f"{cores_used:.{1 if cores_used < 100 else 0}f}",
        _draw("".join(map(_gpu_letters, nodes)), _GPU_MAP_WIDTH) or "-",
        f"{round(sum(gpu.allocated for gpu in gpus), 2):g}/{len(gpus)}" if gpus else "-",
        f"{fmean(percents):.0f}%" if percents else "?" if gpus else "-",
        f"{format_size(memory[0]) if memory[0] else 0}/{format_size(memory[1])}",
        "?" if memory_used is None else format_size(memory_used) if memory_used else "0",
    ]


def _sum_if_known(values: Iterable[float | None]) -> float | None:
    parts = list(values)
    return None if not parts or None in parts else sum(part or 0 for part in parts)


def _core_letters(node: NodeView) -> str:
    return node.core_map if node.state == "up" else node.core_map.replace(".", "x")


def _gpu_letters(node: NodeView) -> str:
    letters = ""
    for gpu in node.gpu_devices:
        if gpu.filler:
            letters += "F"
        elif gpu.idle_s is not None:
            letters += "i"
        elif gpu.allocated:
            letters += "G" if gpu.allocated >= 1 else "g"
        elif node.state != "up" or gpu.fault:
            letters += "x"
        else:
            letters += "o" if gpu.foreign_memory_mib else "."
    return letters.replace(".", "s", node.gpus_stranded)


def _draw(letters: str, width: int) -> str:
    """Too many letters are drawn to scale. A kind that is there at all keeps one place."""
    if len(letters) > width:
        counts = Counter(letters)
        places = {letter: 1 for letter in _LETTERS if letter in counts}
        while sum(places.values()) < width:
            places[max(places, key=lambda k: counts[k] * width / len(letters) - places[k])] += 1
        letters = "".join(letter * count for letter, count in places.items())
    return "".join(paint("".join(run), _LETTERS[letter][1]) for letter, run in groupby(letters))


def _legend(nodes: Sequence[NodeView], width: int) -> list[str]:
    shown = set("CG.").union(*(_core_letters(node) + _gpu_letters(node) for node in nodes))
    keys = [f"{paint(k, colour)} {text}" for k, (text, colour) in _LETTERS.items() if k in shown]
    lines = [keys[0]]
    for key in (*keys[1:], "? unknown"):
        if width_of(lines[-1] + GAP + key) <= width:
            lines[-1] += GAP + key
        else:
            lines.append(key)
    return lines


def _faults(nodes: Sequence[NodeView]) -> Iterator[str]:
    names_by_note = defaultdict(list)
    for node in nodes:
        if node.reason:
            names_by_note[f"{node.state}: {node.reason}"].append(node.name)
        for index, gpu in enumerate(node.gpu_devices):
            if gpu.fault:
                names_by_note[f"GPU {index} withheld: {gpu.fault}"].append(node.name)
    notes = [f"{fold_names(names)} {note}" for note, names in names_by_note.items()]
    yield from _some(notes, "faults", _MOST_FAULTS)


def _some(notes: list[str], kind: str, most: int) -> list[str]:
    if len(notes) <= most + 1:
        return notes
    return [*notes[:most], f"{len(notes) - most} more {kind}; name some nodes to see theirs."]


def _idle_gpus(nodes: Sequence[NodeView]) -> Iterator[str]:
    """A note for each job's idle GPUs on a node, the longest idle first."""
    groups = defaultdict(list)
    for node in nodes:
        for index, gpu in enumerate(node.gpu_devices):
            if gpu.idle_s is not None:
                holders = (j for j in node.jobs if gpu.uuid in j.gpu_uuids and not j.filling)
                owners = tuple(f"{job.id} ({job.user})" for job in holders)
                groups[node.name, owners].append((gpu.idle_s, index, gpu.filler))
    for (name, owners), gpus in sorted(groups.items(), key=lambda item: -min(item[1])[0]):
        note = f"{name} {_gpu_list([index for _, index, _ in gpus])} idle"
        note += f" for {format_duration(min(gpus)[0])}"
        if owners:
            note += f", held by job{'s' * (len(owners) > 1)} {', '.join(owners)}"
        if fillers := list(dict.fromkeys(filler for _, _, filler in gpus if filler)):
            note += f"; filler{'s' * (len(fillers) > 1)} {', '.join(fillers)}"
        yield note


def _outsiders(nodes: Sequence[NodeView]) -> Iterator[str]:
    for node in nodes:
        sizes = {i: gpu.foreign_memory_mib for i, gpu in enumerate(node.gpu_devices)}
        if indices := [index for index, size_mib in sizes.items() if size_mib]:
            size = format_size(sum(sizes.values()))
            yield f"{node.name} {_gpu_list(indices)}: {size} held by processes outside any job"


def _gpu_list(indices: list[int]) -> str:
    return f"GPU{'s' * (len(indices) > 1)} {format_cpu_list(indices)}"


def declines_fillers(node: NodeView) -> bool:
    return node.enforcement is not None and node.enforcement.fillers == "declined"


def _declining(nodes: Sequence[NodeView], fillers_pending: int) -> Iterator[str]:
    if fillers_pending and (names := [node.name for node in nodes if declines_fillers(node)]):
        yield f"Fillers are declined on {shorten(fold_names(names), 60)}: no cpu cgroup."


def _enforcement(nodes: Sequence[NodeView]) -> Iterator[str]:
    nodes_by_kind: dict[Enforcement, list[NodeView]] = defaultdict(list)
    for node in nodes:
        if node.enforcement:
            # Fillers have a note of their own.
            nodes_by_kind[replace(node.enforcement, fillers="")].append(node)
    for kind, members in nodes_by_kind.items():
        names = fold_names(node.name for node in members)
        where = f" on {shorten(names, 60)}" if len(nodes_by_kind) > 1 else ""
        gpus = f", GPUs by {kind.gpus}" if any(node.gpus for node in members) else ""
        yield f"Enforced{where}: cores by {kind.cores}, memory by {kind.memory}{gpus}."
