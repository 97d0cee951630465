"""Occupancy as `cosched status` sees it: what is allocated, beside what is measured."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from cosched import __version__
from cosched.core import seats
from cosched.core.cluster import Cluster
from cosched.core.node import Node
from cosched.core.pool import natural_order
from cosched.core.request import whole_gpus
from cosched.core.views import Views
from cosched.net.calls import PROTOCOL
from cosched.net.views import ClusterView, GpuView, NodeJobView, NodeView
from cosched.usage import GpuUsage, NodeUsage
from cosched_daemon.job_views import waiting_counts
from cosched_daemon.paging import a_slice_of
from cosched_daemon.sessions import Session


class Survey:
    """A view in the making. On a large cluster, its nodes are seen some milliseconds apart."""

    def __init__(self, cluster: Cluster, only: Iterable[str] | None = None) -> None:
        names = cluster.nodes.keys() if only is None else cluster.nodes.keys() & only
        self._ready = Views(cluster).ready if names else {}
        self._unseen = deque(sorted(names, key=natural_order))
        self._nodes: list[NodeView] = []

    def go_on(
        self, cluster: Cluster, sessions: Mapping[str, Session], refusals: Mapping[str, str]
    ) -> bool:
        """True once all are seen. `refusals` says why each node's agent was last turned away."""
        for _ in a_slice_of(range(len(self._unseen))):
            if node := cluster.nodes.get(name := self._unseen.popleft()):
                view = _node_view(cluster, node, sessions.get(name), self._ready.get(name, 0))
                if name in refusals and not view.reason:
                    view = replace(view, reason=f"its agent was refused: {refusals[name]}")
                self._nodes.append(view)
        return not self._unseen

    def view(self, cluster: Cluster, store_fault: str | None) -> ClusterView:
        counts = [waiting_counts(job) for job in cluster.jobs.values()]
        return ClusterView(
            nodes=tuple(self._nodes),
            running=sum(job.running for job in cluster.jobs.values()) - len(cluster.frozen),
            frozen=len(cluster.frozen),
            pending=sum(pending for pending, _ in counts),
            held=sum(held for _, held in counts),
            fillers_pending=sum(waiting_counts(j)[0] for j in cluster.jobs.values() if j.may_fill),
            version=__version__,
            protocol=PROTOCOL,
            store_fault=store_fault,
        )


def cluster_view(
    cluster: Cluster,
    sessions: Mapping[str, Session],
    store_fault: str | None = None,
    refusals: Mapping[str, str] | None = None,
) -> ClusterView:
    """All at once."""
    survey = Survey(cluster)
    while not survey.go_on(cluster, sessions, refusals or {}):
        pass
    return survey.view(cluster, store_fault)


def _node_view(cluster: Cluster, node: Node, session: Session | None, ready_gpus: int) -> NodeView:
    hardware, lease = node.record.hardware, node.record.lease
    usage = session.usage if session else NodeUsage()
    jobs = []
    letters: dict[int, str] = {}
    gpu_milli: Counter[str] = Counter()
    shares = [tenant.share for tenant in node.tenants.values()]
    for attempt, tenant in node.tenants.items():
        record, share = tenant.job.record, tenant.share
        kind = "gpu" if tenant.job.wants_gpus else "cpu"
        core_ids = () if tenant.frozen else share.cores
        letters |= dict.fromkeys(tenant.held_cores, kind[0].upper())
        gpu_milli.update({} if share.filling else share.gpu_milli)
        jobs.append(
            NodeJobView(
                id=str(attempt.task),
                name=record.spec.name,
                user=record.owner.name,
                kind=kind,
                frozen=tenant.frozen,
                core_ids=core_ids,
                gpu_uuids=tuple(share.gpu_milli),
                memory_mib=share.memory_mib,
                usage=session.job_usage.get(attempt) if session else None,
                filling=share.filling,
            )
        )
    gpus = []
    fillers = {uuid: str(t.task.id) for t in node.fillers() for uuid in t.share.gpu_milli}
    for gpu in hardware.gpus:
        measured = usage.gpus.get(gpu.uuid, GpuUsage())
        idle = node.slack.idle_gpus.get(gpu.uuid) if gpu_milli[gpu.uuid] else None
        gpus.append(
            GpuView(
                uuid=gpu.uuid,
                model=gpu.model,
                memory_mib=gpu.memory_mib,
                mig_parent=gpu.mig_parent,
                near_cores=gpu.near_cores,
                allocated=whole_gpus(gpu_milli[gpu.uuid]),
                utilisation_percent=measured.utilisation_percent,
                memory_used_mib=measured.memory_mib,
                power_w=measured.power_w,
                fault=node.gpu_faults.get(gpu.uuid),
                idle_s=idle.idle_s if idle else None,
                filler=fillers.get(gpu.uuid),
                foreign_memory_mib=node.slack.foreign_gpu_mib.get(gpu.uuid, 0),
            )
        )
    taken = Counter(device.kind for share in shares for device in share.devices)
    installed = Counter(device.kind for device in hardware.devices)
    cores = sorted(hardware.cores, key=lambda core: (core.numa, core.physical, core.id))
    strays = "waiting for jobs that were written off to end" if node.strays else ""
    reserved, lent = _kept_cores(cluster, node, ready_gpus)
    marks = letters | dict.fromkeys(reserved, "r") | dict.fromkeys(lent, "L")
    marks |= dict.fromkeys(filled := seats.filled_cores(node), "F")
    return NodeView(
        name=node.record.name,
        state=node.state,
        reason=node.record.drain_reason or strays or (lease.note if lease else ""),
        drained=node.record.drain_reason is not None,
        pool=lease.pool if lease else None,
        emulated=hardware.emulated,
        cores=len(cores),
        cores_allocated=len(letters),
        cores_used=usage.cores,
        cores_reserved=len(reserved),
        cores_lent=len(lent),
        gpus_stranded=node.room.stranded_gpus,
        gpus=len(gpus),
        gpus_allocated=whole_gpus(gpu_milli.total()),
        memory_mib=hardware.memory_mib,
        memory_allocated_mib=sum(share.memory_mib for share in shares),
        memory_used_mib=usage.memory_mib,
        physical_cores=len({core.physical for core in cores}),
        numa_nodes=len({core.numa for core in cores}),
        core_map="".join(marks.get(core.id, ".") for core in cores),
        gpu_devices=tuple(gpus),
        devices={kind: (taken[kind], count) for kind, count in installed.items()},
        jobs=tuple(jobs),
        enforcement=session.hello.enforcement if session else None,
        agent_pid=session.hello.pid if session else None,
        cores_idle=len(seats.idle_cores(node)),
        cores_filled=len(filled),
        address=node.record.address,
        version=session.hello.version if session else None,
        protocol=session.protocol if session else None,
    )


def _kept_cores(cluster: Cluster, node: Node, ready_gpus: int) -> tuple[list[int], list[int]]:
    """The reserve is an amount. It is drawn on the cores that a GPU job is likeliest to get."""
    if not ready_gpus:
        return [], []
    room = node.room
    kept = ready_gpus * cluster.reserve.for_one_gpu(room)[0]
    near = {c for gpu in room.hardware.gpus if gpu.uuid in room.gpu_milli for c in gpu.near_cores}
    borrowers = (t for t in node.tenants.values() if t.held_cores and not t.job.wants_gpus)
    borrowed = (
        c for t in borrowers if t.freezable or t.job.spec.preemptible for c in t.share.cores
    )
    reserved, lent = (
        sorted(cores, key=lambda core: (core not in near, -core))
        for cores in (node.free_cores, borrowed)
    )
    reserved = reserved[: max(0, len(reserved) - room.owed_cores)]
    return reserved[:kept], lent[: max(0, kept - len(reserved))]
