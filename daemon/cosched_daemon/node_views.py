"""Occupancy as `cosched status` sees it: what is allocated, beside what is measured."""

from collections import Counter

from cosched.core.cluster import Cluster
from cosched.core.node import Node
from cosched.core.pool import natural_order
from cosched.core.request import whole_gpus
from cosched.net.views import ClusterView, GpuView, NodeJobView, NodeView
from cosched.usage import GpuUsage, NodeUsage
from cosched_daemon.job_views import waiting_counts
from cosched_daemon.sessions import Session, Sessions


def cluster_view(cluster: Cluster, sessions: Sessions) -> ClusterView:
    counts = [waiting_counts(job) for job in cluster.jobs.values()]
    return ClusterView(
        nodes=tuple(
            _node_view(cluster, cluster.nodes[name], sessions.by_node.get(name))
            for name in sorted(cluster.nodes, key=natural_order)
        ),
        running=sum(job.running for job in cluster.jobs.values()),
        pending=sum(pending for pending, _ in counts),
        held=sum(held for _, held in counts),
    )


def _node_view(cluster: Cluster, node: Node, session: Session | None) -> NodeView:
    hardware = node.record.hardware
    usage = session.usage if session else NodeUsage()
    jobs = []
    letters: dict[int, str] = {}
    gpu_milli: Counter[str] = Counter()
    for attempt, share in node.shares.items():
        record = cluster.jobs[attempt.task.job].record
        kind = "gpu" if record.spec.request.gpus else "cpu"
        letters |= dict.fromkeys(share.cores, kind[0].upper())
        gpu_milli.update(share.gpu_milli)
        jobs.append(
            NodeJobView(
                id=str(attempt.task),
                name=record.spec.name,
                user=record.owner.name,
                kind=kind,
                core_ids=share.cores,
                gpu_uuids=tuple(share.gpu_milli),
                memory_mib=share.memory_mib,
                usage=session.job_usage.get(attempt) if session else None,
            )
        )
    gpus = []
    for gpu in hardware.gpus:
        measured = usage.gpus.get(gpu.uuid, GpuUsage())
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
            )
        )
    taken = Counter(device.kind for share in node.shares.values() for device in share.devices)
    installed = Counter(device.kind for device in hardware.devices)
    cores = sorted(hardware.cores, key=lambda core: (core.numa, core.physical, core.id))
    strays = "waiting for jobs that were written off to end" if node.strays else ""
    return NodeView(
        name=node.record.name,
        state=node.state,
        reason=node.record.drain_reason or strays,
        emulated=hardware.emulated,
        cores=len(cores),
        cores_allocated=len(letters),
        cores_used=usage.cores,
        gpus=len(gpus),
        gpus_allocated=whole_gpus(gpu_milli.total()),
        memory_mib=hardware.memory_mib,
        memory_allocated_mib=sum(share.memory_mib for share in node.shares.values()),
        memory_used_mib=usage.memory_mib,
        physical_cores=len({core.physical for core in cores}),
        numa_nodes=len({core.numa for core in cores}),
        core_map="".join(letters.get(core.id, ".") for core in cores),
        gpu_devices=tuple(gpus),
        devices={kind: (taken[kind], count) for kind, count in installed.items()},
        jobs=tuple(jobs),
        enforcement=session.hello.enforcement if session else None,
        agent_pid=session.hello.pid if session else None,
    )
