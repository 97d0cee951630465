"""Builds the `NodeView`s of `status` and `sinfo`: what is allocated, and what is measured."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

from msgspec.structs import replace

from cosched.base import __version__
from cosched.base.hostlist import natural_order
from cosched.core.execution import filler_slots
from cosched.core.reasons import node_faults
from cosched.core.state.cluster import Cluster
from cosched.core.state.node import Node
from cosched.model.hardware import Core, Gpu
from cosched.model.request import whole_gpus
from cosched.model.usage import GpuUsage, NodeUsage
from cosched.protocol.calls import PROTOCOL
from cosched.protocol.views import ClusterView, GpuView, NodeJobView, NodeView
from cosched_daemon.agents.sessions import Session
from cosched_daemon.queries.paging import time_sliced

_UNKNOWN = NodeUsage()


class ClusterViewBuilder:
    """Builds a `ClusterView` over several turns, so a large one is not a single snapshot."""

    def __init__(self, cluster: Cluster, only: Iterable[str] | None = None, now: float = 0) -> None:
        names = cluster.nodes.keys() if only is None else cluster.nodes.keys() & only
        self._ready = cluster.headroom.ready
        self._unseen = deque(sorted(names, key=natural_order))
        self._open = [
            each
            for each in cluster.policy.reservations.values()
            if not each.is_partial and (span := each.span_after(now)) and span[0] <= now
        ]
        self._open.sort(key=lambda each: not each.maintenance)

    @property
    def done(self) -> bool:
        return not self._unseen

    def next_nodes(
        self, cluster: Cluster, sessions: Mapping[str, Session], refusals: Mapping[str, str]
    ) -> Iterator[NodeView]:
        """Yields nodes for one time slice. `refusals` says why each one's agent was refused."""
        for _ in time_sliced(range(len(self._unseen))):
            if node := cluster.nodes.get(name := self._unseen.popleft()):
                view = _node_view(cluster, node, sessions.get(name), self._ready.get(name, 0))
                if name in refusals and not view.reason:
                    view = replace(view, reason=f"its agent was refused: {refusals[name]}")
                yield self._with_reservation(view)

    def _with_reservation(self, view: NodeView) -> NodeView:
        for each in self._open:
            if (names := each.node_names()) is None or view.name in names:
                return replace(view, reservation=each.name, maintenance=each.maintenance)
        return view

    def view(self, cluster: Cluster, store_fault: str | None) -> ClusterView:
        """Returns all but the nodes."""
        task_counts = cluster.task_counts
        return ClusterView(
            nodes=(),
            running=task_counts.running - len(cluster.stopped),
            frozen=len(cluster.stopped),
            pending=task_counts.pending,
            held=task_counts.held,
            fillers_pending=task_counts.fillers_pending,
            version=__version__,
            protocol=PROTOCOL,
            store_fault=store_fault,
        )


class _Layout(NamedTuple):
    # SMT siblings together.
    core_ids: tuple[int, ...]
    physical_cores: int
    numa_nodes: int


@lru_cache(maxsize=256)
def _layout(cores: tuple[Core, ...]) -> _Layout:
    in_order = sorted(cores, key=lambda core: (core.numa, core.physical, core.id))
    counts = len({core.physical for core in cores}), len({core.numa for core in cores})
    return _Layout(tuple(core.id for core in in_order), *counts)


def _node_view(cluster: Cluster, node: Node, session: Session | None, ready_gpus: int) -> NodeView:
    hardware, lease = node.record.hardware, node.record.lease
    usage, job_usage = (session.usage, session.job_usage) if session else (_UNKNOWN, {})
    jobs, memory_mib = [], 0
    letters: dict[int, str] = {}
    gpu_milli: dict[str, int] = {}
    fillers: dict[str, str] = {}
    filled: set[int] = set()
    for attempt, alloc in node.allocs.items():
        job, share, frozen = alloc.job, alloc.share, alloc.frozen
        memory_mib += share.memory_mib
        if share.filling:
            fillers |= dict.fromkeys(share.gpu_milli, str(attempt.task))
            filled.update(() if frozen else share.cores)
        else:
            letters |= dict.fromkeys(() if frozen else share.cores, "G" if job.wants_gpus else "C")
            for uuid, milli in share.gpu_milli.items():
                gpu_milli[uuid] = gpu_milli.get(uuid, 0) + milli
        jobs.append(
            NodeJobView(
                id=str(attempt.task),
                name=job.spec.name,
                user=job.record.owner.name,
                kind="gpu" if job.wants_gpus else "cpu",
                frozen=alloc.task.frozen_at is not None,
                core_ids=() if frozen else share.cores,
                gpu_uuids=tuple(share.gpu_milli),
                memory_mib=share.memory_mib,
                usage=job_usage.get(attempt),
                filling=share.filling,
            )
        )
    stranded = cluster.stranding.on(node)
    gpus = [
        _gpu_view(
            node,
            gpu,
            usage,
            gpu_milli.get(gpu.uuid, 0),
            fillers.get(gpu.uuid),
            stranded.get(gpu.uuid),
        )
        for gpu in hardware.gpus
    ]
    layout = _layout(hardware.cores)
    reserved, lent = _headroom_cores(cluster, node, ready_gpus)
    marks = letters
    if reserved or lent or filled:
        marks = letters | dict.fromkeys(reserved, "r") | dict.fromkeys(lent, "L")
        marks |= dict.fromkeys(filled, "F")
    return NodeView(
        name=node.record.name,
        state=node.state,
        reason=node_faults.node_reason(cluster, node),
        reboot=node.reboot_phase,
        drained=node.drain_reason is not None,
        drain_order=node.record.drain_order,
        pool=lease.pool if lease else None,
        emulated=hardware.emulated,
        features=tuple(sorted(node.labels.features)),
        cores=len(hardware.cores),
        cores_allocated=len(letters),
        cores_used=usage.cores,
        cores_reserved=len(reserved),
        cores_lent=len(lent),
        gpus_stranded=len(stranded),
        gpus_stranded_for_memory=[*stranded.values()].count("memory"),
        gpus=len(gpus),
        gpus_allocated=whole_gpus(sum(gpu_milli.values())),
        memory_mib=hardware.memory_mib,
        memory_allocated_mib=memory_mib,
        memory_used_mib=usage.memory_mib,
        physical_cores=layout.physical_cores,
        whole_cores=hardware.whole_cores,
        tmp_mib=hardware.tmp_mib,
        numa_nodes=layout.numa_nodes,
        core_map="".join(map(marks.get, layout.core_ids, repeat("."))),
        gpu_devices=tuple(gpus),
        devices=_devices(node) if hardware.devices else {},
        jobs=tuple(jobs),
        enforcement=session.hello.enforcement if session else None,
        agent_pid=session.hello.pid if session else None,
        cores_idle=len(filler_slots.idle_cores(node)) if node.findings.idle_cores else 0,
        cores_filled=len(filled),
        address=node.record.address,
        version=session.hello.version if session else None,
        protocol=session.protocol if session else None,
    )


def _gpu_view(
    node: Node, gpu: Gpu, usage: NodeUsage, milli: int, filler: str | None, stranded_for: str | None
) -> GpuView:
    measured = usage.gpus.get(gpu.uuid) or GpuUsage()
    idle = node.findings.idle_gpus.get(gpu.uuid) if milli else None
    return GpuView(
        uuid=gpu.uuid,
        model=gpu.model,
        memory_mib=gpu.memory_mib,
        mig_parent=gpu.mig_parent,
        near_cores=gpu.near_cores,
        allocated=whole_gpus(milli),
        utilisation_percent=measured.utilisation_percent,
        memory_used_mib=measured.memory_mib,
        power_w=measured.power_w,
        fault=node.gpu_faults.get(gpu.uuid),
        idle_s=idle.idle_s if idle else None,
        filler=filler,
        stranded_for=stranded_for,
        foreign_memory_mib=node.findings.foreign_gpu_mib.get(gpu.uuid, 0),
    )


def _devices(node: Node) -> dict[str, tuple[int, int]]:
    taken = Counter(device.kind for t in node.allocs.values() for device in t.share.devices)
    installed = Counter(device.kind for device in node.record.hardware.devices)
    return {kind: (taken[kind], count) for kind, count in installed.items()}


def _headroom_cores(cluster: Cluster, node: Node, ready_gpus: int) -> tuple[list[int], list[int]]:
    """Returns the idle and the lent cores of the node's GPU headroom.

    Headroom is only a count, so it is drawn on the cores that a GPU job is likeliest to get.
    """
    if not ready_gpus:
        return [], []
    resources = node.resources
    kept = ready_gpus * cluster.headroom.for_one_gpu(resources)[0]
    near = {
        c
        for gpu in resources.hardware.gpus
        if gpu.uuid in resources.gpu_milli
        for c in gpu.near_cores
    }
    borrowers = (t for t in node.allocs.values() if t.held_cores and not t.job.wants_gpus)
    borrowed = (
        c for t in borrowers if t.freezable or t.job.spec.preemptible for c in t.share.cores
    )
    reserved, lent = (
        sorted(cores, key=lambda core: (core not in near, -core))
        for cores in (node.free_cores, borrowed)
    )
    return reserved[:kept], lent[: max(0, kept - len(reserved))]
